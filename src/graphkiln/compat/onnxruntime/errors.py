"""ONNX Runtime's exceptions. Each is a `gk.Error` as well."""

from graphkiln.errors import Error, InputError, ModelError, UnsupportedError


class Fail(Error):
    """ONNX Runtime raises it for most models that it cannot run, so it is the base of two others."""


class InvalidGraph(Fail, ModelError): ...


class NotImplemented(Fail, UnsupportedError): ...


class NoSuchFile(ModelError): ...


class InvalidProtobuf(ModelError): ...


class InvalidArgument(InputError, ValueError):
    """It is a `ValueError` too, which is what ONNX Runtime raises for an input that is not fed."""


class NodeFailure(InvalidArgument, Fail):
    """The feeds are as the model declares, but a node cannot take them. ONNX Runtime raises either base."""


class NeverRaised(Error):
    """Clients name these in their `except` clauses, for states that graphkiln does not have."""


EngineError = EPFail = ModelLoaded = NoModel = NotFound = RuntimeException = NeverRaised


def translated(error: Error) -> Error:
    for ours, theirs in (InputError, InvalidArgument), (UnsupportedError, NotImplemented):
        if isinstance(error, ours):
            return theirs(*error.args)
    return InvalidGraph(*error.args)
