"""Runs a program with numpy.

operations   what each operation computes
runner       steps, with their drafts and their choices of tokens
"""
