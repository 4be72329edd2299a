"""Measuring style transfer as the LouvreSAE paper does."""
