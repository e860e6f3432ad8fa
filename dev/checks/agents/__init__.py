"""Real agents against the worker, on their default settings."""
