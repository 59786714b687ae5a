"""The GPU target: kernels generated as Triton source, and launched through the vendor's driver.

| module or package | job                                                                   |
|-------------------|-----------------------------------------------------------------------|
| backend           | what the rest of graphkiln calls                                      |
| compile           | from a module to a binary                                             |
| merging           | makes one launch of several                                           |
| versions          | chooses which schedules and assumptions a kernel is compiled with     |
| kernels           | a generator for each kind of kernel                                   |
| codegen           | how scalar expressions are emitted, and the functions that they call  |
| runtime           | the device and its drivers, arrays, launches, graphs and tuning       |
| toolchain         | compiles or interprets Triton source                                  |
| source, schedule  | a kernel's source as data, and how long it should take                |
| target            | each architecture, with its tiles                                     |
"""
