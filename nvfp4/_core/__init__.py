"""The format, views of memory, packed tensors and chips. Nothing here touches CUDA."""
