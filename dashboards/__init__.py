"""Streamlit pages, which query `interp.Workspace` and lay out the results."""
