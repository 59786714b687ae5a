"""ONNX Runtime's operators that are a standard one with a small difference, or with none."""

from typing import Literal

from graphkiln.frontends.onnx.operators.expectations import expect_rank
from graphkiln.frontends.onnx.operators.ordering import unique
from graphkiln.frontends.onnx.operators.padding import pad
from graphkiln.frontends.onnx.registry import Boxable, operator
from graphkiln.ir.module import Value
from graphkiln.ops import Builder

DOMAIN = "com.microsoft"


@operator("MemcpyFromHost")
@operator("MemcpyToHost")
@operator("SampleOp", domain=DOMAIN)
def copy(b: Builder, x: Boxable) -> Value:
    """ONNX Runtime saves the copies between its devices in an optimised model. A target places its own."""
    return x


@operator("Pad", domain=DOMAIN)
def contrib_pad(
    b: Builder,
    data: Value,
    pads: Value,
    value: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    return pad(b, data, pads, value, mode=mode)


@operator("Unique", domain=DOMAIN, host="always")
def contrib_unique(b: Builder, x: Value) -> list[Value]:
    expect_rank("x", x, 1)
    values, _, groups, counts = unique(b, x, sorted=False)
    return [values, groups, counts]
