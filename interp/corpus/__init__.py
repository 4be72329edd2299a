"""Ingesting image sources and their catalogs, reading the stored records, and the built-in sample."""
