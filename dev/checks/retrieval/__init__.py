"""Compares embeddings and reranking with sentence-transformers, and tries their usual clients."""
