"""Emits the scalar expressions of a kernel as vector code."""
