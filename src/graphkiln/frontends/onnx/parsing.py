"""Parses a model but for its large weights, which stay in the file.

protobuf would copy them all while it holds the GIL, and so stall every other thread of the process. To parse
the parts of a message one after another is to parse it whole, so protobuf is given the parts between them.
"""

import secrets
from collections.abc import Iterator
from contextlib import suppress

import onnx
from google.protobuf.message import Message

OWN_FILE = secrets.token_hex()
"""The location of the weights that were left. No model can know it."""
LARGE_FIELD = 1 << 16

_VARINT, _FIXED_64, _WITH_LENGTH, _FIXED_32 = 0, 1, 2, 5


def parse_without_weights(contents: memoryview) -> onnx.ModelProto:
    """Each large initializer becomes external data in `OWN_FILE`."""
    model = onnx.ModelProto()
    for graph in _merge_around(model, model.GRAPH_FIELD_NUMBER, contents, range(len(contents))):
        for span in _merge_around(model.graph, model.graph.INITIALIZER_FIELD_NUMBER, contents, graph):
            _merge_tensor(model.graph.initializer.add(), contents, span)
    return model


def _merge_tensor(tensor: onnx.TensorProto, contents: memoryview, span: range) -> None:
    found = list(_merge_around(tensor, tensor.RAW_DATA_FIELD_NUMBER, contents, span))
    if not found:
        return
    if any(map(tensor.HasField, ("raw_data", "segment"))) or tensor.data_location != tensor.DEFAULT:
        tensor.ParseFromString(contents[span.start : span.stop])  # type: ignore[arg-type]
        return
    leave_in_own_file(tensor, found[-1])


def leave_in_own_file(tensor: onnx.TensorProto, span: range) -> None:
    tensor.data_location = tensor.EXTERNAL
    for key, value in ("location", OWN_FILE), ("offset", span.start), ("length", len(span)):
        tensor.external_data.add(key=key, value=str(value))


def _merge_around(message: Message, number: int, contents: memoryview, span: range) -> Iterator[range]:
    """Parse all but the large fields of this number, and yield where each of those has its contents."""
    done = span.start
    for found, start, inside in _fields_with_length(contents, span):
        if found == number and len(inside) >= LARGE_FIELD:
            message.MergeFromString(contents[done:start])  # type: ignore[arg-type]
            done = inside.stop
            yield inside
    message.MergeFromString(contents[done : span.stop])  # type: ignore[arg-type]


def _fields_with_length(contents: memoryview, span: range) -> Iterator[tuple[int, int, range]]:
    """Each one's number, start and contents. It stops at whatever is odd, for protobuf to judge."""
    contents, position = contents[: span.stop], span.start

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = contents[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise IndexError

    with suppress(IndexError):
        while (start := position) < span.stop:
            number, wire_type = divmod(varint(), 8)
            if wire_type == _VARINT:
                varint()
            elif wire_type in (_FIXED_32, _FIXED_64):
                position += 4 if wire_type == _FIXED_32 else 8
            elif wire_type == _WITH_LENGTH and (length := varint()) <= span.stop - position:
                position += length
                yield number, start, range(position - length, position)
            else:
                return
