"""Dictionaries in other libraries' formats."""
