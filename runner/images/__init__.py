"""From a message's image to checked, upright RGB pixels. It knows no model."""
