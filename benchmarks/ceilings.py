"""What this machine can do at best: multiply-adds on registers, and reads from memory."""

import ctypes
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.timing import describe_machine, parser
from graphkiln.targets.cpu.function import Function
from graphkiln.targets.cpu.isa import chosen_isa
from graphkiln.targets.cpu.jit import Library, translate
from graphkiln.targets.cpu.registers import F32, I64, PTR

CHAINS = 12
STREAMS = 4


def peak_flops(threads: int) -> float:
    """In float32 operations a second, with a multiply-add counted as two."""
    lanes, trips = chosen_isa().lanes, 10**7
    fn = Function("peak", [PTR, I64])
    data = fn.parameters[0].pointing_at(F32)
    factor = data.load(lanes)
    sums = [fn.variable((data + n * lanes).load(lanes)) for n in range(CHAINS)]
    for _ in fn.range(0, fn.parameters[1]):
        for total in sums:
            total.value = factor.times_plus(factor, total.value)
    for number, total in enumerate(sums):
        (data + number * lanes).store(total.value)
    arrays = [np.full(CHAINS * lanes, 0.5, np.float32) for _ in range(threads)]
    return threads * trips * CHAINS * lanes * 2 / _best_time(fn, arrays, trips)


def memory_bandwidth(threads: int) -> float:
    """In bytes a second, reading 1 GiB in all."""
    lanes = chosen_isa().lanes
    fn = Function("read", [PTR, I64])
    data, length = fn.parameters[0].pointing_at(F32), fn.parameters[1]
    sums = [fn.variable(fn.constant(0, F32.times(lanes))) for _ in range(STREAMS)]
    for position in fn.range(0, length, lanes):
        for stream, total in enumerate(sums):
            total.value += (data + (stream * length + position)).load(lanes)
    data.store(sum(total.value for total in sums))
    count = 2**28 // (threads * STREAMS * 4096) * 4096 + 272  # The streams fall into different cache sets.
    arrays = [np.ones(STREAMS * count, np.float32) for _ in range(threads)]
    return sum(array.nbytes for array in arrays) / _best_time(fn, arrays, count)


def _best_time(fn: Function, arrays: Sequence[np.ndarray], count: int) -> float:
    """Call the function on all the arrays at once, each in a thread of its own."""
    library = Library(translate([fn], chosen_isa()))
    native: Callable[[int, int], None] = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(
        library.addresses[0]
    )
    times = []
    with ThreadPoolExecutor(len(arrays)) as threads:
        for _ in range(15):
            start = time.perf_counter()
            list(threads.map(lambda array: native(array.ctypes.data, count), arrays))
            times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    count = parser(__doc__).parse_args().threads
    flops, bandwidth = peak_flops(count) / 1e9, memory_bandwidth(count) / 1e9
    print(f"{describe_machine(count)}: {flops:.0f} GFLOP/s, {bandwidth:.0f} GB/s")
