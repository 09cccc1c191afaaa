"""Implements `nvfp4.save`."""

import os
from collections.abc import Mapping
from typing import Any

from .._arrays.libraries import library_of
from .._core.formats import NDArray
from .._core.view import View
from .._ops.combine import row_major_scales
from .._ops.linear import Linear
from .._ops.tensor import PackedTensor
from .._runtime.transfer import download
from .writer import HostLayer, writing


def save(
    folder: str | os.PathLike[str],
    mapping: Mapping[str, Any],
    *,
    config: dict[str, Any] | None = None,
    format: str = "modelopt",
) -> None:
    """Writes a checkpoint into `folder`, which must be new or empty. After a failure, nothing is left.

    mapping: from a layer's name to a `Linear`, `Tensor` or `FP8Tensor`, and from any other tensor's name to an array.
    config: the model's config.json. Its record of quantisation is replaced by this checkpoint's. If it names a model,
        layers that serving engines fuse, such as q, k and v, must have one format, and in NVFP4 one global scale.
    format: "modelopt" or "compressed-tensors".
    """
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping must be a dict of layers and arrays, got {type(mapping).__name__}")
    with writing(folder, format, config) as writer:
        for name, value in mapping.items():
            if not isinstance(name, str):
                raise TypeError(f"names must be strings, got {name!r}")
            if isinstance(value, Linear | PackedTensor):
                writer.add_layer(name.removesuffix(".weight"), _host_layer(value))
            else:
                writer.add_arrays({name: _on_host(library_of(name, value).read(value))})


def _on_host(view: View) -> NDArray:
    return view.as_numpy() if view.device is None else download(view)


def _host_layer(value: Linear | PackedTensor) -> HostLayer:
    layer = value if isinstance(value, Linear) else Linear(value)
    packed, bias = layer.weight._packed, layer.bias
    return HostLayer(
        _on_host(packed.codes),
        None if packed.scales is None else _on_host(row_major_scales(packed)),
        _on_host(packed.global_scale) if isinstance(packed.global_scale, View) else packed.global_scale,
        None if bias is None else _on_host(library_of("bias", bias).read(bias)),
        layer.input_scale,
    )
