"""From ONNX to the IR."""

from graphkiln.importer import operators
from graphkiln.importer.catalogue import operator_names
from graphkiln.importer.model import Imported, import_model
from graphkiln.importer.signature import read_signature
from graphkiln.importer.source import Source
from graphkiln.importer.support import check_supported

__all__ = [
    "Imported",
    "Source",
    "check_supported",
    "import_model",
    "operator_names",
    "operators",
    "read_signature",
]
