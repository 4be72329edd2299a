"""Addressing and reading image bytes: local paths, fsspec URLs, archive members and Parquet rows."""
