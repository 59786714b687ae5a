"""MIGraphX raises `RuntimeError`s, so these are that, and graphkiln's own errors as well."""

from collections.abc import Iterator
from contextlib import contextmanager

from graphkiln import errors


class ModelError(errors.ModelError, RuntimeError): ...


class UnsupportedError(errors.UnsupportedError, RuntimeError): ...


class InputError(errors.InputError, RuntimeError): ...


@contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Wraps each call from the stand-in into the rest of graphkiln."""
    try:
        yield
    except errors.InputError as error:
        raise InputError(*error.args) from None
    except errors.UnsupportedError as error:
        raise UnsupportedError(*error.args) from None
    except errors.Error as error:
        raise ModelError(*error.args) from None
