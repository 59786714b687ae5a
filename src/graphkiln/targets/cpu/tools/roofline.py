"""Measures what this machine can do at best: multiply-adds, and reads from the cache and from memory."""

import ctypes
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from graphkiln.ir.types import FLOAT32, FLOAT64, INT32, UINT8, Array, DType
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.object_code import Library, compile_functions
from graphkiln.targets.cpu.llvm.values import F32, PTR
from graphkiln.targets.cpu.microkernels.steps import Dot
from graphkiln.targets.cpu.target import chosen_isa
from graphkiln.targets.memory import address_of, aligned_bytes

DEPTH = 64
"""The steps of a product whose operands fit the first level of the cache."""
STREAMS = 4
CACHED_BYTES = 256 << 10
"""For each thread. That is too much for the first level of the cache, and fits the second."""
UNCACHED_BYTES = 512 << 20
ATTEMPTS = 15


def peak_flops(threads: int, operands: DType = FLOAT32) -> float:
    """Operations a second in the tile of a product, with a multiply-add counted as two."""
    isa, trips = chosen_isa(), 30_000
    dot = Dot(isa, operands, {UINT8: INT32, FLOAT64: FLOAT64}.get(operands, FLOAT32))
    vectors = isa.widest_tile
    height, width = isa.tile_height(vectors), vectors * dot.lanes
    fn = Function("peak", [PTR])
    data, zero = fn.parameters[0].pointing_at(dot.sum), fn.constant(0, dot.sum.times(dot.lanes))
    sums = [[fn.variable(zero) for _ in range(vectors)] for _ in range(height)]
    for _ in fn.range(0, trips):
        for step in fn.range(0, DEPTH):
            dot.step([data + (step + row * DEPTH) for row in range(height)], data + step * width, sums)
    data.store(sum(total.value for row in sums for total in row))
    arrays = _zeros(threads, DEPTH * (width + height) * dot.sum.bits // 8)
    products = height * width * dot.sum.bits // (8 * operands.itemsize)
    return 2 * threads * trips * DEPTH * products / _best_time(fn, arrays)


def cache_bandwidth(threads: int) -> float:
    """In bytes a second."""
    return _bandwidth(threads, CACHED_BYTES, passes=8000)


def memory_bandwidth(threads: int) -> float:
    """In bytes a second."""
    return _bandwidth(threads, UNCACHED_BYTES // threads, passes=1)


def _bandwidth(threads: int, size: int, passes: int) -> float:
    lanes = chosen_isa().lanes
    length = size // (STREAMS * 16384) * 4096 + 272  # The streams fall into different sets of the cache.
    fn = Function("read", [PTR])
    data = fn.parameters[0].pointing_at(F32)
    sums = [fn.variable(fn.constant(0, F32.times(lanes))) for _ in range(STREAMS)]
    for _ in fn.range(0, passes):
        for position in fn.range(0, length, lanes):
            for stream, total in enumerate(sums):
                total.value += (data + (stream * length + position)).load(lanes)
    data.store(sum(total.value for total in sums))
    arrays = _zeros(threads, 4 * STREAMS * length)
    return passes * sum(array.nbytes for array in arrays) / _best_time(fn, arrays)


def _zeros(count: int, size: int) -> list[Array]:
    """They are written, since all the pages that never were are one and the same."""
    arrays = [aligned_bytes(size) for _ in range(count)]
    for array in arrays:
        array.fill(0)
    return arrays


def _best_time(fn: Function, arrays: Sequence[Array]) -> float:
    """Call the function on all the arrays at once, each in a thread of its own."""
    library = Library(compile_functions([fn], chosen_isa()))
    native = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.addresses[0])
    times = []
    with ThreadPoolExecutor(len(arrays)) as threads:
        for _ in range(ATTEMPTS):
            start = time.perf_counter()
            list(threads.map(native, map(address_of, arrays)))
            times.append(time.perf_counter() - start)
    return min(times)
