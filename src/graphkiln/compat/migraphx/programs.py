"""MIGraphX's `program`: an ONNX model, parsed or built by hand, which changes in place."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from graphkiln.compat.calls import any_arguments
from graphkiln.compat.migraphx.arguments import argument
from graphkiln.compat.migraphx.building import Graph
from graphkiln.compat.migraphx.errors import InputError, UnsupportedError, as_runtime_errors
from graphkiln.compat.migraphx.instructions import instruction_ref, operation
from graphkiln.compat.migraphx.listing import instructions_of
from graphkiln.compat.migraphx.shapes import Ranges, dynamic_dimension, shape, shape_of
from graphkiln.frontends.onnx import Source
from graphkiln.ir.signature import TensorSpec
from graphkiln.runtime.model import Model
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.storage.files import ModelFiles

NOTES_KEY = "graphkiln.compat.migraphx"


@dataclass(frozen=True)
class target:
    name: str

    @as_runtime_errors()
    def __post_init__(self) -> None:
        Options(self.name)


@dataclass(frozen=True)
class Notes:
    """What a program knows beyond its model. A saved file has them in the model's metadata."""

    ranges: Ranges = field(default_factory=dict)
    offload_copy: bool = True
    is_compiled: bool = True
    has_debug_symbols: bool = False

    @classmethod
    def read(cls, files: ModelFiles) -> Notes:
        metadata = {entry.key: entry.value for entry in Source.parse(files).proto.metadata_props}
        notes = cls(**json.loads(metadata.get(NOTES_KEY, "{}")))
        ranges: dict[str, Any] = notes.ranges
        return replace(
            notes,
            ranges={
                name: dynamic_dimension(r["min"], r["max"], set(r["optimals"])) for name, r in ranges.items()
            },
        )

    def added_to(self, files: ModelFiles) -> ModelFiles:
        source = Source.parse(files)
        entries = source.proto.metadata_props
        entry = next((entry for entry in entries if entry.key == NOTES_KEY), None) or entries.add(
            key=NOTES_KEY
        )
        entry.value = json.dumps(asdict(self), default=sorted)
        return source.serialized()


