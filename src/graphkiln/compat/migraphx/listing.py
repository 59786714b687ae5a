"""The instructions of a parsed program: graphkiln's IR, under MIGraphX's names where it has them."""

import dataclasses

from graphkiln.compat.migraphx.errors import UnsupportedError
from graphkiln.compat.migraphx.instructions import instruction_ref, operation
from graphkiln.compat.migraphx.shapes import Ranges
from graphkiln.frontends.onnx import Source, import_model, read_signature
from graphkiln.ir.module import Input, Op, Value
from graphkiln.ir.shape_env import FeedsNeeded
from graphkiln.ir.signature import TensorSpec
from graphkiln.ops.elementwise import Map
from graphkiln.ops.leaves import Constant
from graphkiln.ops.reductions import Reduce

_NAMES = {"broadcast": "multibroadcast", "cast": "convert", "conv": "convolution", "matmul": "dot"}
_FUNCTIONS = {"eq": "equal", "lt": "less", "rem": "fmod", "round": "nearbyint", "select": "where"}
_REDUCTIONS = {"add": "sum", "mul": "prod"}


def instructions_of(source: Source, ranges: Ranges, with_symbols: bool) -> list[instruction_ref]:
    """An instruction's debug symbols are the names of the nodes that it came from."""
    try:
        module = import_model(source, read_signature(source.proto.graph, {}).inputs).module
    except FeedsNeeded:
        raise UnsupportedError(
            "the instructions of this program depend on the contents of its inputs"
        ) from None
    listed: list[instruction_ref] = []
    makers: dict[Value, instruction_ref] = {}

    def add(op: operation, args: list[instruction_ref], results: list[Value]) -> instruction_ref:
        listed.append(instruction_ref(op, args, list(map(_spec, results)), ranges))
        return listed[-1]

    for instruction in *(value.instruction for value in module.inputs), *module.instructions:
        results = list(instruction.results)
        made = add(_operation(instruction.op), [makers[arg] for arg in instruction.args], results)
        made._symbols = {origin.name for origin in instruction.origins if with_symbols}
        made._literal = instruction.op.array if isinstance(instruction.op, Constant) else None
        for index, result in enumerate(results):
            element = operation("get_tuple_elem", {"index": index})
            makers[result] = add(element, [made], [result]) if made._is_tuple else made
    add(operation("@return"), [makers[value] for value in module.outputs], module.outputs)
    return listed


def _spec(value: Value) -> TensorSpec:
    return TensorSpec(
        "", value.dtype, tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    )


def _operation(op: Op) -> operation:
    match op:
        case Input(name):
            return operation("@param", {"parameter": name})
        case Constant():
            return operation("@literal")
        case Map(function):
            return operation(_FUNCTIONS.get(function, function))
        case Reduce(combine, axes):
            return operation(f"reduce_{_REDUCTIONS.get(combine, combine)}", {"axes": axes})
    name = type(op).__name__.lower()
    attributes = {field.name: getattr(op, field.name) for field in dataclasses.fields(op) if field.repr}
    return operation(_NAMES.get(name, name), attributes)
