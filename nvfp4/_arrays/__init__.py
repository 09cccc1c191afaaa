"""Reads the arrays of any library, on the host or a GPU, as strided views, and orders work between libraries."""
