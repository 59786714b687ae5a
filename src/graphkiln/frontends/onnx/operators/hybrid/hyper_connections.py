"""Hyper-connections, which keep several residual streams, or branches, in place of one.

The streams are [..., branches, features]. With `num_branches`, those two axes are flattened into one.
"""

from collections.abc import Mapping

from graphkiln.frontends.onnx.operators.activations import wide_float
from graphkiln.frontends.onnx.operators.expectations import shaped
from graphkiln.frontends.onnx.registry import Ints, operator
from graphkiln.ir.condition import equal
from graphkiln.ir.module import Value
from graphkiln.ir.types import show
from graphkiln.ops import Builder, Normalize
from graphkiln.ops.rules import expect

DOMAIN = "com.microsoft"


def _grouped(b: Builder, streams: Value, num_branches: int) -> Value:
    complaint = f"{streams.type} cannot be split into {num_branches or 'its'} branches"
    expect(num_branches >= 0 and streams.rank >= (1 if num_branches else 2), complaint)
    if num_branches:
        b.require(equal(streams.shape[-1] % num_branches, 0), complaint)
        streams = b.reshape(streams, (*streams.shape[:-1], num_branches, streams.shape[-1] // num_branches))
    return wide_float(b, streams)


def _factors(b: Builder, name: str, x: Value, rows: int, layouts: Mapping[Ints, Ints]) -> Value:
    """`layouts` has each shape that `x` may have after so many axes, and the shape that this stands for."""
    found = tuple(b.static(size) for size in x.shape[rows:])
    expect(found in layouts, f"{name!r} is {x.type}, but must end in {' or '.join(map(show, layouts))}")
    return b.reshape(wide_float(b, x), (*x.shape[:rows], *layouts[found]))


def _gates(b: Builder, name: str, x: Value, streams: Value, may_be_flat: bool = False) -> Value:
    """A factor for each branch, or for each of its features."""
    *rows, branches, features = streams.shape
    whole, single = (b.static(branches), b.static(features)), (b.static(branches), 1)
    layouts = {single[:1]: single, single: single, whole: whole}
    if may_be_flat:
        layouts[whole[0] * whole[1],] = whole
    return shaped(b, name, _factors(b, name, x, len(rows), layouts), *rows, None, None)


@operator("BranchwiseRMSNorm", domain=DOMAIN)
def branchwise_rms_norm(
    b: Builder, x: Value, scale: Value | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Value:
    streams = _grouped(b, x, num_branches)
    result = b.emit(Normalize((streams.rank - 1,), epsilon, centered=False), streams)
    if scale is not None:
        branches, features = whole = tuple(b.static(size) for size in streams.shape[-2:])
        layouts = {(features,): (1, features), (branches * features,): whole, whole: whole}
        result = b.mul(result, _factors(b, "scale", scale, 0, layouts))
    return b.cast(b.reshape(result, x.shape), x.dtype)


@operator("HyperConnectionPreMix", domain=DOMAIN)
def hyper_connection_pre_mix(
    b: Builder, x: Value, pre_mix: Value, *, num_branches: int = 0, reduction_scale: float = 1.0
) -> Value:
    streams = _grouped(b, x, num_branches)
    gates = _gates(b, "pre_mix", pre_mix, streams, may_be_flat=num_branches > 0)
    total = b.squeeze(b.reduce("add", b.mul(streams, gates), [-2]), -2)
    return b.cast(b.mul(total, reduction_scale), x.dtype)


@operator("HyperConnectionPostMix", domain=DOMAIN)
def hyper_connection_post_mix(
    b: Builder,
    x: Value,
    block_output: Value,
    post_mix: Value,
    stream_mix: Value | None = None,
    *,
    num_branches: int = 0,
) -> Value:
    streams = _grouped(b, x, num_branches)
    gates = _gates(b, "post_mix", post_mix, streams)
    *rows, branches, features = streams.shape
    block = b.unsqueeze(wide_float(b, shaped(b, "block_output", block_output, *rows, features)), -2)
    if stream_mix is not None:
        mix = wide_float(b, shaped(b, "stream_mix", stream_mix, *rows, branches, branches))
        streams = b.matmul(b.move_axis(mix, -1, -2), streams)
    return b.cast(b.reshape(b.add(streams, b.mul(gates, block)), x.shape), x.dtype)
