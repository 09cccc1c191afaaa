"""Decides how to launch a product. Nothing here touches a GPU or knows an address.

`shapes` checks the operands' layouts, and `problem` reduces them to a `Problem`, with the help of `axes`. `choose`
picks one of the `kernels` and its configuration for that problem and a chip. The configuration then gives a `GemvPlan`,
from `launch`: a grid, shared memory and tensor maps. `slots` handles a sum over experts that takes two launches.
"""
