"""Holds the model that is served, and what is computed once for all requests."""

import functools
import time

from ..llm import Model, Token
from .dialects.choice import find_dialects
from .errors import Json
from .prompts import Prompts
from .store import Store

_CONVERSATION_BYTES, _ITEM_BYTES = 192 << 20, 64 << 20


class Served:
    def __init__(self, model: Model, name: str, template_options: Json) -> None:
        self.model, self.name, self.created = model, name, int(time.time())
        self.stop_ids, self.stop_strings = model.stop_ids, model.stop_strings
        self.token_bytes = functools.cache(model.token_bytes)
        self.is_special = functools.cache(lambda token_id: not model.decode([token_id]))
        self.dialects = find_dialects(model)
        self.prompts = Prompts(model, self.dialects[0], template_options)
        self.special_markers = self._find_special([it for each in self.dialects for it in each.markers])
        self.conversations, self.items = Store(_CONVERSATION_BYTES), Store(_ITEM_BYTES)  # The Responses API uses these.
        # The first schema indexes the vocabulary while holding the GIL, so do that before serving.
        model.generate([0], json_schema={}).close()

    def spelling(self, token_id: int) -> str:
        """Returns a token's text as OpenAI writes it, which uses byte escapes if it is only part of a character."""
        try:
            return self.token_bytes(token_id).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.token_bytes(token_id))

    def shown(self, token: Token) -> str:
        """Returns a token's spelling, without any part that a stop string has cut off."""
        spelling = self.spelling(token.id)
        return token.text if token.text and token.text in spelling else spelling

    def _find_special(self, markers: list[str]) -> dict[str, int]:
        """Finds the ids of the markers that are special tokens."""
        # Such a model could neither encode a marker nor write a call.
        if self.model.context < max(map(len, markers), default=0):
            return {}
        ids = {each for marker in markers for each in self.model.encode(marker) if self.is_special(each)}
        return {self.spelling(each): each for each in ids if self.spelling(each) in markers}
