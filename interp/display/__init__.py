"""HTML for concept cards, notebook displays and the audit report. No module here imports torch."""

NO_MATHJAX_CLASSES = "tex2jax_ignore mathjax_ignore"
"""Without these CSS classes, Jupyter typesets any text between two dollar signs."""
