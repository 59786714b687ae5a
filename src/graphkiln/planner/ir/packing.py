"""How the operands of a GEMM lie in memory. The target chooses, and `targets/packing.py` carries it out."""

from typing import NamedTuple, Protocol

from graphkiln.ir.immutable import immutable, unique
from graphkiln.ir.size import Size, ceil_div
from graphkiln.ir.types import Array, DType


@immutable
class BlockQuantization:
    """The layout of both operands when one step along K is a block of quantised weights. It counts in words.

    A column of the rhs has the words of its codes, its scale, and with zero points `-scale * zero_point`.
    Each byte of a word has several fields. The lowest fields of its four bytes are four consecutive codes,
    and so are the next.

    A row of the lhs has its floats. With `in_bytes` it has their int8 codes, their scale and the codes' sum.
    """

    bits: int
    size: int
    in_bytes: bool
    has_zero_points: bool
    """Without them, the zero point is the middle code."""
    per_step: int = 1
    """A step may take two blocks in bytes, whose scales then share the word after their codes as bfloat16."""

    @property
    def code_words(self) -> int:
        return self.size * self.bits // 32

    @property
    def rhs_words(self) -> int:
        """For a whole step."""
        return self.per_step * self.code_words + (2 if self.has_zero_points else 1)

    @property
    def lhs_words(self) -> int:
        """For one block."""
        return self.size // 4 + 2 if self.in_bytes else self.size


@immutable
class Packing:
    """The rhs is cut into panels of NR columns: `[N / NR][steps along K][NR][KR]`, padded with zeros.

    The lhs is read where it lies, KR neighbouring elements at a step. With `blocks` the elements are 32-bit
    words, and a step is `[words][NR]`.
    """

    dtype: DType
    """Of the packed elements. It is wider than that of the weights if the processor cannot widen them."""
    nr: int
    kr: int = 1
    blocks: BlockQuantization | None = None
    microkernel: str | None = None
    """The name of the row that reads this layout, on a target that has a table of them."""
    needs_dense_lhs: bool = False
    """Whether the microkernel loads several steps of a row at once, so that they must lie side by side."""

    @property
    def k_per_step(self) -> int:
        return self.blocks.per_step * self.blocks.size if self.blocks else self.kr

    @property
    def step_elements(self) -> int:
        """How much of a panel one step reads."""
        return self.nr * (self.blocks.rhs_words if self.blocks else self.kr)

    def matrix_elements(self, steps: Size, columns: Size) -> Size:
        return ceil_div(columns, self.nr) * steps * self.step_elements


class QuantizedMatrix(NamedTuple):
    """The weights of a `BlockMatMul`, or a stack of them."""

    codes: Array
    zero_points: Array
    scales: Array


@unique
class Unpacked:
    """Weights that are yet to be packed. Plain ones are `[*batch, *steps, KR, N]`."""

    weights: Array | QuantizedMatrix
    packing: Packing
    batch_rank: int = 0
    mixture: Array | None = None
    """For a batch of one axis: each row of factors makes a matrix, as a weighted sum of those given."""


class Banding(NamedTuple):
    height: int
    """The most rows in a band."""
    min_rows: int
    """With fewer in all, it is better for the threads to share out the weights."""


class Machine(Protocol):
    """What the planner asks of a target."""

    @property
    def transposes_tiles(self) -> bool:
        """Whether a transposition by itself is quicker than accesses that jump from lane to lane."""
        ...

    @property
    def always_packs(self) -> bool:
        """Whether an rhs that is not constant must be packed too, by a kernel in each run."""
        ...

    @property
    def max_decode_rows(self) -> int:
        """For up to this many rows, attention is split over its keys. Zero stands for never."""
        ...

    @property
    def max_padded_channels(self) -> int:
        """With up to this many, copying an image into its padding costs less than taking each tap apart."""
        ...

    def banding(self, row_bytes: int, weight_bytes: int) -> Banding | None:
        """For kernels that pass rows of this size to and from a GEMM. None stands for never."""
        ...

    def packing(self, lhs: DType, rhs: DType, columns: Size, weights: Array | None = None) -> Packing:
        """`weights` is the rhs, if it is a constant, with the steps along K as its last axis."""
        ...

    def block_packing(self, blocks: BlockQuantization, columns: Size) -> Packing:
        """The target may take fewer blocks in a step than `blocks` offers."""
        ...
