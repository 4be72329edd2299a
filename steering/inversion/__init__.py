"""The inversion decoder: optimising pixels through the encoder."""
