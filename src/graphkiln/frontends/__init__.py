"""Each package here turns one kind of model into a module."""
