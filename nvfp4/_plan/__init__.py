"""Pure planning: a problem and a chip give a kernel, a grid, shared memory and tensor maps."""

KERNELS = ("direct", "tma", "cp_async")
