"""Reads and writes checkpoints.

headers, shard, json_files, folder   open the files, and find which of them holds each tensor
names                                groups tensors into layers
records, steps                       read quantisation settings, and find run-time steps that make a layer unusable
producers, identify, describe        list how each tool stores a layer, find which wrote this one, and check its shapes
fp8, widen                           find which weights each scale of an FP8 layer covers, and dequantise the layer
read, layers                         read a stored layer as a Linear, and make the mapping that `load` returns
staging, configs, writer, save       write a checkpoint's folder, completely or not at all
fused, dense                         name the layers that serving engines fuse, and those that must stay unquantised
source, methods                      find a model in a folder or on the hub, and refuse a useless download early
fp8_source, selection, encode        read a model as dense, choose which layers to quantise, and quantise them
on_load                              chooses the layers that the decoder quantises as it loads them
"""

from .layers import load
from .save import save

__all__ = ["load", "save"]
