"""MIGraphX's `program`: an ONNX model whose sizes have been set, and which changes in place."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from graphkiln.compat.migraphx.arguments import argument
from graphkiln.compat.migraphx.shapes import UNBOUNDED, dynamic_dimension, shape, type_name
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.onnx import Source
from graphkiln.ir.signature import TensorSpec
from graphkiln.runtime.model import Model
from graphkiln.runtime.options import Options
from graphkiln.runtime.program import Program
from graphkiln.storage.files import ModelFiles

NOTES_KEY = "graphkiln.compat.migraphx"


def build_by_hand(*arguments: object, **keywords: object) -> NoReturn:
    raise UnsupportedError("a program cannot be built by hand. Write an ONNX model, and call parse_onnx")


@dataclass(frozen=True)
class target:
    name: str

    def __post_init__(self) -> None:
        Options(self.name)


@dataclass(frozen=True)
class Notes:
    """What a program knows beyond its model. A saved file has them in the model's metadata."""

    ranges: dict[str, dynamic_dimension] = field(default_factory=dict)
    """By the names of the sizes that are open."""
    offload_copy: bool = True
    is_compiled: bool = True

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
        self._files: ModelFiles | None = None
        self._notes, self._precision = Notes(), "fp32"
        self._compiled: Model | None = None

    @classmethod
    def _of(
        cls, files: ModelFiles, notes: Notes, precision: str = "fp32", model: Model | None = None
    ) -> program:
        made = cls()
        made._files, made._notes, made._precision, made._compiled = files, notes, precision, model
        return made

    @property
    def _source(self) -> ModelFiles:
        return self._files or build_by_hand()

    @cached_property
    def _parsed(self) -> Program:
        return Program(self._source)

    def _change(self, files: ModelFiles, precision: str) -> None:
        self._files, self._precision, self._compiled = files, precision, None
        vars(self).pop("_parsed", None)

    def _save(self, path: str | os.PathLike[str]) -> None:
        if self._compiled is None:
            files = replace(self._notes, is_compiled=False).added_to(self._source)
            Model(files, Options("ref", precision=self._precision)).save(path)
        else:
            self._compiled.save(path)

    # ------------------------------------------------------------ running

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
        if spec.containers:
            raise UnsupportedError(f"MIGraphX's API cannot describe {spec}; use gk.compile")
        sizes = spec.shape or ()
        ranges = [
            dynamic_dimension(size, size)
            if isinstance(size, int)
            else self._notes.ranges.get(str(size), UNBOUNDED)
            for size in sizes
        ]
        if all(each.is_fixed() for each in ranges):
            return shape(type_name(spec.dtype), [each.min for each in ranges])
        return shape(type_name(spec.dtype), dyn_dims=ranges)

    def get_main_module(self) -> module:
        return module(self)

    create_module = build_by_hand

    def sort(self) -> program:
        return self

    def print(self) -> None:
        print(self)

    def __repr__(self) -> str:
        return str(self._parsed) if self._files else "an empty program"


@dataclass(frozen=True)
class module:
    _program: program

    add_instruction = add_literal = add_parameter = add_return = build_by_hand

    def print(self) -> None:
        print(self)

    def __repr__(self) -> str:
        return repr(self._program)


def _as_declared(spec: TensorSpec, buffer: Any) -> Any:
    """The buffer as a plain array. MIGraphX gives a scalar one axis."""
    if isinstance(buffer, list):
        return buffer
    array = np.asarray(buffer)
    return array.reshape(()) if spec.shape == () and array.shape == (1,) else array
