"""MIGraphX's quantisers. Each changes a program in place, which must then be compiled."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from graphkiln.compat.migraphx.errors import UnsupportedError, as_runtime_errors
from graphkiln.compat.migraphx.programs import program, target
from graphkiln.frontends.onnx import Source
from graphkiln.frontends.onnx.support import node_name
from graphkiln.quantizer import quantize
from graphkiln.quantizer.editing import all_graphs
from graphkiln.storage.files import ModelFiles

OPERATORS = {"dot": ("MatMul", "Gemm"), "convolution": ("Conv", "ConvTranspose")}
"""For each of MIGraphX's instructions that we can narrow, the ONNX operators that give it."""


def quantize_fp16(prog: program, ins_names: Collection[str] = ("all",)) -> None:
    _narrow(prog, "fp16", ins_names)


def quantize_bf16(prog: program, ins_names: Collection[str] = ("all",)) -> None:
    _narrow(prog, "bf16", ins_names)


def _narrow(prog: program, precision: str, names: Collection[str]) -> None:
    if "all" not in names and not OPERATORS.keys() <= set(names):
        raise UnsupportedError(f"{precision} always covers {list(OPERATORS)}, so 'ins_names' must list both")
    prog._change(prog._source, precision)


@as_runtime_errors()
def quantize_int8(
    prog: program,
    t: target,
    calibration: Iterable[Mapping[str, Any]] = (),
    ins_names: Collection[str] = tuple(OPERATORS),
) -> None:
    """Without calibration data, the ranges of activations are found at each run."""
    if unknown := set(ins_names) - OPERATORS.keys():
        raise UnsupportedError(f"only {list(OPERATORS)} can be quantised to int8, not {sorted(unknown)}")
    spared = {op for name, ops in OPERATORS.items() if name not in ins_names for op in ops}
    graphs = all_graphs(Source.parse(prog._source).proto.graph)
    exclude = [node_name(node) for graph in graphs for node in graph.node if node.op_type in spared]
    samples = [prog._feeds(params) for params in calibration]
    proto = quantize(prog._parsed, "int8" if samples else "int8-dynamic", samples or None, exclude=exclude)
    prog._rewrite(ModelFiles.open(proto))
