"""Gives values to the sizes that a model leaves open."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphkiln.cli.flags import SizeFlags, split_sizes
from graphkiln.errors import InputError
from graphkiln.frontends.onnx import Source, read_signature
from graphkiln.ir.condition import Condition
from graphkiln.ir.signature import TensorSpec
from graphkiln.runtime.feeds import check_shape

MAX_TRIED_LENGTH = 4096


def sized_inputs(source: Source, sizes: SizeFlags) -> list[TensorSpec]:
    """The model's inputs, with the sizes that the flags give."""
    dims = {}
    for name, numbers in split_sizes(sizes.dim_param).items():
        if len(numbers) != 1:
            raise InputError(f"--dim-param takes a name and one whole number, as in '--dim-param @{name} 8'")
        dims[name] = numbers[0]
    specs = with_shapes(read_signature(source.proto.graph, dims).inputs, split_sizes(sizes.input_dim))
    if sizes.batch is None:
        return specs
    batched = {
        spec.name: (sizes.batch, *spec.shape[1:])
        for spec in specs
        if spec.shape and not isinstance(spec.shape[0], int)
    }
    if not batched:
        raise InputError(f"--batch has nothing to set: no first axis is open in {', '.join(map(str, specs))}")
    return _spread(specs, batched)


def with_shapes(specs: Sequence[TensorSpec], shapes: Mapping[str, tuple[int, ...]]) -> list[TensorSpec]:
    for name, shape in shapes.items():
        check_shape(find_input(specs, name), shape)
    return _spread(specs, shapes)


def find_input(specs: Sequence[TensorSpec], name: str) -> TensorSpec:
    for spec in specs:
        if spec.name == name:
            return spec
    raise InputError(f"the model has no input {name!r}. It takes {', '.join(map(str, specs)) or 'none'}")


def _spread(
    specs: Sequence[TensorSpec], shapes: Mapping[str, tuple[int | str | None, ...]]
) -> list[TensorSpec]:
    """Give some inputs these shapes. A named size that gets a value has it in every input."""
    named = {
        size: value
        for spec in specs
        for size, value in zip(spec.shape or (), shapes.get(spec.name, ()))
        if isinstance(size, str) and size[0].isalnum()
    }
    found = []
    for spec in specs:
        shape = shapes.get(spec.name, spec.shape)
        if shape is not None:
            shape = tuple(named.get(size, size) if isinstance(size, str) else size for size in shape)
        found.append(replace(spec, shape=shape))
    return found


def fix_sizes(source: Source, specs: Sequence[TensorSpec]) -> None:
    """Declare these sizes in the model, so that it is compiled for them alone."""
    declared = {info.name: info.type for info in source.proto.graph.input}
    for spec in specs:
        if spec.shape is not None and declared[spec.name].HasField("tensor_type"):
            shape = declared[spec.name].tensor_type.shape
            shape.SetInParent()
            for axis, size in enumerate(spec.shape):
                dim = shape.dim[axis] if axis < len(shape.dim) else shape.dim.add()
                if isinstance(size, int):
                    dim.dim_value = size


def satisfy(conditions: Sequence[Condition], start: Mapping[str, int]) -> dict[str, int]:
    """Values near `start` for which the conditions hold, as far as a short search finds them.

    Each round mends the first broken condition by moving one symbol: the one that has moved least, lest
    two conditions pull the same one to and fro.
    """
    values, moves = dict(start), Counter[str]()
    pending = list(conditions)
    for _ in range(8 * len(conditions)):
        broken = next((condition for condition in pending if not _holds(condition, values)), None)
        if broken is None:
            break
        names = sorted((symbol.name for symbol in broken.symbols), key=lambda name: (moves[name], name))
        repairs = (_repair(broken, pending, values, name) for name in names)
        if repair := next(filter(None, repairs), None):
            values |= repair
            moves.update(repair.keys())
        else:
            pending.remove(broken)
    return values


def _repair(
    broken: Condition, conditions: Sequence[Condition], values: dict[str, int], name: str
) -> dict[str, int] | None:
    """The next value of one symbol that mends a condition, and breaks none that speaks of it alone.

    Larger values come first, so that symbols which must be equal chase each other in one direction.
    """
    own = [c for c in conditions if {symbol.name for symbol in c.symbols} == {name} and _holds(c, values)]
    for value in (*range(values[name], MAX_TRIED_LENGTH + 1), *range(values[name], 0, -1)):
        if all(_holds(condition, values | {name: value}) for condition in (broken, *own)):
            return {name: value}
    return None


def _holds(condition: Condition, values: Mapping[str, int]) -> bool:
    return condition.holds(lambda symbol: values[symbol.name])
