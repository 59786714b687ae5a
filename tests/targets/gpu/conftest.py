import numpy as np
import pytest
from triton.runtime.interpreter import InterpreterBuilder

from graphkiln.targets.gpu.runtime.drivers.interpreter import Interpreter
from graphkiln.targets.gpu.runtime.launcher import Launcher


@pytest.fixture(autouse=True)
def _no_stray_accesses(monkeypatch):
    """The interpreter would let a kernel touch any memory. Here it must keep within its launch's buffers."""
    extents, allowed = {}, [(0, 2**63)]  # The stand-ins for bindings do not say which launch they run.

    def before(owner, name, look):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: look(*args) or original(*args))

    def extent_of(launcher, buffer):
        start, binary = launcher._addresses[buffer], launcher._binary
        if buffer in binary.extents:
            return [start - binary.offsets[buffer] + edge for edge in binary.extents[buffer]]
        return start, start + launcher._value(buffer.bytes)

    def make_call(launcher, launch, program, original=Launcher._call):
        call = original(launcher, launch, program)
        is_exact = all(buffer.kind != "growable" for buffer in launch.slots)
        spans = [extent_of(launcher, launch.slots[slot]) for slot in program.code.slots] if is_exact else []
        extents[id(call)] = [*spans, (call.arguments[-1], call.arguments[-1] + 24)] if spans else [(0, 2**63)]
        return call

    def enter(_, call):
        allowed[:] = extents[id(call)]

    def check(pointers, mask):
        starts = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        ends = starts + pointers.get_element_ty().primitive_bitwidth // 8
        assert np.any([(low <= starts) & (ends <= high) for low, high in allowed], 0).all(), "a stray access"

    monkeypatch.setattr(Launcher, "_call", make_call)
    before(Interpreter, "launch", enter)
    before(InterpreterBuilder, "create_masked_load", lambda _, pointers, mask, *rest: check(pointers, mask))
    before(
        InterpreterBuilder, "create_masked_store", lambda _, pointers, x, mask, *rest: check(pointers, mask)
    )
