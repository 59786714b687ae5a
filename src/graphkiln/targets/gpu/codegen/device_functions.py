"""Triton functions that generated kernels call. Those that combine have the names of the `Combiner`s."""

import triton.language as tl
from triton import JITFunction as jit
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc

# ---------------------------------------------------------------- other programs


@jit
def await_previous_launch() -> None:
    """A launch may start while the one before it runs, if it waits here before it touches any memory."""
    gdc.gdc_wait()
    gdc.gdc_launch_dependents()


@jit
def arrives_last(counter: tl.tensor, parts: tl.constexpr) -> tl.tensor:
    """Whether the other programs that share a counter have got here. This one then sees what they stored."""
    tl.debug_barrier()  # One thread counts for all.
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    tl.store(counter, 0, is_last)
    tl.debug_barrier()
    return is_last


# ---------------------------------------------------------------- memory


@jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointer, mask = tl.broadcast(pointer, tl.cast(mask, tl.int1))
    return tl.load(pointer, mask, 0.0)


@jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    pointer, mask = tl.broadcast(pointer, tl.cast(mask, tl.int1))
    pointer, value = tl.broadcast(pointer, value)
    tl.store(pointer, value, mask)


@jit
def in_range(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (index >= -length) & (index < length)


@jit
def checked(
    index: tl.tensor, length: tl.tensor, matters: tl.tensor, fault: tl.tensor, check: tl.constexpr
) -> tl.tensor:
    """Of all the threads that find a fault, the one that first raises `fault[0]` describes it."""
    valid = in_range(index, length)
    report, faulty = tl.broadcast(fault, ~valid & matters)
    is_first = faulty & (tl.atomic_max(report, 1, faulty, sem="relaxed") == 0)
    tl.atomic_max(report, check + 1, is_first, sem="relaxed")
    store(report + 1, index, is_first)
    store(report + 2, length, is_first)
    return tl.where(valid, tl.where(index < 0, index + length, index), 0)


# ---------------------------------------------------------------- combiners


@jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@jit
def mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@jit
def min(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@jit
def max(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@jit
def logaddexp(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    gap = tl.where(x == y, 0, tl.abs(x - y))  # Infinity less itself would be NaN.
    return max(x, y) + libdevice.log1p(libdevice.exp(-gap))


# ---------------------------------------------------------------- integers


@jit
def quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """LLVM leaves a division by 0 undefined, and that of the lowest integer by -1."""
    is_special = y == 0
    if y.dtype.is_int_signed():
        is_special |= y == -1
    return tl.where(is_special, x * y, x // tl.where(is_special, 1, y))


@jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y == 0, 0, x - y * quotient(x, y))


@jit
def floor_quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    rest = remainder(x, y)
    return quotient(x, y) - ((rest != 0) & ((rest ^ y) < 0)).to(x.dtype)


@jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    square, rest = tl.broadcast(x, y)
    result = tl.full(square.shape, 1, x.dtype)
    for _ in range(x.dtype.primitive_bitwidth):
        result = tl.where((rest & 1) == 1, result * square, result)
        square *= square
        rest >>= 1
    return tl.where((y < 0) & (tl.abs(x) != 1), 0, result)


@jit
def shift_left(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    places = y & (x.dtype.primitive_bitwidth - 1)
    return tl.where(places == y, x << places, 0)


@jit
def shift_right(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    places = y & (x.dtype.primitive_bitwidth - 1)
    return tl.where(places == y, x >> places, x >> (x.dtype.primitive_bitwidth - 1) >> 1)


# ---------------------------------------------------------------- floats


@jit
def truncate(x: tl.tensor, low: tl.constexpr, beyond: tl.constexpr) -> tl.tensor:
    return tl.where((x >= low) & (x < beyond), x, low)


@jit
def round_to_odd(x: tl.tensor) -> tl.tensor:
    """The float32 that rounds to the same 16-bit float as a wider number would have."""
    if x.dtype.is_int64() or x.dtype.is_uint64():  # Its low bits shrink to one, if a double lacks them.
        low = x & 0x7FF
        x = tl.where(tl.abs(x.to(tl.float64)) < 2.0**53, x, (x - low) | ((low + 0x7FF) & 0x800))
    wide = x.to(tl.float64)
    narrow = wide.to(tl.float32)
    back = narrow.to(tl.float64)
    towards_zero = narrow.to(tl.uint32, bitcast=True) - (tl.abs(back) > tl.abs(wide)).to(tl.uint32)
    return (towards_zero | (back != wide).to(tl.uint32)).to(tl.float32, bitcast=True)


@jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    falling = libdevice.exp(-tl.abs(x))
    return tl.where(x < 0, falling, 1) / (1 + falling)


@jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * libdevice.erfc(x * -0.7071067811865476)


@jit
def gelu_from_tail(x: tl.tensor, log2_tail: tl.tensor, end: tl.constexpr) -> tl.tensor:
    tail = tl.where(tl.abs(x) < end, tl.exp2(log2_tail), 0)
    return x * tl.where(x < 0, tail, 1 - tail)


@jit
def owner_of(key: tl.tensor, owners: tl.tensor) -> tl.tensor:
    """Fibonacci hashing, which spreads keys evenly even if they are all multiples of something."""
    return (((key * 0x9E3779B1) & 0xFFFFFFFF) * owners) >> 32


@jit
def repeat_rows(x: tl.tensor, rows: tl.constexpr, times: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """A reshape leaves each element with its thread. A new axis would send them through shared memory."""
    spread = tl.reshape(tl.broadcast_to(x, [rows, columns]), [rows, 1, columns])
    return tl.reshape(tl.broadcast_to(spread, [rows, times, columns]), [rows * times, columns])


@jit
def precedes(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The order of a sort, in which NaN comes last."""
    return (x < y) | ((x == x) & (y != y))


@jit
def dot_bytes(unsigned: tl.tensor, signed: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Triton multiplies only signed bytes, so 128 comes off the lhs, and its share is put back."""
    sums = tl.dot((unsigned ^ 128).to(tl.int8, bitcast=True), signed, sums, out_dtype=tl.int32)
    return sums - tl.dot(tl.full(unsigned.shape, -128, tl.int8), signed)


@jit
def shift(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from scores. While they are all -inf, subtracting their maximum would give NaN."""
    return tl.where(row_max == -float("inf"), 0, row_max)


@jit
def softmax_step(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """The weights of some more scores, the factor for the earlier ones, and the new row maximum and sum."""
    higher = max(row_max, tl.reduce(scores, 1, max, keep_dims=True))
    weights = tl.exp(scores - shift(higher))
    rescale = tl.exp(row_max - shift(higher))
    return weights, rescale, higher, row_sum * rescale + tl.reduce(weights, 1, add, keep_dims=True)
