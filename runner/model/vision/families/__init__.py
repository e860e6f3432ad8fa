"""What differs between the families of models that can see. Each has a module."""