class program:
    def __init__(self) -> None:
        self._graph: Graph | None = (graph := Graph())
        """If it was built by hand. The files are then made when they are needed."""
        self._files: ModelFiles | None = None
        self._notes, self._precision = Notes(graph.ranges), "fp32"
        self._compiled: Model | None = None

    @classmethod
    def _of(
        cls, files: ModelFiles, notes: Notes, precision: str = "fp32", model: Model | None = None
    ) -> program:
        made = cls()
        made._files, made._notes, made._precision, made._compiled = files, notes, precision, model
        made._graph = None
        return made

    @property
    def _source(self) -> ModelFiles:
        return self._files or self._editable().files()

    def _editable(self) -> Graph:
        if self._graph is None:
            raise UnsupportedError("a program that was parsed, loaded or quantised cannot be changed by hand")
        return self._graph

    @cached_property
    @as_runtime_errors()
    def _listing(self) -> list[instruction_ref]:
        return instructions_of(Source.parse(self._source), self._notes.ranges, self._notes.has_debug_symbols)

    @cached_property
    @as_runtime_errors()
    def _parsed(self) -> Program:
        return Program(self._source)

    def _change(self, files: ModelFiles | None, precision: str) -> None:
        self._files, self._precision, self._compiled = files, precision, None
        vars(self).pop("_parsed", None)

    def _rewrite(self, files: ModelFiles) -> None:
        """The model now has other instructions."""
        self._change(files, self._precision)
        self._graph = None
        vars(self).pop("_listing", None)

    def _save(self, path: str | os.PathLike[str]) -> None:
        if self._compiled is None:
            files = replace(self._notes, is_compiled=False).added_to(self._source)
            Model(files, Options("ref", precision=self._precision)).save(path)
        else:
            self._compiled.save(path)

    # ------------------------------------------------------------ running

    @as_runtime_errors()
    def compile(
        self, t: target, offload_copy: bool = True, fast_math: bool = True, exhaustive_tune: bool = False
    ) -> None:
        notes = replace(self._notes, offload_copy=bool(offload_copy), is_compiled=True)
        files = notes.added_to(self._source)
        model = Model(files, Options(t.name, precision=self._precision, tune=bool(exhaustive_tune)))
        self._change(files, self._precision)
        self._notes, self._compiled = notes, model

    def is_compiled(self) -> bool:
        return self._compiled is not None

    @as_runtime_errors()
    def run(self, params: Mapping[str, Any]) -> list[argument]:
        if (model := self._compiled) is None:
            raise InputError("the program must be compiled before it is run")
        into = {
            spec.name: _as_declared(spec, params[name])
            for name, spec in self._output_parameters().items()
            if name in params
        }
        return list(map(argument, model.run(self._feeds(params), into=into or None).values()))

    def run_async(self, params: Mapping[str, Any], stream: int, stream_name: str) -> list[argument]:
        return self.run(params)

    def _feeds(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """As in MIGraphX, what is not a parameter is ignored."""
        inputs = (self._compiled or self._parsed).inputs
        return {spec.name: _as_declared(spec, params[spec.name]) for spec in inputs if spec.name in params}

    def _output_parameters(self) -> dict[str, TensorSpec]:
        """Without `offload_copy`, the caller can lend a buffer for each output whose size is known."""
        if self._compiled is None or self._notes.offload_copy:
            return {}
        return {
            f"main:#output_{number}": spec
            for number, spec in enumerate(self._compiled.outputs)
            if spec.shape is not None and all(isinstance(size, int) for size in spec.shape)
        }

    # ------------------------------------------------------------ descriptions

    def get_parameter_names(self) -> list[str]:
        return [*(spec.name for spec in (self._compiled or self._parsed).inputs), *self._output_parameters()]

    def get_parameter_shapes(self) -> dict[str, shape]:
        specs = *(self._compiled or self._parsed).inputs, *self._output_parameters().values()
        return dict(zip(self.get_parameter_names(), map(self._shape_of, specs)))

    def get_output_shapes(self) -> list[shape]:
        return list(map(self._shape_of, (self._compiled or self._parsed).outputs))

    def _shape_of(self, spec: TensorSpec) -> shape:
        return shape_of(spec, self._notes.ranges)

    def get_main_module(self) -> module:
        return module(self)

    @any_arguments(InputError)
    def create_module(self, name: str) -> module:
        return module(self, Graph(name, self._editable()))

    def sort(self) -> program:
        return self

    def print(self) -> None:
        print(self)

    @as_runtime_errors()
    def __repr__(self) -> str:
        return str(self._graph or self._parsed)


@dataclass(frozen=True)
class module:
    _program: program
    _graph: Graph | None = None
    """That of a module from `create_module`."""

    @contextmanager
    def _editing(self) -> Iterator[Graph]:
        main = self._program._editable()
        with as_runtime_errors():
            yield self._graph or main
        self._program._change(None, self._program._precision)

    @any_arguments(InputError)
    def add_parameter(self, name: str, shape: shape) -> instruction_ref:
        with self._editing() as graph:
            return graph.add_parameter(name, shape)

    @any_arguments(InputError)
    def add_literal(self, data: Any) -> instruction_ref:
        with self._editing() as graph:
            return graph.add_literal(data)

    @any_arguments(InputError)
    def add_instruction(
        self, op: operation, args: Sequence[instruction_ref], mod_args: Sequence[module] = ()
    ) -> instruction_ref:
        with self._editing() as graph:
            branches = [each._graph for each in mod_args if isinstance(each, module) and each._graph]
            if len(branches) != len(mod_args):
                raise InputError("'mod_args' must be modules from `create_module`")
            return graph.add_instruction(op, args, branches)

    @any_arguments(InputError)
    def add_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        with self._editing() as graph:
            return graph.add_return(args)

    def replace_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        with self._editing() as graph:
            return graph.add_return(args, replaces=True)

    def __iter__(self) -> Iterator[instruction_ref]:
        graph = self._graph or self._program._graph
        return iter(list(graph.instructions if graph else self._program._listing))

    def has_debug_symbols(self) -> bool:
        return any(each._symbols for each in self)

    def add_debug_symbols(self, ins: instruction_ref, symbols: Iterable[str]) -> None:
        ins._symbols.update(symbols)

    def remove_debug_symbols(self, ins: instruction_ref) -> None:
        ins._symbols.clear()

    def print(self) -> None:
        print(self)

    def __repr__(self) -> str:
        return str(self._graph) if self._graph else repr(self._program)


def _as_declared(spec: TensorSpec, buffer: Any) -> Any:
    """The buffer as a plain array. MIGraphX gives a scalar one axis."""
    if isinstance(buffer, list):
        return buffer
    array = np.asarray(buffer)
    return array.reshape(()) if spec.shape == () and array.shape == (1,) else array
