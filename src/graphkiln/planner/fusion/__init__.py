"""Decides which values are stored, and which are computed inside the kernels that use them."""
