"""The CPU target: kernels generated as LLVM IR, played from a tape by native threads.

| modules                                    | job                                                 |
|--------------------------------------------|-----------------------------------------------------|
| registers, function                        | the vocabulary in which code is written             |
| elements, arithmetic, approximations       | element types, and the functions of `Map`           |
| frame, scope                               | how a kernel is called, and how its body is emitted |
| nest, product, attention, sequential       | the kernels                                         |
| tile, dots                                 | the innermost loop of products, and its one step    |
| isa, jit                                   | the processor, and machine code                     |
| player, pool                               | the code that plays a tape, and shares out its work |
| compiler, assembler                        | from a module to an image                           |
| image, tape                                | a compiled module as plain data                     |
| executable, run, threads, guarded          | running an image, also between guard pages          |
| timeline, ceilings                         | what each thread did, and what the machine could do |
"""

from graphkiln.targets.cpu.runtime.executable import CpuExecutable

__all__ = ["CpuExecutable"]
