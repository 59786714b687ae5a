"""The GPU target: kernels generated as Triton source, and launched through the vendor's driver.

| module or package | job                                                                   |
|-------------------|-----------------------------------------------------------------------|
| backend           | what the rest of graphkiln calls                                      |
| compile           | from a module to a binary                                             |
| kernels           | a generator for each kind of kernel                                   |
| codegen           | how scalar expressions are emitted, and the functions that they call  |
| runtime           | the device and its drivers, arrays, launches, graphs and tuning       |
| toolchain         | compiles or interprets Triton source                                  |
| source, target    | a kernel's source as data, and each architecture with its tiles       |
"""
