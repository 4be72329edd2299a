"""Cached read-only queries on a workspace."""
