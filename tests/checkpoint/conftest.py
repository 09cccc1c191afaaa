import json
import threading
from http.server import ThreadingHTTPServer

import pytest

import nvfp4

from tests.helpers.checkpoint_files import save
from tests.helpers.hub import Hub


@pytest.fixture
def load(tmp_path):
    """Writes one file, with `config` beside it if there is one, and opens it."""

    def write_and_load(tensors, metadata=None, *, config=None, config_name="config.json", producer=None):
        if config is not None:
            (tmp_path / config_name).write_text(json.dumps(config), encoding="utf-8-sig")
        return nvfp4.load(save(tmp_path / "model.safetensors", tensors, metadata), producer=producer)

    return write_and_load


@pytest.fixture
def hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.is_gated, server.fetched = tmp_path / "repository", False, set()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
