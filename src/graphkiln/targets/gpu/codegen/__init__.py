"""Emits the scalar expressions of a kernel as Triton source."""
