"""Checks a real model that sees against transformers, through OpenAI's and Anthropic's clients."""
