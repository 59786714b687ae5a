"""The intermediate representation: sizes, types, and modules of instructions in SSA form."""
