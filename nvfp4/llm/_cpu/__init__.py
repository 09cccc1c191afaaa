"""Runs a program with numpy.

operations   what each operation computes
recurrence   DeltaNet and Mamba-2
norms        the RMS norm
kv_cache     where attention's keys and values lie in the pages
drafts       how each source makes its drafts
runner       runs steps, checks their drafts, and chooses their tokens
"""
