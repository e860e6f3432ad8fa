"""Why an image cannot be used."""


class ImageError(ValueError):
    """The message follows the word "it", and is safe to show a client or the model."""
