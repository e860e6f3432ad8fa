"""Tokenises the texts that are to be embedded, and the (query, document) pairs that are to be scored."""
