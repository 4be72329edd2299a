"""Selecting groups of images, computing their profiles, and comparing them."""
