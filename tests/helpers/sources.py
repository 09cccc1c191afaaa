"""Copies of the kernels' sources, for tests that show that an edit would be caught."""

from cubin_build import toolchain


def read_sources(edit=("", "")):
    """`edit` is some text and its replacement."""
    texts = {path.relative_to(toolchain.PTX): path.read_text() for path in sorted(toolchain.PTX.rglob("*.cu*"))}
    assert any(edit[0] in text for text in texts.values()), f"no source has {edit[0]!r}"
    return {name: text.replace(*edit) for name, text in texts.items()}


def write_sources(texts, folder):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
