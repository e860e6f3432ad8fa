"""From the name of a model to its weights, as its files store them. Nothing here runs a model."""
