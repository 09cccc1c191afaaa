"""`nvfp4 inspect`: what a checkpoint holds, from its headers alone."""

from .._checkpoint import load
from .._checkpoint.folder import absolute
from .._checkpoint.source import find_model
from .host import printable


def run(path: str, producer: str | None) -> None:
    is_local = absolute(path).exists() or path.lower().endswith((".safetensors", ".gguf", ".json"))
    layers = load(path if is_local else find_model(path), producer=producer)
    summaries = layers._summaries()
    width = max((len(printable(name)) for name in (*summaries, *layers.skipped)), default=0)
    print(f"{len(summaries)} NVFP4 layers")
    for name, layer in summaries.items():
        notes = [layer.producer, *["bias"] * layer.has_bias, *["input scale"] * layer.has_input_scale]
        print(f"  {printable(name):<{width}}  {'x'.join(map(str, layer.shape)):>16}  {', '.join(notes)}")
    print(f"{len(layers.skipped)} skipped")
    for name, reason in layers.skipped.items():
        print(f"  {printable(name):<{width}}  {printable(reason)}")
    if any("producer=" in reason for reason in layers.skipped.values()):
        print("On the command line, producer= is --producer.")
