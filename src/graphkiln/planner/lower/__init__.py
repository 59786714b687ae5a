"""Turns the values that are stored into kernels, and control flow into jumps."""
