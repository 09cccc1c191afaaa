"""Runs a program with numpy."""
