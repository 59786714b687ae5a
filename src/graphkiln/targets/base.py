"""What the runtime asks of a target."""

from collections.abc import Callable, Mapping, Sequence
from threading import Thread
from typing import Any, Protocol, TypeAlias

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Module
from graphkiln.ir.shape_env import Guard
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.size import Shape
from graphkiln.ir.types import Array
from graphkiln.targets.weights import Weights


class Settings(Protocol):
    """The options of a model that concern its target."""

    @property
    def target(self) -> str: ...
    @property
    def precision(self) -> str: ...
    @property
    def compact_weights(self) -> bool: ...
    @property
    def arch(self) -> str | None: ...
    @property
    def tune(self) -> bool: ...
    @property
    def device(self) -> int | None: ...
    @property
    def thread_count(self) -> int: ...


@immutable
class CompileJob:
    weight_sink: Callable[[Weights], Any]
    """Takes the weights as a lazy stream, and says where it put them. It may run while kernels compile."""
    donations: Mapping[int, int]
    """For some outputs, an input that may be overwritten to make them."""
    threads: int = 1
    progress: Callable[[int, int], None] | None = None
    shapes: Sequence[Shape] = ()
    """Of the inputs, as the guards spell them. The module's own have been simplified by those guards."""
    guards: Sequence[Guard] = ()


@immutable
class NativeCode:
    binary: Any
    """Plain data, which only the backend that made it can read."""
    weights: Any
    """What the weight sink returned. By the time that the code is loaded, it must be the bytes themselves."""
    donated: list[int]


Compiled: TypeAlias = NativeCode | Module
"""A module is run as it is, by the reference target."""


class Executable(Protocol):
    native_steps: int
    host_steps: int

    @property
    def arena_bytes(self) -> int:
        """The largest arena that a call has needed so far."""
        ...

    def run(
        self, inputs: Sequence[Array], sizes: Mapping[str, int], into: Sequence[Array | None]
    ) -> list[Array]:
        """Run on contiguous, aligned inputs whose shapes give the symbols these values.

        `into` offers a contiguous array for some outputs, which is used if its shape turns out right. The
        results share no memory with each other, the inputs, or anything that a later run touches.
        """
        ...


class Backend(Protocol):
    """One is made for a model. Only `tuning`, `warm_up`, `lower` and `compile` may import the compiler."""

    generates_code: bool = True
    """Whether there is anything worth caching or saving."""

    def describe(self) -> str:
        """What the code is made for. It is good wherever this is the same."""
        ...

    def tuning(self) -> object:
        """What has been chosen for this very machine. Code that was compiled without it is slower."""
        return None

    def warm_up(self) -> Thread | None:
        """A compilation is coming. Gives a thread that fills the cache with what it will need, if any."""
        return None

    def lower(self, module: Module) -> Module:
        """Optimise a module, and rewrite it to suit this target's kernels."""
        ...

    def compile(self, lowered: Module, job: CompileJob) -> Compiled: ...

    def load(self, code: NativeCode) -> Executable: ...

    # A target with memory of its own overrides the rest.

    def borrow_feeds(self, feeds: Any) -> Any:
        """The feeds, with each of another library's device arrays as one of ours."""
        return feeds

    def is_on_device(self, spec: TensorSpec, feed: Any) -> bool:
        """Whether a feed is used where it lies, with no conversion."""
        return False

    def to_device(self, array: Array) -> Any:
        return array

    def read_rows(self, matrices: Any, start: int, stop: int) -> Array:
        """A copy on the host of `matrices[:, start:stop]`, for an array that `to_device` gave."""
        return np.array(matrices[:, start:stop])

    def write_rows(self, matrices: Any, start: int, rows: Array) -> None:
        matrices[:, start : start + rows.shape[1]] = rows
