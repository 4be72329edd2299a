"""Labelling concepts, scoring and reviewing the labels, and classifying them into a taxonomy."""
