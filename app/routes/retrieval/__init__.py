"""OpenAI's embeddings, and vLLM's reranking."""
