"""The weight formats, views of memory, packed tensors and descriptions of chips. Nothing here touches CUDA."""
