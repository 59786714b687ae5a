"""The GPU target: kernels generated as Triton source."""
