"""Reads NVFP4 layers from safetensors checkpoints.

folder     finds a checkpoint's files
shard      reads one file's header, and maps its tensors
names      sorts tensors into layers
producers  decides from the headers how each layer is stored, or why it is skipped
unmarked   finds what changes a layer's meaning without showing in its own tensors
read       turns a stored layer into a Linear
layers     the mapping that `load` returns
"""

from .layers import load

__all__ = ["load"]
