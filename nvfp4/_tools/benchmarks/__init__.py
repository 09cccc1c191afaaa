"""The benchmarks of `nvfp4 bench`. Each checks its results, and reports no time for a wrong one.

products            single products, each beside a plain read of its weights
decode_step         the linear layers of all of a model's blocks, in one CUDA graph (--model)
generation_speed    a whole model's prefill and decode (--generate)
draft_speed         a whole model with speculative decoding (--drafts)
agent_speed         a whole model in a coding agent's long conversations (--agent)
workload            a product to time, with its operands on the host and on the GPU
timing              the ways of timing work on a GPU
errors              WrongResult
"""
