"""`nvfp4 inspect`: what a checkpoint holds, from its headers alone."""

from .._checkpoint import load


def run(path: str) -> None:
    layers = load(path)
    summaries = layers._summaries()
    width = max(map(len, [*summaries, *layers.skipped]), default=0)
    print(f"{len(summaries)} NVFP4 layers")
    for name, layer in summaries.items():
        notes = [layer.producer, *["bias"] * layer.has_bias, *["input scale"] * layer.has_input_scale]
        print(f"  {name:<{width}}  {'×'.join(map(str, layer.shape)):>16}  {', '.join(notes)}")
    print(f"{len(layers.skipped)} skipped")
    for name, reason in layers.skipped.items():
        print(f"  {name:<{width}}  {reason}")
