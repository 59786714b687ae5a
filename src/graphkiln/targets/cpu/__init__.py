"""The CPU target: kernels generated as LLVM IR, played from a tape by native threads.

| modules                                    | job                                                 |
|--------------------------------------------|-----------------------------------------------------|
| registers, function                        | the vocabulary in which code is written             |
| elements, arithmetic, approximations       | element types, and the functions of `Map`           |
| frame, scope                               | how a kernel is called, and how its body is emitted |
| nest, product, attention, sequential, tile | the kernels                                         |
| isa, jit, memory                           | the processor, machine code and raw memory          |
| tape, player, pool, run, executable        | running a plan                                      |
"""

from graphkiln.targets.cpu.executable import CpuExecutable, StepTime

__all__ = ["CpuExecutable", "StepTime"]
