"""Compiles each .cu file under ptx/ to a cubin, for the Makefile and for pip."""
