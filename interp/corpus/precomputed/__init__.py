"""Sources of precomputed embeddings: `.npy` files, clip-retrieval output and catalogs that select their rows."""
