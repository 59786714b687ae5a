"""Rewrites a program to round to 8-bit floats, or to hide them from its caller."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from graphkiln.compat.calls import any_arguments
from graphkiln.compat.migraphx.errors import InputError, as_runtime_errors
from graphkiln.compat.migraphx.programs import program, target
from graphkiln.compat.migraphx.quantizing import OPERATORS
from graphkiln.compat.migraphx.shapes import FP8_TYPES
from graphkiln.frontends.onnx import Source
from graphkiln.ir.types import FLOAT32, DType, is_float
from graphkiln.quantizer.calibration import calibrate
from graphkiln.quantizer.editing import Draft, DraftGraph, rename_reads, standard_op, with_outputs
from graphkiln.quantizer.rounding import LEAST_SCALE
from graphkiln.quantizer.upgrade import upgraded
from graphkiln.runtime.program import Program

LARGEST = 448
"""Of the type e4m3fn."""
LEAST_OPSET = 9


@any_arguments(InputError)
@as_runtime_errors()
def quantize_fp8(prog: program, t: target, calibration: Iterable[Mapping[str, Any]] = ()) -> None:
    """Each operand of a GEMM or a convolution is scaled and rounded. The arithmetic keeps its type.

    Without calibration data, the ranges of activations are found at each run.
    """
    source = upgraded(Source.parse(prog._source), LEAST_OPSET)
    scope = DraftGraph(draft := Draft(source), draft.graph)
    covered = {op_type for op_types in OPERATORS.values() for op_type in op_types}
    names = {
        name: None for node in scope.old_nodes if standard_op(node) in covered for name in node.input[:2]
    }
    specs = Program(with_outputs(source, list(names)).serialized()).outputs if names else ()
    dtypes = {spec.name: spec.dtype for spec in specs if spec.dtype is not None and is_float(spec.dtype)}
    samples = [(f"calibration sample {n}", prog._feeds(params)) for n, params in enumerate(calibration, 1)]
    activations = dict.fromkeys(name for name in dtypes if scope.array(name) is None)
    seen = calibrate(source, activations, samples) if samples else {}
    rounded: dict[str, str] = {}
    for node in scope.old_nodes:
        for position, name in enumerate(node.input[:2]):
            if standard_op(node) in covered and name in dtypes:
                if name not in rounded:
                    reach = float(seen[name].reaches().max()) if name in seen else None
                    rounded[name] = _rounded(scope, name, dtypes[name], reach)
                node.input[position] = rounded[name]
        scope.keep(node)
    scope.commit()
    prog._rewrite(draft.source.serialized())


def _rounded(scope: DraftGraph, name: str, dtype: DType, reach: float | None) -> str:
    def number(value: float) -> str:
        return scope.draft.constant(np.array(value, FLOAT32), "fp8")

    x = scope.add("Cast", name, to=TensorProto.FLOAT)
    extreme = scope.add("ReduceMax", scope.add("Abs", x), keepdims=0) if reach is None else number(reach)
    scale = scope.add("Max", scope.add("Div", extreme, number(LARGEST)), number(LEAST_SCALE))
    codes = scope.add("Cast", scope.add("Div", x, scale), to=TensorProto.FLOAT8E4M3FN)
    restored = scope.add("Mul", scope.add("Cast", codes, to=TensorProto.FLOAT), scale)
    return scope.add("Cast", restored, to=helper.np_dtype_to_tensor_dtype(dtype))


@as_runtime_errors()
def autocast_fp8(prog: program) -> None:
    """Parameters and results of an fp8 type become float32, and are converted inside the program."""
    inputs = {spec.name for spec in prog._parsed.inputs if spec.dtype in FP8_TYPES}
    outputs = {spec.name for spec in prog._parsed.outputs if spec.dtype in FP8_TYPES}
    if not inputs and not outputs:
        return
    draft = Draft(Source.parse(prog._source))
    graph, narrowed = draft.graph, {name: draft.fresh_name(name) for name in sorted(inputs)}
    rename_reads(graph, narrowed)
    for info in graph.input:
        if info.name in inputs:
            tensor = info.type.tensor_type
            graph.node.insert(
                0, helper.make_node("Cast", [info.name], [narrowed[info.name]], to=tensor.elem_type)
            )
            tensor.elem_type = TensorProto.FLOAT
    for info in graph.output:
        if info.name in outputs or info.name in narrowed.values():
            wide = draft.fresh_name(info.name)
            graph.node.append(helper.make_node("Cast", [info.name], [wide], to=TensorProto.FLOAT))
            info.name, info.type.tensor_type.elem_type = wide, TensorProto.FLOAT
    prog._rewrite(draft.source.serialized())
