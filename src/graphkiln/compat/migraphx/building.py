"""A module that is built by hand, and the ONNX model that it stands for."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphkiln.compat.migraphx.arguments import argument
from graphkiln.compat.migraphx.errors import InputError, ModelError, UnsupportedError
from graphkiln.compat.migraphx.instructions import instruction_ref, operation
from graphkiln.compat.migraphx.operations import OPERATIONS, OPSET, Nodes
from graphkiln.compat.migraphx.shapes import FP8_TYPES, Ranges, shape, type_name
from graphkiln.errors import Error
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import BOOL, FLOAT32
from graphkiln.runtime.program import Program
from graphkiln.storage.files import ModelFiles


class Graph:
    """Parameters and literals go to the front, as in MIGraphX. With no return, the last gives the result."""

    def __init__(self, name: str = "main", main: Graph | None = None) -> None:
        self.name, self._main = name, main or self
        self.ranges: Ranges = main.ranges if main else {}
        self._numbers: itertools.count[int] = main._numbers if main else itertools.count()
        self._owners: dict[instruction_ref, Graph] = main._owners if main else {}
        self.instructions: list[instruction_ref] = []
        self._parameters: list[TensorSpec] = []
        self._literals: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._is_used = False

    def add_parameter(self, name: str, s: shape) -> instruction_ref:
        if not (isinstance(name, str) and name and isinstance(s, shape)):
            raise InputError(f"a parameter needs a name and a shape, not {name!r} and {s!r}")
        if self._main is not self:
            raise UnsupportedError("only the main module can have parameters")
        if any(spec.name == name for spec in self._parameters):
            raise InputError(f"there is a parameter {name!r} already")
        ranges = {f"{name}_{axis}": each for axis, each in enumerate(s.dyn_dims())}
        self.ranges |= {key: each for key, each in ranges.items() if not each.is_fixed()}
        sizes = tuple(each.min if each.is_fixed() else key for key, each in ranges.items())
        self._parameters.append(spec := TensorSpec(name, s._dtype, sizes or _sizes(s)))
        return self._place(0, operation("@param", {"parameter": name}), [], [spec])

    def add_literal(self, data: Any) -> instruction_ref:
        given, name = argument(data), self._fresh_name()
        type_name(given.dtype)  # Refuses a type that MIGraphX lacks.
        array = np.array(given).reshape(() if (given.shape, given.strides) == ((1,), (0,)) else given.shape)
        added = self._place(0, operation("@literal"), [], [TensorSpec(name, array.dtype, array.shape)])
        added._literal = array
        self._literals.append(numpy_helper.from_array(array, name))
        return added

    def add_instruction(
        self, op: operation, args: Sequence[instruction_ref], branches: Sequence[Graph]
    ) -> instruction_ref:
        if not isinstance(op, operation) or op.name() not in (*OPERATIONS, "if", "get_tuple_elem"):
            raise InputError(f"an instruction needs an operation from `op`, not {op!r}")
        self._expect_open(args)
        nodes = Nodes(self._fresh_name())
        try:
            if op.name() == "if":
                results = self._branch(nodes, _tensors(args), branches)
            elif branches:
                raise ModelError("it takes no modules")
            elif op.name() == "get_tuple_elem":
                results = _element(args, **op.values())
            else:
                results = _apply(nodes, op, _tensors(args))
        except Error as error:
            raise type(error)(f"{op}: {error}") from None
        self._nodes += nodes.protos
        return self._place(len(self.instructions), op, args, results)

    def add_return(self, args: Sequence[instruction_ref], replaces: bool = False) -> instruction_ref:
        self._expect_open(args, may_have_returned=replaces)
        results = _tensors(args)
        if self._has_returned and not self._is_used:
            old = self.instructions.pop()
            for arg in set(old._args):
                arg._users.remove(old)
        return self._place(len(self.instructions), operation("@return"), args, results)

    def files(self) -> ModelFiles:
        return _model(self._proto())

    def __str__(self) -> str:
        numbers = {each: number for number, each in enumerate(self._owners)}
        lines = [f'module: "{self.name}"']
        for each in self.instructions:
            args = f"({','.join(f'@{numbers[arg]}' for arg in each._args)})" if each._args else ""
            lines.append(
                f"@{numbers[each]} = {each.op()}{args}{'' if each._is_tuple else f' -> {each.shape()}'}"
            )
        return "\n".join(lines)

    @property
    def _has_returned(self) -> bool:
        return bool(self.instructions) and self.instructions[-1].name() == "@return"

    def _fresh_name(self) -> str:
        return f"{self.name}:@{next(self._numbers)}"

    def _expect_open(self, args: Sequence[instruction_ref], may_have_returned: bool = False) -> None:
        if self._has_returned and not may_have_returned:
            raise InputError(f"the module {self.name!r} has returned already")
        if not isinstance(args, list | tuple) or not all(isinstance(arg, instruction_ref) for arg in args):
            raise InputError(f"the operands must be a list of instructions, not {args!r}")
        for arg in args:
            if arg not in self._owners or (self._main is self and self._owners[arg] is not self):
                raise InputError(f"the module {self.name!r} cannot see {arg!r}, which belongs to another")

    def _place(
        self, position: int, op: operation, args: Sequence[instruction_ref], results: Sequence[TensorSpec]
    ) -> instruction_ref:
        if self._is_used:
            raise UnsupportedError(f"the module {self.name!r} cannot change once an instruction uses it")
        self.instructions.insert(position, added := instruction_ref(op, args, results, self.ranges))
        self._owners[added] = self
        return added

    def _outputs(self) -> list[TensorSpec]:
        if not self.instructions:
            raise ModelError(f"the module {self.name!r} is empty")
        return self.instructions[-1]._results

    def _proto(self) -> onnx.GraphProto:
        ends = Nodes(f"{self.name}:@return")
        outputs = [ends.add("Identity", spec) for spec in self._outputs()]
        return _graph([*self._nodes, *ends.protos], self._parameters, outputs, self._literals)

    def _branch(
        self, nodes: Nodes, args: Sequence[TensorSpec], branches: Sequence[Graph]
    ) -> list[TensorSpec]:
        is_ours = all(each._main is self._main and each not in (self, self._main) for each in branches)
        if len(args) != 1 or len(branches) != 2 or not is_ours:
            raise ModelError("it takes one condition, and two modules from `create_module`")
        first, second = (each._outputs() for each in branches)
        if [(x.dtype, x.shape) for x in first] != [(x.dtype, x.shape) for x in second]:
            raise ModelError("its modules must return the same shapes")
        protos = dict(zip(("then_branch", "else_branch"), (each._proto() for each in branches)))
        names = nodes.add_many(len(first), "If", nodes.cast(args[0], BOOL), **protos)
        for each in branches:
            each._is_used = True
        return [replace(spec, name=name) for spec, name in zip(first, names)]


def _sizes(s: shape) -> tuple[int, ...]:
    return () if s.scalar() and s.lens() == [1] else tuple(s.lens())


def _tensors(args: Sequence[instruction_ref]) -> list[TensorSpec]:
    if tuples := [arg for arg in args if arg._is_tuple]:
        raise ModelError(f"{tuples[0].name()} gives a tuple. Use get_tuple_elem")
    return [arg._results[0] for arg in args]


def _element(args: Sequence[instruction_ref], index: int) -> list[TensorSpec]:
    if len(args) != 1 or not args[0]._is_tuple or index not in range(len(args[0]._results)):
        raise ModelError(f"it needs one tuple, with an element {index!r}")
    return [args[0]._results[int(index)]]


def _apply(nodes: Nodes, op: operation, args: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The importer tells the results' shapes. Arithmetic on fp8 is done in float32, and rounded."""
    function = OPERATIONS[op.name()]
    try:
        inspect.signature(function).bind(nodes, *args)
    except TypeError:
        raise ModelError(f"it does not take {len(args)} operands") from None
    narrow = {x.dtype for x in args if x.dtype in FP8_TYPES and op.name() != "convert"}
    if narrow and len({x.dtype for x in args} & {*FP8_TYPES, FLOAT32}) > 1:
        raise ModelError("the types of its operands differ. Use convert")
    wide = [replace(x, name=nodes.cast(x, FLOAT32), dtype=FLOAT32) if x.dtype in narrow else x for x in args]
    try:
        names = function(nodes, *wide, **op.values())
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"an attribute is not valid ({error})") from None
    probe = _graph(nodes.protos, list(dict.fromkeys(args)), [names] if isinstance(names, str) else names, [])
    results = list(Program(_model(probe)).outputs)
    for dtype in narrow:
        results = [
            replace(y, name=nodes.cast(y, dtype), dtype=dtype) if y.dtype == FLOAT32 else y for y in results
        ]
    return results


def _graph(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[str],
    literals: Sequence[onnx.TensorProto],
) -> onnx.GraphProto:
    described = [
        helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape)
        for x in inputs
    ]
    return helper.make_graph(
        nodes, "module", described, [onnx.ValueInfoProto(name=y) for y in outputs], literals
    )


def _model(graph: onnx.GraphProto) -> ModelFiles:
    return ModelFiles.open(helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)]))
