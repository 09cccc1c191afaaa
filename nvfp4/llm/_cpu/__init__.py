"""Runs a program with numpy.

operations   what each operation computes
drafts       how each source makes its drafts
runner       runs steps, checks their drafts, and chooses their tokens
"""
