"""From a checkpoint to text, with no framework.

_settings, _rope, _weights        a checkpoint's config, and its tensors, checked at once and read when they are needed
_families, _program               a model's forward pass, as a list of operations on weights and buffers
_loading                          from a folder or a name on the hub to that list
_runner, _cpu, _gpu               what runs that list for a batch of tokens: numpy, or ptx/decoder/
_scheduler, _batch                what each step holds, and how it is run and repeated
_admission, _pages                which requests get pages of the KV cache, and which pages can be shared
_drafts                           how many tokens an answer drafts in each step
_requests, _answer                the scheduler's side of an answer, and the caller's
_options, _sampling               how a token is chosen
_text                             the tokenizer, the chat template, grammars, and ids as text
_model, _errors                   the public class, and its own errors
"""

from ._engine.answer import Answer
from ._errors import PromptTooLong, SchemaError, TemplateError
from ._model import Model
from ._text.writer import Token

__all__ = ["Answer", "Model", "PromptTooLong", "SchemaError", "TemplateError", "Token"]
