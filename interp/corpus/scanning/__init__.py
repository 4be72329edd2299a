"""Enumerating a source's images: its files, the members of its archives and the rows of its Parquet files."""
