"""The inputs and outputs of a model, as its caller sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphkiln.ir.immutable import immutable
from graphkiln.ir.size import Shape, Symbol
from graphkiln.ir.types import Array, Container, DType, dtype_name, show


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model.

    A size is an integer, the name of a size that varies, or None if it varies and has no name. The whole
    shape is None if even the rank is open. The element type is None for an output that declares none.
    If the tensors come inside `containers`, such as `("optional", "sequence")`, type and shape are theirs.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    containers: tuple[Container, ...] = ()

    def __str__(self) -> str:
        shape = "[...]" if self.shape is None else show(["?" if n is None else n for n in self.shape])
        tensor = ("?" if self.dtype is None else dtype_name(self.dtype)) + shape
        return f"{self.name}: {' of '.join([*self.containers, tensor])}"


@immutable
class Signature:
    inputs: tuple[TensorSpec, ...]
    defaulted: tuple[TensorSpec, ...]
    """Inputs that have an initializer, which is a constant until a caller feeds them."""
    outputs: tuple[TensorSpec, ...]


def sizes_of(shapes: Mapping[str, Shape], feeds: Sequence[Array]) -> dict[str, int]:
    """The value of each input symbol, by name."""
    pairs = (pair for shape, feed in zip(shapes.values(), feeds) for pair in zip(shape, feed.shape))
    return {size.name: length for size, length in pairs if isinstance(size, Symbol)}
