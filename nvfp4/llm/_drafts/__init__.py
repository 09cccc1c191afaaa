"""Speculative decoding: a step guesses a few further tokens, the drafts, and the model checks them all at once.

source   the interface of a source of drafts, and which source a model has
lookup   drafts that are copied from earlier in the text
mtp      drafts from the model's multi-token prediction (MTP) head
plan     how many drafts an answer asks for in each step

These describe a source without running it. `_cpu/drafts.py` and `_gpu/drafts.py` run each one.
"""
