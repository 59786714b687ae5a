"""What the system says of the processor."""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from graphkiln.system import arm_features, calls, macos, x86_features

_TRIPLES = {
    "x86_64-linux-gnu": "x86_64-unknown-linux-gnu",
    "aarch64-linux-gnu": "aarch64-unknown-linux-gnu",
    "win_amd64": "x86_64-pc-windows-msvc",
}
"""By the platform in the names of Python's extension modules. Asking LLVM would slow a warm start."""
_ARM_MODEL = Path("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1")


@cache
def host_triple() -> str:
    for platform, triple in _TRIPLES.items():
        if f"-{platform}." in EXTENSION_SUFFIXES[0]:
            return triple
    from llvmlite.binding import get_process_triple

    return str(get_process_triple())


def host_processor() -> str:
    """It tells one design from another, and is not meant to be shown."""
    if host_triple().startswith("x86_64"):
        return x86_features.signature()
    with suppress(OSError):
        return _ARM_MODEL.read_text()
    from llvmlite.binding import get_host_cpu_name

    return str(get_host_cpu_name())


@cache
def data_caches() -> dict[int, int]:
    """By level, the bytes that one logical core has to itself. It lacks those that the system keeps quiet."""
    if sys.platform == "win32":
        return calls.data_caches()
    if sys.platform == "darwin":
        return macos.data_caches()
    return read_caches(Path("/sys/devices/system/cpu/cpu0/cache"))


def read_caches(folder: Path) -> dict[int, int]:
    shares = {}
    for index in folder.glob("index*"):
        with suppress(OSError):  # Linux leaves out what the firmware does not tell it.
            kind, level, size, sharers = (
                (index / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_map")
            )
            if kind != "Instruction":
                cores = int(sharers.replace(",", ""), 16).bit_count()
                shares[int(level)] = 1024 * int(size.removesuffix("K")) // max(cores, 1)
    return {level: share for level, share in sorted(shares.items()) if share}


@cache
def host_features() -> frozenset[str]:
    """Those that a kernel can use, as LLVM spells them."""
    if host_triple().startswith(("aarch64", "arm64")):
        return arm_features.reported()
    return x86_features.reported() if host_triple().startswith("x86_64") else frozenset()


def request_matrix_registers() -> bool:
    """Whether this process, on x86-64, may now use AMX. Until it has asked, Linux traps the instructions."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not calls.libc.syscall(arch_prctl, request_permission, tile_data)


def usable_cores() -> int:
    """It heeds the process's affinity and the quota of its container."""
    if sys.platform == "darwin":
        return macos.performance_cores()
    import loky  # It takes a noticeable share of a warm start.

    return int(loky.cpu_count())


def gpu_drivers() -> list[str]:
    """Those that have a device here. Under WSL, only the library tells."""
    files = {"cuda": ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"), "hip": ("/dev/kfd",)}
    return [driver for driver, paths in files.items() if any(Path(path).exists() for path in paths)]
