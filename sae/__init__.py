"""Images to embeddings to concept codes. Import from the submodules: this file does not import torch."""
