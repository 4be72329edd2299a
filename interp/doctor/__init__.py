"""`louvre doctor`: whether this machine can run the effective settings."""
