"""Compiles ptx/*.cu to cubins, for the Makefile and for pip."""
