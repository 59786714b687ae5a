"""What the system says of the processor."""

from functools import cache

import llvmlite.binding as llvm


def host_triple() -> str:
    return str(llvm.get_process_triple())


@cache
def host_features() -> frozenset[str]:
    """As LLVM spells them."""
    return frozenset(name for name, is_present in llvm.get_host_cpu_features().items() if is_present)


def usable_cores() -> int:
    """It heeds the process's affinity and the quota of its container."""
    import loky  # It takes a noticeable share of a warm start.

    return int(loky.cpu_count())
