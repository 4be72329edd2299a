"""Classifying labels into a tree of categories and subcategories."""
