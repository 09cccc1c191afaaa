"""Finds a checkpoint's chat template, and has renderer.py run it in a child process."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._checkpoint.folder import find_file
from ..._core.extras import import_extra
from .._errors import TemplateError
from .._settings import Settings
from .tokenizer_files import CONFIG, OTHER_FILES, read_text

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

MOST_CHARACTERS = 2**23  # This limits a prompt, since a tokenizer can take over 100 bytes of memory for each character.
_CPU_SECONDS, _MEMORY_BYTES = 3, 2**30  # These limit the rendering of one chat.
_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
_MEDIA = re.compile(r"(input_)?(image|video|audio|file)(s|_url|_embeds|_pil)?")
# These arguments of transformers' apply_chat_template change the prompt, and cannot be given as template options.
_NOT_OPTIONS = "messages", "tools", "chat_template", "continue_final_message"


def read_template(folder: Path, name: str = "default") -> str | None:
    """Returns the source of the chat template called `name`, or else of the default one, or None if there is none.

    The first file that has a template decides. If that template is unusable, this raises rather than return None.
    """
    named = folder / "additional_chat_templates" / f"{name}.jinja"
    path = named if named.is_file() else find_file(folder, "chat_template.jinja")
    if path:
        if not (source := read_text(path)).strip():
            raise ValueError(f"{path} is empty; restore the chat_template in it, or delete it")
        return source
    for file in CONFIG, "chat_template.json":
        config = Settings.read(folder, file)
        if "chat_template" in config or (file != CONFIG and find_file(folder, file)):
            given = template = config.get("chat_template")
            if isinstance(template, list):
                template = {str(each.get("name")): each.get("template") for each in template if isinstance(each, dict)}
            if isinstance(template, dict):
                template = template.get(name, template.get("default"))
            if not (isinstance(template, str) and template.strip()):
                raise config.invalid("chat_template", 'a template, or a list that has one named "default"', given)
            return template
    return read_template(folder / OTHER_FILES, name) if (folder / OTHER_FILES).is_dir() else None


def check_template_inputs(tools: Any, options: Any) -> None:
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(it, Mapping) for it in tools)):
        raise ValueError(f"tools must be a list of dicts, each the JSON schema of a function, got {tools!r:.100}")
    if options is None:
        return
    if not (isinstance(options, Mapping) and all(isinstance(name, str) and name.isidentifier() for name in options)):
        raise ValueError(f"template_options must be a dict from variables' names to values, got {options!r:.100}")
    if taken := [name for name in _NOT_OPTIONS if name in options]:
        raise ValueError(f"template_options must be the template's own variables, and cannot set {taken[0]}")
    if not isinstance(adds := options.get("add_generation_prompt", True), bool):
        raise ValueError(f"template_options must have True or False for add_generation_prompt, got {adds!r:.100}")


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Validates messages, and returns them in the form that transformers gives to a template.

    Null fields are dropped, and any reasoning appears as both "thinking" and "reasoning_content".
    """
    plain = []
    for message in messages:
        has_content = isinstance(message, Mapping) and message.keys() & {"content", "tool_calls"}
        if not (has_content and isinstance(message.get("role"), str)):
            raise ValueError(f'each message must be a dict with a "role" and a "content", got {message!r:.100}')
        _refuse_media(message)
        fields = {key: value for key, value in message.items() if value is not None}
        if reasoning := [fields[key] for key in _REASONING_FIELDS if key in fields]:
            fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
        plain.append(fields)
    return plain


def _refuse_media(message: Message) -> None:
    """Raises if a message has media. A template would write a placeholder, and the model would invent its content."""
    parts = content if isinstance(content := message.get("content"), list | tuple) else [content]
    for part in (message, *(each for each in parts if isinstance(each, Mapping))):
        names = [part.get("type"), *(key for key, value in part.items() if value)]
        if name := next((each for each in names if _MEDIA.fullmatch(str(each))), None):
            raise ValueError(f"a message has {name!r}, and nvfp4.llm takes only text: no image, video, sound or file")


class Template:
    """Renders a chat template in a child process, from any thread.

    The child starts with the first chat, and lives as long as this object does.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self._child: _Child | None = None
        self._lock = threading.Lock()

    def render(self, inputs: dict[str, Any], variables: dict[str, Any], control_tokens: Collection[str]) -> list[str]:
        """Returns the rendered chat as pieces that alternate between text and control tokens, starting with text.

        A control token that is spelled in `variables` counts as one. One that is spelled in `inputs` stays plain text.
        """
        import_extra("jinja2", "a chat template")
        request = {"template": self.source, "inputs": inputs, "variables": variables}
        line = json.dumps(request | {"control_tokens": list(control_tokens)}).encode() + b"\n"
        with self._lock:
            # The child is stored only once it has replied. Otherwise, after Ctrl-C, its late reply would be taken for
            # the next chat's.
            child = self._child if self._child and self._child.is_alive() else _Child()
            self._child = None
            try:
                reply = child.ask(line)
            except BaseException:
                child.stop()
                raise
            self._child = child
        if "error" in reply:
            raise TemplateError(f"the chat template of this model failed: {reply['error']}")
        return reply["pieces"]


class _Child:
    def __init__(self) -> None:
        limits = map(str, (_CPU_SECONDS, _MEMORY_BYTES, MOST_CHARACTERS))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", Path(__file__).with_name("renderer.py"), *limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # This lets the child import jinja2 from wherever this process would.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,  # Ctrl-C in the terminal must not reach the child.
        )
        self.stop = weakref.finalize(self, _stop, self._process)

    def is_alive(self) -> bool:
        """Returns whether the child is running. After a fork this is False, so the fork starts its own child."""
        return self._process.poll() is None

    def ask(self, line: bytes) -> dict[str, Any]:
        process: Any = self._process
        with suppress(BrokenPipeError):
            process.stdin.write(line)
            process.stdin.flush()
        if (reply := process.stdout.readline()).endswith(b"\n"):
            return json.loads(reply)
        if process.wait() == -signal.SIGPROF:
            return {"error": f"it ran for more than the limit of {_CPU_SECONDS} seconds"}
        reason = process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise ChildProcessError(
            f"the process that renders the chat template ended with status {process.returncode}. {reason}".strip()
        )


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
