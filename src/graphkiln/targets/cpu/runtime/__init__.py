"""Runs a binary: the bytecode, its VM, the thread pool, and the memory of each call."""
