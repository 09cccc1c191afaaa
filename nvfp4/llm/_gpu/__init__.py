"""Runs a program on a GPU.

memory, stacks, buffers   where its weights and buffers lie
fit                       whether they fit
spare                     the memory that is left, for pages and for graphs
inputs, penalties         a batch, as the kernels read it
ngram_rows                its rows of any table of n-grams
calls, launches           which kernels run each operation, and their launches
branches                  which of those may run at the same time
arguments                 the parameters of those that the resident kernel runs too
attention, delta_net      the sizes of the kernels for those two operations
workspace                 the scratch memory of every operation
drafts                    the launches that make drafts
resident_plan, phases     what the resident kernel's phases are, and how operations are matched to them
resident_bands            how a phase's rows are divided among the SMs
resident_launch           how that kernel divides an SM's shared memory
resident, trial           binding that kernel to memory, and whether to use it
costs, cheaper_mtp        what a step with drafts costs, and an MTP head in NVFP4
float16_norms             which norms' results are float16
bfloat16_mixers           the type of the mixers' matrices
runner, step_queue        graphs of those, and the queue of steps
params, resident_params   the structs and sizes that the kernels share with these
"""
