"""Every target that the compiler's tables declare, and how this machine can run each.

One that it lacks is reported as skipped. If it is wider than the host, it is also emulated: the same IR is
compiled for the host, with a portable definition of each intrinsic.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import pytest

from graphkiln.system import topology
from graphkiln.targets.cpu.host import host_targets
from graphkiln.targets.cpu.llvm import object_code
from graphkiln.targets.cpu.llvm.function import Function
from graphkiln.targets.cpu.llvm.values import F32, I16, I32, U8, Type
from graphkiln.targets.cpu.microkernels import generic, table
from graphkiln.targets.cpu.microkernels.table import (
    MICROKERNELS,
    Microkernel,
    extensions_of,
    find_microkernel,
)
from graphkiln.targets.cpu.target import ISAS, CpuTarget

HOST_TRIPLE, HOST_FEATURES = topology.host_triple(), topology.host_features()
EMULATOR = replace(host_targets()["avx2"], extensions=()) if "avx2" in host_targets() else None
"""What emulated code is compiled for. It has the fused multiply-add and the half conversions."""


def _name_and_triple(isa):
    architecture = isa.architecture or "aarch64"
    if HOST_TRIPLE.startswith(architecture):
        return isa.name, HOST_TRIPLE
    return f"{isa.name}-{architecture}", f"{architecture}-unknown-linux-gnu"


BARE = {name: CpuTarget(triple, isa) for isa in ISAS for name, triple in [_name_and_triple(isa)]}
"""Each ISA with no extension."""
WIDEST = CpuTarget(_name_and_triple(ISAS[0])[1], ISAS[0], extensions_of(ISAS[0]))
"""Plans that tests look at are made for this, so that they are the same on every machine."""


def microkernel_targets():
    """Each row of the table, with its own ISA, or with each one that has no row of its own for the types."""
    for row in MICROKERNELS:
        for name, bare in BARE.items():
            needs = tuple(need for need in row.needs if need in extensions_of(bare.isa))
            target = CpuTarget(bare.triple, bare.isa, needs)
            if row.suits(target) and (row.isa or find_microkernel(target, row.lhs, row.rhs) is row):
                yield row, name, target


class Processor(NamedTuple):
    target: CpuTarget
    is_emulated: bool = False
    row: Microkernel | None = None
    """It is put first in the table."""

    def choose(self, monkeypatch):
        """Have all that the test compiles be for this target."""
        features = frozenset([*self.target.isa.features, *self.target.extensions])
        monkeypatch.setattr(topology, "host_features", lambda: features)
        monkeypatch.setenv("GRAPHKILN_ISA", self.target.isa.name)
        monkeypatch.delenv("GRAPHKILN_WITHOUT", raising=False)
        if self.row:
            monkeypatch.setattr(table, "MICROKERNELS", (self.row, *MICROKERNELS))
        if self.is_emulated:
            compile_object = object_code._object_file

            def emulated(function, target):
                if target == self.target:
                    function, target = Portable(function), EMULATOR
                return compile_object(function, target)

            monkeypatch.setattr(object_code, "_object_file", emulated)
        return self.target


def ways_to_run(target, name, row=None):
    """Parameters for a test."""
    missing = [each for each in (*target.isa.features, *target.extensions) if each not in HOST_FEATURES]
    if target.triple != HOST_TRIPLE:
        reason = f"this processor is not {target.triple}"
    elif missing:
        reason = f"this processor lacks {missing[0]}"
    else:
        return [pytest.param(Processor(target, row=row), id=name)]
    ways = [pytest.param(None, id=name, marks=pytest.mark.skip(reason=reason))]
    if target.triple == HOST_TRIPLE and EMULATOR:
        ways.append(pytest.param(Processor(target, is_emulated=True, row=row), id=f"{name}-emulated"))
    return ways


EACH_ISA = [way for name, target in BARE.items() for way in ways_to_run(target, name)]


def each_microkernel(suits):
    return [
        way
        for row, name, target in microkernel_targets()
        if suits(row)
        for way in ways_to_run(target, f"{row.name}-on-{name}", row)
    ]


# ---------------------------------------------------------------- portable intrinsics


def _vpdpbusd(total, unsigned, signed):
    return generic.dot_bytes(unsigned, signed, total)


def _vdpbf16ps(total, lhs, rhs):
    return generic.dot_bfloat16(lhs, rhs, total)


def _vpmaddwd(lhs, rhs):
    products = lhs.to(I32) * rhs.to(I32)
    return products.shuffle(range(0, lhs.lanes, 2)) + products.shuffle(range(1, lhs.lanes, 2))


def _vpmaddubsw(unsigned, signed):
    return _vpmaddwd(unsigned.to(U8).to(I16), signed.to(I16)).max(-(2**15)).min(2**15 - 1).to(I16)


def _vcvttps2dq(x, *unmasked):
    return ((x >= -(2.0**31)) & (x < 2.0**31)).select(x, -(2.0**31)).to(I32)


def _vcvtps2dq(x, *unmasked):
    return _vcvttps2dq(x.fn.intrinsic("rint", x))


PORTABLE = {
    "avx512.vpdpbusd": _vpdpbusd,
    "avx512bf16.dpbf16ps": _vdpbf16ps,
    "avx512.pmaddw.d": _vpmaddwd,
    "avx512.pmaddubs.w": _vpmaddubsw,
    "avx512.mask.cvttps2dq": _vcvttps2dq,
    "avx512.mask.cvtps2dq": _vcvtps2dq,
}
FOREIGN = re.compile(r"declare (.*) @(llvm\.x86\.(?!sse|avx\.|avx2\.)(\S*?)(?:\.\d+)?)\((.*)\) nounwind\n")


def _type(text):
    lanes, element = re.fullmatch(r"<?(?:(\d+) x )?(\w+)>?", text).groups()
    return {"i8": Type("int", 8), "i16": I16, "i32": I32, "float": F32}[element].times(int(lanes or 1))


class Portable:
    """A function in which each intrinsic that the emulator lacks is an ordinary function."""

    def __init__(self, function):
        self.name, text = function.name, str(function)
        for result, intrinsic, stem, parameters in FOREIGN.findall(text):
            if stem not in PORTABLE:
                pytest.skip(f"{intrinsic} has no portable definition")
            twin = Function("portable", [*map(_type, parameters.split(", "))], _type(result))
            twin.finish(PORTABLE[stem](*twin.parameters))
            text = text.replace(f"@{intrinsic}(", f"@{twin.name}(")
            text = re.sub(rf"declare .* @{twin.name}\(.*\n", "", text)
            text += str(twin).replace("define ", "define internal ")
        declarations = dict.fromkeys(re.findall(r"(?m)^declare .*\n", text))
        self._text = "".join(declarations) + re.sub(r"(?m)^declare .*\n", "", text)

    def __str__(self):
        return self._text
