"""The CPU target: kernels generated as LLVM IR, launched from bytecode by native threads.

Each of these imports only those beneath it, and the runtime imports no generator.

| module or package | job                                                                 |
|-------------------|---------------------------------------------------------------------|
| backend           | what the rest of graphkiln calls                                    |
| tools             | guard pages, traces of the threads, and the machine's roofline      |
| compile           | from a module to a binary                                           |
| assembler         | from a plan to bytecode                                             |
| kernels           | a generator for each kind of kernel                                 |
| host              | the target for this processor                                       |
| microkernels      | the innermost loop of a GEMM, and the table of its instructions     |
| codegen           | how a kernel is called, and how its scalar expressions are emitted  |
| runtime           | the bytecode and its VM, the thread pool, contexts and the loader   |
| llvm              | values, functions, object code and the linker                       |
| target            | a processor as a value                                              |
"""
