"""Concept codes to images. Import from the submodules: this file does not import torch."""
