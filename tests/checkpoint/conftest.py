import json

import pytest

import nvfp4

from tests.helpers.checkpoint_files import save


@pytest.fixture
def load(tmp_path):
    """Writes one file, with `config` beside it if there is one, and opens it."""

    def write_and_load(tensors, metadata=None, *, config=None, config_name="config.json", producer=None):
        if config is not None:
            (tmp_path / config_name).write_text(json.dumps(config), encoding="utf-8-sig")
        return nvfp4.load(save(tmp_path / "model.safetensors", tensors, metadata), producer=producer)

    return write_and_load
