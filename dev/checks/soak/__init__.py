"""The soak: mixed traffic for a long time, then an audit of the worker."""
