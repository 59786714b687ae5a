"""Decoding image files."""

from typing import Literal

from graphkiln.frontends.onnx.registry import operator
from graphkiln.ir.module import Value
from graphkiln.ops import Builder
from graphkiln.ops.host import DecodeImage


@operator("ImageDecoder", since=20, host="always")
def image_decoder(
    b: Builder, encoded: Value, *, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB"
) -> Value:
    op = DecodeImage(b.fresh_symbol(), b.fresh_symbol(), 1 if pixel_format == "Grayscale" else 3)
    image = b.emit(op, encoded)
    return b.narrow(image, 2, 2, 3, -1) if pixel_format == "BGR" else image
