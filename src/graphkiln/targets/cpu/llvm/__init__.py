"""Writes LLVM IR, and turns it into object code. Nothing here knows of tensors."""
