"""Runs a program on a GPU.

memory, stacks, fit       where its weights and buffers lie, and whether they fit
spare                     the memory that is left, for pages and for graphs
inputs, penalties         a batch, as the kernels read it
launches                  its operations as launches of ptx/decoder/
arguments                 the parameters of those that the resident kernel runs too
attention, delta_net      the sizes of those two's kernels
phases, resident, trial   the resident kernel's plan, its binding, and whether to use it
resident_launch           how that kernel divides an SM's shared memory
costs, cheaper_mtp        what a step with drafts costs, and an MTP head in NVFP4
float16_norms             which norms' results are float16
runner                    graphs of those, and the queue of steps
params, resident_params   the structs and sizes that the kernels share with these
"""
