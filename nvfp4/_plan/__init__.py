"""Pure planning: operands give a problem, and with a chip, a kernel, a grid, shared memory and tensor maps."""
