"""Inferring catalog values from file names, sidecar files and embedded generator metadata."""
