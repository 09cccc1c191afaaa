"""A hub of our own, on loopback, that serves one folder under any name."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlparse

NAME, COMMIT = "someone/model", "c0" * 20
GATED = "Access to this model is restricted.\nAsk its owner for access."


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = unquote(urlparse(self.path).path), self.server.folder
        files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.answer(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif self.server.is_gated:
            self.answer(
                403,
                json.dumps({"error": GATED}).encode(),
                {"X-Error-Code": "GatedRepo", "X-Error-Message": " ".join(GATED.split())},
            )
        else:
            data = files[name := path.partition("/resolve/")[2].partition("/")[2]]
            self.server.fetched.add(name)
            self.answer(200, data, {"ETag": f'"{digest(data)}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()
