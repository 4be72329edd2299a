"""Prompt banks, and generating images from them."""
