"""The right answers, which `nvfp4 check`, the benchmarks and the tests compare results with.

products    random operands, their products in float64, and the error that the accuracy contract allows
cases       random calls with awkward shapes, strides and alignments, each compared with those products
decoder     a whole model on the GPU, compared with the same model on the CPU
"""
