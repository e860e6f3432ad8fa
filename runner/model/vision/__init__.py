"""Images for models that can see: transformers' own tower and image processor, beside the language model."""
