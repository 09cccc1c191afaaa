"""Reads and writes checkpoints.

headers, shard, json_files, folder   the files, and which of them holds each tensor
names                                sorts tensors into layers
records, steps                       what the configs say, and the steps there that make a layer unusable
producers, identify, describe        how each producer stores a layer, whose this one is, and whether it fits
fp8, widen                           which weights each scale of an FP8 layer is for, and its dense values
read, layers                         a stored layer as a Linear, and the mapping that `load` returns
staging, configs, writer, save       a folder that is filled whole or not at all, and what goes into it
fused, dense                         the layers that a model's readers fuse, and those that they need dense
source, methods                      finds a model in a folder or on the hub, and what rules out a download
fp8_source, selection, encode        reads a model as dense, chooses its layers, and quantises them
on_load                              which layers the decoder quantises as it loads them
"""

from .layers import load
from .save import save

__all__ = ["load", "save"]
