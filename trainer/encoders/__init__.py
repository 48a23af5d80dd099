"""Images to embeddings: preprocessing, the encoders, and the embedding cache."""
