"""The errors that graphkiln raises on purpose. Any other exception is a bug in graphkiln."""


class Error(Exception):
    """The base of every error that a model, a feed or an option can cause."""


class ModelError(Error):
    """The model cannot be read, or is not valid."""


class UnsupportedError(Error):
    """The model or option may be valid, but graphkiln does not implement it."""


class InputError(Error):
    """The feeds or arguments of a call do not suit the model."""
