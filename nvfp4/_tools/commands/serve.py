"""`nvfp4 serve`: serves a model over HTTP. The address goes to stdout, and the log to stderr."""

import json
import logging
import os
import signal
import socket
import sys
from typing import Any

from ..._core.extras import SERVE_PACKAGES, import_extra
from ...llm import Model
from ..terminal import printable

_KEY_VARIABLE = "NVFP4_API_KEY"


def run(
    path: str,
    model_options: dict[str, Any],
    *,
    host: str,
    port: int,
    api_key: str | None,
    name: str | None,
    template_options: Any,
    quiet: bool,
) -> None:
    """Serves until it is stopped. A missing package or key, or a port in use, is refused before a long download."""
    for package in "tokenizers", "jinja2", "llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn":
        import_extra(package, "the server", SERVE_PACKAGES)
    from ..._server.guard import is_loopback
    from ..._server.server import Server

    Model.check_options(template_options=template_options)
    if name == "":
        raise ValueError("--name must not be empty")
    name = printable(path if name is None else name)
    key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key
    if key is not None and not (key and all("!" <= each <= "~" for each in key)):
        raise ValueError(f"the key in --api-key or {_KEY_VARIABLE} must be ASCII, with no spaces, and not empty")
    if key is None and not is_loopback(host):
        raise ValueError(f"other machines could reach {host!r}, so it needs a key: give --api-key or {_KEY_VARIABLE}")
    with bind(host, port) as listener:
        Model.check_download(path, **{name: model_options[name] for name in ("revision", "producer", "tokenizer")})
        if model_options["cache"] is None:  # A server has the device to itself, so its cache may fill all that is free.
            model_options = model_options | {"cache": sys.maxsize}
        model = Model(path, **model_options)
        logging.getLogger("nvfp4.server").info("reading the tokenizer and the chat template")
        server = Server(model, name, listener, key, template_options)
        logging.getLogger("nvfp4.requests").disabled = quiet
        signal.signal(signal.SIGTERM, lambda *_: server.stop())  # This serves until uvicorn sets its own handler.
        print(_greeting(model, name, listener, has_key=key is not None), flush=True)
        server.run()


def bind(host: str, port: int) -> socket.socket:
    """Returns a socket that is already listening, since binding alone would not keep a second server off the port.

    Clients that connect while the model loads wait until it has.
    """
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen()
    except (OSError, OverflowError) as error:
        listener.close()
        raise ValueError(f"cannot listen on port {port} of {host}: {error}") from None
    return listener


def _greeting(model: Model, name: str, listener: socket.socket, *, has_key: bool) -> str:
    host, port, *_ = listener.getsockname()
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    chat = "chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
    route, body = chat if model.has_chat_template else ("completions", {"prompt": "Hello"})
    key = f' -H "Authorization: Bearer ${_KEY_VARIABLE}"' if has_key else ""
    return (
        f"serving {name} on {model.device}, with a context of {model.context:,}, at {url}\n"
        f"try: curl {url}/{route}{key} -d '{json.dumps(body | {'max_tokens': 64})}'"
    )
