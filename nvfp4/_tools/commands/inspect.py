"""`nvfp4 inspect`: lists what a checkpoint holds, from its headers alone."""

from collections import Counter

from ..._checkpoint import load
from ..._checkpoint.folder import absolute
from ..._checkpoint.source import find_model
from ..terminal import printable


def run(path: str, producer: str | None) -> None:
    is_local = absolute(path).exists() or path.lower().endswith((".safetensors", ".gguf", ".json"))
    layers = load(path if is_local else find_model(path), producer=producer)
    summaries = layers._summaries()
    width = max((len(printable(name)) for name in (*summaries, *layers.skipped)), default=0)
    counts = Counter(layer.format.name.upper() for layer in summaries.values())
    totals = " and ".join(f"{count} {format}" for format, count in counts.most_common())
    print(f"{totals} layers" if totals else "0 layers")
    for name, layer in summaries.items():
        notes = [layer.producer]
        if layer.has_bias:
            notes.append("bias")
        if layer.has_input_scale:
            notes.append("input scale")
        shape = "x".join(map(str, layer.shape))
        print(f"  {printable(name):<{width}}  {shape:>16}  {layer.format.name.upper():<5}  {', '.join(notes)}")
    print(f"{len(layers.skipped)} skipped")
    for name, reason in layers.skipped.items():
        print(f"  {printable(name):<{width}}  {printable(reason)}")
    if any("producer=" in reason for reason in layers.skipped.values()):
        print("On the command line, producer= is --producer.")
