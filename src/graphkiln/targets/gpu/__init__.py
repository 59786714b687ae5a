"""The GPU target: kernels generated as Triton source, and launched through the vendor's driver.

| modules                                       | job                                                      |
|-----------------------------------------------|----------------------------------------------------------|
| arch                                          | each kind of card, and its tiles                         |
| scope, arithmetic, device                     | how a body is emitted, and the functions that it calls   |
| kernels, nest, product, attention, sequential | the kernels                                              |
| code, build, interpret                        | a kernel's source, compiled or interpreted               |
| compiler, image                               | from a module to plain data                              |
| drivers, context, arrays                      | the card, its memory, and the arrays in that             |
| executable, run, launcher                     | running an image: its steps, their graphs and tuning     |

Only `device`, `build` and `interpret` import Triton.
"""
