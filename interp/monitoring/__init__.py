"""Measuring how a generator's default style drifts across training checkpoints."""
