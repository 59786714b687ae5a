"""How a model is to be compiled."""

from collections.abc import Callable, Mapping
from dataclasses import field
from functools import cached_property
from numbers import Integral

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.ir.immutable import immutable
from graphkiln.system.topology import usable_cores
from graphkiln.targets import TARGETS, TargetEntry

PRECISIONS = tuple(dict.fromkeys(precision for entry in TARGETS.values() for precision in entry.precisions))


@immutable
class Options:
    """The first eight are the arguments of `gk.compile`. The others are for use inside the package."""

    target: str = "cpu"
    threads: int | None = None
    precision: str = "fp32"
    dims: Mapping[str, int] = field(default_factory=dict)
    seed: int | None = None
    arch: str | None = None
    tune: bool = False
    device: int | None = None

    donations: Mapping[str, str] = field(default_factory=dict)
    """For some outputs, an input that the run may overwrite and return as that output, to save a copy."""
    compact_weights: bool = False
    """Whether a CPU stores float32 weights in 16 bits where that is exact. It pays for GEMMs of few rows."""
    progress: Callable[[int, int], None] | None = None
    """Is told how many kernels have been compiled, and of how many."""
    throwaway: bool = False
    """Whether the model will never be compiled again, so that its weights would only crowd the cache."""

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("target", self.target, tuple(TARGETS)),
            ("precision", self.precision, PRECISIONS),
        ):
            if value not in choices:
                raise UnsupportedError(f"the {name} {value!r} is not supported; choose from {list(choices)}")
        if self.arch is not None:
            self._require_target("an architecture", lambda entry: entry.has_devices)
        if self.device is not None:
            self._require_target("a device", lambda entry: entry.has_devices)
            if not isinstance(self.device, Integral) or not 0 <= self.device < 2**31:
                raise InputError(f"device must be the number of a GPU, from 0 on, not {self.device!r}")
        self._require_target(
            f"the precision {self.precision!r}", lambda entry: self.precision in entry.precisions
        )
        if not isinstance(self.arch, str | None):
            raise InputError(f"arch must be a name such as 'sm_90', not {self.arch!r}")
        if self.threads is not None and (not isinstance(self.threads, Integral) or self.threads < 1):
            raise InputError(f"threads must be a positive whole number, not {self.threads!r}")
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise InputError(f"seed must be a whole number, not {self.seed!r}")
        if not isinstance(self.dims, Mapping):
            raise InputError(f"dims must be a dict from names to sizes, not {self.dims!r}")

    def _require_target(self, asked: str, supports: Callable[[TargetEntry], bool]) -> None:
        if not supports(TARGETS[self.target]):
            others = " or ".join(repr(name) for name, entry in TARGETS.items() if supports(entry))
            raise UnsupportedError(f"{asked} is for the target {others}, not for {self.target!r}")

    @cached_property
    def thread_count(self) -> int:
        return usable_cores() if self.threads is None else int(self.threads)
