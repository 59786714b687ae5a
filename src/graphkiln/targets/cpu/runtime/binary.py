"""What compiling leaves, apart from the block of weights."""

from graphkiln.ir.immutable import immutable
from graphkiln.planner.ir.plan import Buffer, Plan
from graphkiln.targets.cpu.llvm.machine_code import MachineCode
from graphkiln.targets.cpu.runtime.bytecode import Bytecode
from graphkiln.targets.cpu.target import CpuTarget


@immutable
class CpuBinary:
    """It is plain data with no address in it, so another process can run it just as well."""

    target: CpuTarget
    plan: Plan
    bytecode: Bytecode
    kernels: MachineCode
    vm: MachineCode
    offsets: dict[Buffer, int]
    """Where each constant and packed buffer lies among the weights."""
    extents: dict[Buffer, tuple[int, int]]
    """Where its bytes start and stop. With a negative stride, they start before its first element."""
