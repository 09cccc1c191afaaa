"""Runs a program on a GPU."""
