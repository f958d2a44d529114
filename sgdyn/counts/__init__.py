"""Joint count distributions and their constrained maximum likelihood, on weighted arrays."""
