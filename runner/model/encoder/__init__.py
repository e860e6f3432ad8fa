"""Encoders such as BERT, which read each text whole and keep no KV cache."""
