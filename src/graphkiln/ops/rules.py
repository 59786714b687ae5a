"""What the type rules and NumPy meanings of the primitives share."""

from collections.abc import Sequence

from graphkiln.errors import ModelError
from graphkiln.ir.size import Size
from graphkiln.ir.types import Array, TensorType, dtype_name, shape_problem


def expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise ModelError(complaint)


def expect_possible(shape: Sequence[Size]) -> None:
    if problem := shape_problem(shape):
        raise ModelError(problem)


def expect_same_dtype(*types: TensorType) -> None:
    if any(type_.dtype != types[0].dtype for type_ in types):
        names = ", ".join(dtype_name(type_.dtype) for type_ in types)
        raise ModelError(f"the operands must have one element type, but have {names}")


def expect_same_shape(*types: TensorType) -> None:
    if any(type_.shape != types[0].shape for type_ in types):
        raise ModelError(f"the operands must have one shape, but are {', '.join(map(str, types))}")


def integers(sizes: Sequence[Size]) -> tuple[int, ...]:
    """Sizes that are known to be plain integers, as all are once a program runs."""
    found = tuple(size for size in sizes if isinstance(size, int))
    assert len(found) == len(sizes), f"{sizes} is still symbolic"
    return found


def compact(array: Array) -> Array:
    """Undo a broadcast: cut every axis along which the elements repeat to length 1."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
