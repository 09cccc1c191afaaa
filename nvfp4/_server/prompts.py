"""Fits a chat to what the model's template accepts, and encodes it.

Clients send chats that many templates refuse or garble, such as one with several system messages. What a template
accepts is found once, by rendering a few small probe chats.
"""

from typing import Any, get_args

from ..llm import Model, TemplateError
from .chat import Chat, Effort
from .dialects.choice import PROBE_CHAT, PROBE_TOOLS
from .dialects.dialect import Dialect
from .errors import Json, refusal

_LEVELS: tuple[Effort, ...] = get_args(Effort)[1:]


def _message(role: str, content: str) -> Json:
    return {"role": role, "content": content}


_SYSTEM, _USER, _ASSISTANT = _message("system", "Q1Q"), _message("user", "Q2Q"), _message("assistant", "Q3Q")


class Prompts:
    """Encodes chats for one model. `template_options` are the defaults of the template's variables."""

    def __init__(self, model: Model, dialect: Dialect, template_options: Json) -> None:
        self._model, self._dialect, self._defaults = model, dialect, template_options
        turn = [_USER, _ASSISTANT]
        self.takes_tools = self._render([_USER], tools=PROBE_TOOLS) is not None
        self._takes_system = self._shows([_SYSTEM, *turn, _USER], "Q1Q")
        self._takes_late_system = self._shows([*turn, _SYSTEM, _message("user", "Hi")], "Q3Q", "Q1Q")
        self._takes_two_users = self._shows([_message("user", "Q1Q"), _USER], "Q1Q", "Q2Q")
        # One of Mistral's templates writes the system message only if the last message is the user's.
        in_loop = self._render([_SYSTEM, *PROBE_CHAT], tools=PROBE_TOOLS)
        self._always_takes_system = self._takes_system and (in_loop is None or "Q1Q" in in_loop)
        self._levels = self._find_levels()

    def encode(self, chat: Chat) -> list[int]:
        if not self._model.has_chat_template:
            raise refusal("messages", "cannot be used, since this model has no chat template")
        if chat.tools and not self.takes_tools:
            raise refusal("tools", "cannot be used, since this model's chat template never uses tools")
        messages, options = self._fit(chat.messages), self._variables(chat)

        def encode(messages: list[Json], is_continued: bool) -> list[int]:
            given = self._dialect.fit(messages)
            return self._model.encode(
                given, tools=chat.tools or None, template_options=options, continue_final_message=is_continued
            )

        ids = encode(messages, chat.is_continued)
        if options.get("enable_thinking") is False and not chat.is_continued and self._model.is_thinking(ids):
            # The template has no switch for thinking. So continue an empty answer, which it writes with a closed
            # thought or with none.
            return encode([*messages, _message("assistant", "")], is_continued=True)
        return ids

    def _variables(self, chat: Chat) -> Json:
        """Returns the template's variables for a chat. A request's own variables override those from its effort.

        Templates call the switch for thinking either `enable_thinking` or `thinking`, so both are set.
        """
        thinks, variables = chat.thinks, dict(self._defaults)
        if thinks is None and chat.effort is not None:
            thinks = chat.effort != "none"
        if thinks is not None:
            variables |= {"enable_thinking": thinks, "thinking": thinks}
        if thinks and chat.effort in _LEVELS and self._levels:
            wanted = _LEVELS.index(chat.effort)
            # Take the nearest level that the template has, and the higher of two that are equally near.
            variables["reasoning_effort"] = min(self._levels[::-1], key=lambda each: abs(_LEVELS.index(each) - wanted))
        return variables | chat.template_options

    def _fit(self, messages: list[Json]) -> list[Json]:
        """Merges messages and changes their roles until the template accepts them.

        What happens to a message depends only on those before it, so that the start of a growing chat stays cached.
        """
        last_role = next((each["role"] for each in reversed(messages) if each["role"] != "system"), "user")
        takes_system = self._takes_system if last_role == "user" else self._always_takes_system
        runs: list[list[Json]] = []  # The messages of each run are merged into one.

        for message in messages:
            role, last = message["role"], runs[-1][0] if runs else {}
            is_at_start = len(runs) <= 1 and last.get("role", "system") == "system"
            if role == "system" and not (takes_system if is_at_start else self._takes_late_system):
                # A user message after a tool's result would make a template drop the thoughts since the previous user
                # message, so there the text joins the result.
                role = "tool" if last.get("role") == "tool" else "user"
                if role == "tool":
                    runs[-1].append(message)
                    continue
            is_mergeable = not (self._takes_two_users or role == "tool" or last.get("tool_calls"))
            if role == last.get("role") and (role == "system" or is_mergeable):
                runs[-1].append(message)
                continue
            if role == "user" and last.get("role") == "tool" and not self._takes_two_users:
                runs.append([_message("assistant", " ")])
            runs.append([message | {"role": role}])
        return [_joined(each) for each in runs]

    def _find_levels(self) -> list[Effort]:
        """Returns the levels of `reasoning_effort` that the template supports.

        It must accept the level, and either name it in its source or render it differently from a nonsense level.
        """

        def text(level: str) -> str | None:
            return self._render([_USER], template_options={"enable_thinking": True, "reasoning_effort": level})

        source = self._model.chat_template or ""
        if "reasoning_effort" not in source:
            return []
        nonsense, named = text("nonsense"), source.replace('"', "'")
        return [it for it in _LEVELS if (shown := text(it)) is not None and (shown != nonsense or f"'{it}'" in named)]

    def _shows(self, messages: list[Json], *words: str) -> bool:
        """Returns whether the template accepts these messages, and writes these words in this order."""
        text = self._render(messages) or ""
        places = [text.find(each) for each in words]
        return min(places) >= 0 and places == sorted(places)

    def _render(self, messages: list[Json], **options: Any) -> str | None:
        options["template_options"] = self._defaults | options.get("template_options", {})
        try:
            return self._model.render(messages, **options)
        except TemplateError:
            return None


def _joined(run: list[Json]) -> Json:
    if len(run) == 1:
        return run[0]
    fields = {name: value for message in run for name, value in message.items()}
    return fields | {"role": run[0]["role"], "content": "\n\n".join(each["content"] for each in run if each["content"])}
