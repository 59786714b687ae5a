"""graphkiln compiles an ONNX model into native code for every input shape, and runs it."""

from graphkiln.errors import Error, InputError, ModelError, UnsupportedError
from graphkiln.generate import Generator, Token
from graphkiln.importer import TensorSpec
from graphkiln.runtime.model import Model, compile
from graphkiln.runtime.program import Program, parse_onnx

__all__ = [
    "Error",
    "Generator",
    "InputError",
    "Model",
    "ModelError",
    "Program",
    "TensorSpec",
    "Token",
    "UnsupportedError",
    "compile",
    "parse_onnx",
]
