"""Runs a program with numpy.

operations   what each operation computes
recurrence   DeltaNet and Mamba-2
streams      mixers of several residual streams, and what n-grams add to those
index        which positions sparse attention sees
norms        the RMS norm
recent       a state that holds the last few tokens' rows
kv_cache     where attention's keys and values lie in the pages
drafts       how each source makes its drafts
runner       runs steps, checks their drafts, and chooses their tokens
"""
