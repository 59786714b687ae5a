"""From ONNX to the IR."""

from graphkiln.frontends.onnx.catalogue import operator_names
from graphkiln.frontends.onnx.model import Imported, import_model
from graphkiln.frontends.onnx.signature import read_signature
from graphkiln.frontends.onnx.source import Source
from graphkiln.frontends.onnx.support import check_supported

__all__ = [
    "Imported",
    "Source",
    "check_supported",
    "import_model",
    "operator_names",
    "read_signature",
]
