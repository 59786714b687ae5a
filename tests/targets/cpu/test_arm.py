"""What Arm needs besides its microkernels. Any machine can check these."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from replay.corpus import layers, quantized_layers
from support import parse
from support.plans import launches, planned
from support.quantized import random_codes
from support.searches import SUPPRESSION, forest

from graphkiln.planner.ir.expressions import Apply, walk
from graphkiln.planner.ir.kernels import Bands
from graphkiln.system import arm_features, topology
from graphkiln.targets.cpu import kernels
from graphkiln.targets.cpu.host import host_target
from graphkiln.targets.cpu.llvm.object_code import assembly, compile_functions
from graphkiln.targets.cpu.runtime import thread_pool
from graphkiln.targets.cpu.runtime.entry_points import entry_points
from graphkiln.targets.cpu.target import CpuTarget, isas_for

LINUX, MACOS = "aarch64-unknown-linux-gnu", "arm64-apple-darwin23.6.0"
MACH_O_FOR_ARM64 = bytes.fromhex("cffaedfe 0c000001")
OTHER_KINDS = """(float[m, n] x, int64[m, n] places, float16[m, n] h) => (sums, top, scattered, turned, s) {
    axis = Constant<value = int64 {1}>()  sums = CumSum(x, axis)
    count = Constant<value = int64[1] {2}>()  top, where = TopK(x, count)
    scattered = ScatterElements<reduction = "add">(x, places, x)
    turned = Transpose(x)  wide = Cast<to = 1>(h)  sine = Sin(wide)  s = Softmax(sine)
}"""


def neon(triple, *extensions):
    return CpuTarget(triple, isas_for(triple)["neon"], extensions)


def test_every_kind_of_kernel_compiles_for_macos():
    m1, m2 = neon(MACOS, "dotprod"), neon(MACOS, "i8mm", "dotprod", "bf16")
    named = dict([*layers(), *quantized_layers()])
    others = parse(OTHER_KINDS), SUPPRESSION, forest(3, ["BRANCH_LEQ"])
    plans = [(m1, planned(model, target=m1)) for model in others]
    for name in "winograd", "depthwise", "attention", "bytes", "blocks4-4-None-bfloat16":
        plans.append((m1, planned(named[name], target=m1)))
    for name, precision in ("gemm", "bf16"), ("gemm", "fp16"), ("blocks4-4-None-float32", "fp32"):
        plans.append((m2, planned(named[name], precision=precision, target=m2)))
    assert {type(kernel) for _, plan in plans for kernel in plan.kernels} == {*kernels._GENERATORS, Bands}
    codes = [compile_functions(entry_points(m1.baseline), m1.baseline, bundled=True)]
    for target, plan in plans:
        emitted = kernels.emit_all(plan.kernels, target).values()
        codes.append(compile_functions([each.function for each in emitted], target))
    assert {each[:8] for code in codes for each in code.objects} == {MACH_O_FOR_ARM64}


@pytest.mark.parametrize("triple", [LINUX, MACOS])
def test_a_kernel_reaches_only_its_own_constants_directly(triple):
    """`adrp` reaches 4 GiB. The linker keeps an object's sections and its table of addresses together."""
    model = parse("(float[1, 40, 9] x) => (y) { y = Conv<pads = [1, 1]>(x, f) }", f=np.ones((8, 40, 3), "f"))
    target = neon(triple)
    gemm = next(kernel for kernel in planned(model, target=target).kernels if kernel.kind == "conv")
    text = assembly(kernels.emit_all([gemm], target)[gemm].function, target)
    pages = re.findall(r"\badrp\s+x\d+, (\S+)", text)
    assert any("zeros" in page for page in pages)
    assert all(re.match(r":got:|\.LCPI|lCPI|.*@GOTPAGE", page) for page in pages)
    assert re.search(r"(?i)\bmsr\s+fpcr", text), "subnormals are not flushed"


def test_a_worker_yields_as_it_spins_and_fetches_a_kernel_afresh():
    target = neon(LINUX).baseline
    (take_tasks,) = (worker := thread_pool.worker(target)).callees
    assert "\tyield" in assembly(worker, target) and "\tisb" in assembly(take_tasks, target)


@pytest.mark.parametrize(
    ("extensions", "microkernel", "stored"),
    [((), "int8", "uint8"), (("dotprod",), "neon-sdot", "int8"), (("i8mm",), "neon-usmmla", "uint8")],
)
@pytest.mark.parametrize("zero", [np.uint8(3), np.int8(-128)], ids=repr)
def test_activations_are_stored_with_the_sign_that_the_microkernel_takes(
    extensions, microkernel, stored, zero
):
    graph = """(float[m, 8] x) => (y) {
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear(w, s)
        p = MatMul(a, b)  r = QuantizeLinear(p, s, z)  c = DequantizeLinear(r, s, z)
        t = MatMul(c, b)  u = QuantizeLinear(t, s, z)  y = DequantizeLinear(u, s, z)
    }"""
    model = parse(graph, w=random_codes(np.int8, 8, 8), s=np.float32(0.1), z=zero)
    rounding, first, second = (x.kernel for x in launches(planned(model, target=neon(LINUX, *extensions))))
    assert rounding.store.dtype == first.store.dtype == stored
    assert first.packing.microkernel == second.packing.microkernel == microkernel
    assert "xor" not in [node.function for node in walk(second.store) if isinstance(node, Apply)]


@pytest.mark.parametrize(
    ("triple", "platform", "extensions"),
    [(LINUX, "linux", {"dotprod", "bf16"}), (MACOS, "darwin", {"dotprod", "i8mm"})],
)
def test_the_features_are_those_that_the_system_reports(triple, platform, extensions, monkeypatch):
    auxiliary = {16: 1 << 20, 26: ~(1 << 13)}
    controls = {"hw.optional.arm.FEAT_DotProd": 1, "hw.optional.arm.FEAT_I8MM": 1}
    monkeypatch.setattr(arm_features, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(arm_features, "calls", SimpleNamespace(libc=SimpleNamespace(getauxval=auxiliary.get)))
    monkeypatch.setattr(arm_features.macos, "sysctl_number", lambda name: controls.get(name, 0))
    monkeypatch.setattr(topology, "host_triple", lambda: triple)
    monkeypatch.setattr(topology, "host_features", topology.host_features.__wrapped__)
    for variable in "GRAPHKILN_ISA", "GRAPHKILN_WITHOUT":
        monkeypatch.delenv(variable, raising=False)
    assert (host_target().isa.name, set(host_target().extensions)) == ("neon", extensions)
