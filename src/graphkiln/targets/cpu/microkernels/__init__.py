"""The innermost loop of every GEMM, and the table of instructions that it can be made of."""
