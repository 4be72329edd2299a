"""Subprocesses that run models, searches and tests for the pages."""
