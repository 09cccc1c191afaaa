"""The commands. Each is the function `run` of the module with its name.

generate, serve      run a language model
inspect              lists a checkpoint's layers
quantize, compare    quantise a model, and measure what that lost
check                compares the GPU's results with the reference
bench, tune          time products or whole models, and find the fastest configurations of the kernels

The other modules are parts of those commands:

calibration          measures the moments of each layer's inputs, for `quantize`
texts                the token ids that `quantize` and `compare` run a model on
shapes               turns the shapes that are given to `bench` and `tune` into workloads
"""
