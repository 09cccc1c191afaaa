"""From a checkpoint to text, with no framework.

_settings, _rope, _weights        a checkpoint's config, and its tensors, checked at once and read when they are needed
_ngrams, _table_files             a table of n-grams, which stays in its files
_families, _program               a model's forward pass, as a list of operations on weights and buffers
_loading                          from a folder or a name on the hub to that list
_starting                         which runner to start, and how large its context and its cache are
_runner, _cpu, _gpu               what runs that list for a batch of tokens: numpy, or ptx/decoder/
_cache                            what each layer keeps, the pages that hold it, and their reuse by later prompts
_engine                           requests, the scheduler that puts them into steps, and the thread that runs those
_drafts                           where drafts come from, and how many an answer asks for
_options, _sampling               how a token is chosen
_text                             the tokenizer, the chat template, grammars, and ids as text
_model, _errors                   the public class, and its own errors
_workbench                        what the command line needs to calibrate, check and time a model
"""

from ._engine.answer import Answer
from ._errors import PromptTooLong, SchemaError, TemplateError
from ._model import Model
from ._text.writer import Token

__all__ = ["Answer", "Model", "PromptTooLong", "SchemaError", "TemplateError", "Token"]
