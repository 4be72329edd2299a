"""Training a BatchTopK dictionary. Start from `sae.training.trainer.train`."""
