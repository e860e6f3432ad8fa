"""GGUF, llama.cpp's format: one file holds the configuration, the tokenizer and the weights."""
