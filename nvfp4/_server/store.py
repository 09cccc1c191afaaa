"""Keeps recent responses and their items in memory, for requests that refer to them by id."""

import collections
import json
import threading
from typing import Any

_BYTES_FOR_AN_ENTRY = 256  # Each entry is charged this overhead, in addition to its JSON.


class Store:
    """Holds JSON values up to a total size, and evicts the least recently used. Any thread may use it."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._entries = collections.OrderedDict[str, bytes]()
        self._lock = threading.Lock()

    def put(self, key: str, value: Any) -> None:
        encoded = json.dumps(value, ensure_ascii=False).encode()
        with self._lock:
            self._entries[key] = encoded
            self._bytes += len(encoded) + _BYTES_FOR_AN_ENTRY
            while self._bytes > self._most_bytes:
                self._bytes -= len(self._entries.popitem(last=False)[1]) + _BYTES_FOR_AN_ENTRY

    def get(self, key: str) -> Any:
        """Returns the stored value, or None if there is none."""
        with self._lock:
            if (encoded := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
        return json.loads(encoded)
