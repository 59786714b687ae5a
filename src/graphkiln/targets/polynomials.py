"""Approximations that the kernels of more than one target evaluate. The constant term comes first."""

NORMAL_TAIL_END = 6
LOG2_NORMAL_TAIL = (
    *(-1.0, -1.15110922, -0.459162116, -0.0526650883, 0.00734157162),
    *(-3.69682588e-4, -8.43038142e-5, 1.73473782e-5, -9.93210847e-7),
)
"""The logarithm of the normal distribution's tail, up to that end. It is for GELU."""
