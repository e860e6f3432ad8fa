"""What makes a model an embedding model or a reranker, as sentence-transformers' files describe it."""
