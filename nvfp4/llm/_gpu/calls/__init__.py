"""Says which kernels of ptx/decoder/ run an operation, with what grids and parameters. Nothing here launches them.

kernel_call   what the others are given, and what they return
tokens        the small operations between products, and the choice of tokens and drafts
dense         products with dense weights
attention     attention over all of a context or a window
sparse        sparse attention, and its index
recurrence    DeltaNet and Mamba-2
streams       several residual streams: their mixers, and the memory of n-grams
"""
