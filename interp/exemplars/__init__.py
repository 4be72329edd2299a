"""Stored codes, per-concept statistics and FAISS."""
