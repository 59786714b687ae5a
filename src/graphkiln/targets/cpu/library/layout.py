"""The structures of the C API as int64 words, and the constant data that describes a model."""

from collections.abc import Sequence
from enum import IntEnum

from onnx.helper import np_dtype_to_tensor_dtype

from graphkiln.ir.immutable import immutable
from graphkiln.ir.signature import TensorSpec
from graphkiln.ir.types import Array
from graphkiln.targets.cpu.llvm.function import Function, spelt_bytes, text_constant
from graphkiln.targets.cpu.llvm.values import I64, Pointer
from graphkiln.targets.cpu.runtime.bytecode import Block
from graphkiln.targets.memory import CACHE_LINE

MAX_RANK = 16
MAGIC = b"graphkiln weights"
HEADER_BYTES = CACHE_LINE
"""Of the weights' file: the magic, and then a hash of the weights and the code."""
DESCRIPTOR_WORDS = 3


class Status(IntEnum):
    OK, ARGUMENT, INPUT, OUTPUT, MEMORY, FILE, WEIGHTS, PROCESSOR = range(8)


class TensorField(IntEnum):
    """Of `gk_tensor`."""

    DATA, TYPE_AND_RANK, SHAPE = range(3)
    BYTES = SHAPE + MAX_RANK
    CAPACITY, SIZE = BYTES + 1, BYTES + 2


class InfoField(IntEnum):
    """Of `gk_tensor_info`, and then those of a `Port` that the header does not show."""

    NAME, TYPE_AND_RANK, SHAPE = range(3)
    ELEMENT_BYTES = SHAPE + MAX_RANK
    TENSOR, ADDRESS, FIRST_SIZE, BAD_FORM, BAD_MEMORY, SIZE = range(ELEMENT_BYTES + 1, ELEMENT_BYTES + 7)


class Handle(IntEnum):
    """What the C API calls a context. Descriptors follow, and then two blocks for each output."""

    CONTEXT, POOL, ERROR, MAPPING = range(4)
    SEED, RUNS, ENTROPY_LENGTH = range(4, 7)
    """The first two are the elements of a random model's last input, and the third is its shape."""
    SIDE = 7
    """Which of its two blocks an output takes next. They take turns, so that an output can be fed back."""
    COPY = 8
    """A block for weights that were given at an address that does not start a cache line."""
    SIZE = COPY + Block.SIZE


@immutable
class Port:
    """An input or an output, with its registers."""

    spec: TensorSpec
    tensor: int
    """For its descriptor. An output whose size comes from data has none, and this is -1."""
    address: int = 0
    first_size: int = 0


@immutable
class Interface:
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    entropy: int | None
    """The register for the descriptor of a random model's last input."""
    file_bytes: int

    @property
    def blocks(self) -> int:
        """The word of a handle at which the outputs' blocks start."""
        return Handle.SIZE + DESCRIPTOR_WORDS * (len(self.inputs) + len(self.outputs) + 1)


def table(fn: Function, name: str) -> Pointer:
    """One of those that `tables` defines."""
    return fn.constant_data(name, f"@{name} = external constant i8").pointing_at(I64)


def tables(interface: Interface, bytecode: Array, kernels: Sequence[Function], header: bytes) -> str:
    """As LLVM assembly."""
    lines: dict[str, None] = {}

    def pointer(words: str) -> str:
        name, definition = text_constant(words)
        lines[definition] = None
        return f"i64 ptrtoint (ptr @{name} to i64)"

    def record(kind: str, port: Port) -> list[str]:
        spec = port.spec
        assert spec.dtype is not None and spec.shape is not None
        shape = [size if isinstance(size, int) else -1 for size in spec.shape]
        form = np_dtype_to_tensor_dtype(spec.dtype) | (len(shape) << 32)
        numbers = form, *shape, *[0] * (MAX_RANK - len(shape)), spec.dtype.itemsize
        bad_form = f"the {kind} {spec.name!r} has the wrong type or rank: it must be {spec}"
        bad_memory = f"the memory for the {kind} {spec.name!r} is {_BAD_MEMORY[kind]}"
        words = (f"i64 {n}" for n in (*numbers, port.tensor, port.address, port.first_size))
        return [pointer(spec.name), *words, pointer(bad_form), pointer(bad_memory)]

    for kind, ports in ("input", interface.inputs), ("output", interface.outputs):
        words = [word for port in ports for word in record(kind, port)]
        lines[f"@{kind}s = constant [{len(words)} x i64] [{', '.join(words)}]"] = None
    lines |= dict.fromkeys(f"declare void @{kernel.name}()" for kernel in kernels)
    addresses = ", ".join(f"ptr @{kernel.name}" for kernel in kernels)
    lines[f"@kernels = constant [{len(kernels)} x ptr] [{addresses}]"] = None
    for name, contents in ("bytecode", bytecode.tobytes()), ("header", header):
        lines[f"@{name} = constant {spelt_bytes(contents)}, align 8"] = None
    return "\n".join(lines)


_BAD_MEMORY = {
    "input": "null, misaligned, or fewer bytes than its shape needs",
    "output": "null, misaligned or too small, or overlaps an input or another output",
}
