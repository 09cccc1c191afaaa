"""The command line, and what it checks and times with.

cli, arguments, host              the command, what may be typed, and the terminal
generate, serve, inspect          those commands
quantize_model, compare           likewise, with `calibrate` for the moments and `texts` for what a model reads
check, cases                      `nvfp4 check`, and its awkward calls
bench, tune, shapes               products, timed one at a time
decode_step                       all of a model's linear layers
generation_speed, draft_speed     whole models
workload, timing                  a product's operands, cold, and the ways of timing it
reference, random_model           random weights, with the answers that they must give
"""
