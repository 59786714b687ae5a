"""One description of each kind of GPU. All that differs between their kernels follows from it."""

from dataclasses import replace
from typing import ClassVar, Literal

from graphkiln.errors import UnsupportedError
from graphkiln.ir.immutable import immutable
from graphkiln.ir.narrow import BFLOAT16
from graphkiln.ir.size import Size
from graphkiln.ir.types import FLOAT16, FLOAT32, UINT8, UINT32, Array, DType
from graphkiln.planner.ir.packing import BlockQuantization, Packing


@immutable
class Tile:
    rows: int
    """With one row, a GEMM is a matrix-vector product, and leaves the matrix units alone."""
    columns: int
    """In attention, these are keys."""
    k: int
    """For operands of 16 bits. Others take as many bytes."""
    warps: int
    stages: int
    """How many steps of K are on their way from memory at once."""


@immutable
class Arch:
    name: str
    backend: Literal["cuda", "hip"]
    warp_size: int
    shared_bytes: int
    """The most that one program may use."""
    sms: int
    """Of a typical GPU of this kind, for which schedules are compiled. A launch goes by its own GPU's."""
    matrix_rate: int
    """The multiplications of 16-bit floats that an SM makes in a cycle."""
    gemm_tiles: tuple[Tile, ...]
    attention_tiles: tuple[Tile, ...]
    matrix_types: tuple[DType, ...] = (FLOAT32, FLOAT16, BFLOAT16, UINT8)
    """What Triton multiplies on its matrix units. Float32 stands for TF32."""
    overlaps_launches: bool = False
    """Whether it has programmatic dependent launch."""

    transposes_tiles: ClassVar[bool] = False
    always_packs: ClassVar[bool] = False
    max_decode_rows: ClassVar[int] = 0
    max_padded_channels: ClassVar[int] = 0

    def banding(self, row_bytes: int, weight_bytes: int) -> None:
        return None

    def packing(self, lhs: DType, rhs: DType, columns: Size, weights: Array | None = None) -> Packing:
        """Matrix units want K to run along memory."""
        return Packing(rhs, nr=1)

    def block_packing(self, blocks: BlockQuantization, columns: Size) -> Packing:
        """Codes share their words along K, so here a vector's worth of columns runs along memory."""
        return Packing(UINT32, nr=4, blocks=replace(blocks, per_step=1))


_NVIDIA = Arch(
    "sm_90",
    "cuda",
    warp_size=32,
    shared_bytes=227 << 10,
    sms=132,
    matrix_rate=2048,
    gemm_tiles=(
        Tile(128, 256, 64, 8, 3),
        Tile(128, 128, 64, 8, 3),
        Tile(128, 64, 64, 4, 3),
        Tile(64, 128, 64, 4, 4),
        Tile(64, 64, 64, 4, 4),
        Tile(64, 32, 128, 4, 4),
        Tile(32, 32, 128, 4, 4),
        Tile(16, 32, 128, 4, 4),
        Tile(16, 16, 256, 4, 4),
        Tile(1, 8, 256, 1, 1),
        Tile(1, 4, 1024, 4, 1),
    ),
    attention_tiles=(
        Tile(64, 64, 0, 4, 2),
        Tile(64, 32, 0, 4, 2),
        Tile(16, 32, 0, 4, 2),
        Tile(16, 16, 0, 8, 1),
    ),
)
_AMD = Arch(
    "gfx942",
    "hip",
    warp_size=64,
    shared_bytes=64 << 10,
    sms=304,
    matrix_rate=1024,
    gemm_tiles=(
        Tile(128, 128, 64, 8, 2),
        Tile(64, 128, 64, 4, 2),
        Tile(64, 64, 64, 4, 2),
        Tile(32, 32, 64, 4, 2),
        Tile(16, 32, 64, 2, 2),
        Tile(1, 8, 256, 1, 1),
        Tile(1, 4, 1024, 4, 1),
    ),
    attention_tiles=(
        Tile(64, 64, 0, 4, 1),
        Tile(64, 32, 0, 4, 1),
        Tile(16, 32, 0, 2, 1),
        Tile(16, 16, 0, 4, 1),
    ),
)

_NO_TF32 = FLOAT16, BFLOAT16, UINT8
_AMPERE = replace(_NVIDIA, name="sm_86", shared_bytes=99 << 10, sms=72, matrix_rate=512)
_HOPPER = replace(_NVIDIA, overlaps_launches=True)
_BLACKWELL = replace(_HOPPER, name="sm_100", sms=148, matrix_rate=4096)
_RADEON = Arch(
    "gfx1100",
    "hip",
    warp_size=32,
    shared_bytes=64 << 10,
    sms=96,
    matrix_rate=256,
    gemm_tiles=(
        Tile(128, 128, 32, 8, 1),
        Tile(64, 64, 32, 4, 1),
        Tile(32, 32, 32, 4, 1),
        Tile(16, 32, 32, 2, 1),
        Tile(1, 8, 256, 1, 1),
        Tile(1, 4, 1024, 4, 1),
    ),
    attention_tiles=(Tile(64, 32, 0, 4, 1), Tile(16, 32, 0, 4, 1), Tile(16, 16, 0, 8, 1)),
    matrix_types=_NO_TF32,
)

ARCHS = {
    arch.name: arch
    for arch in (
        # Triton does not use a T4's tensor cores.
        replace(_AMPERE, name="sm_75", shared_bytes=64 << 10, sms=40, matrix_types=()),
        replace(_AMPERE, name="sm_80", shared_bytes=163 << 10, sms=108, matrix_rate=1024),
        _AMPERE,
        replace(_AMPERE, name="sm_89", sms=128),
        _HOPPER,
        _BLACKWELL,
        replace(_BLACKWELL, name="sm_103"),
        replace(_AMPERE, name="sm_120", sms=170, overlaps_launches=True),
        replace(_AMD, name="gfx90a", sms=104, matrix_rate=512, matrix_types=_NO_TF32),
        _AMD,
        replace(
            _AMD, name="gfx950", shared_bytes=160 << 10, sms=256, matrix_rate=2048, matrix_types=_NO_TF32
        ),
        replace(_RADEON, name="gfx1030", sms=80, matrix_types=()),
        _RADEON,
        replace(_RADEON, name="gfx1101", sms=60),
        replace(_RADEON, name="gfx1201", sms=64, matrix_rate=512),
    )
}


def arch_named(name: str) -> Arch:
    if name not in ARCHS:
        raise UnsupportedError(f"the GPU architecture {name!r} is not supported; choose from {list(ARCHS)}")
    return ARCHS[name]
