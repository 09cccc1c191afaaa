"""From a checkpoint to text, with no framework.

_settings, _architecture, _rope   what config.json says, or why it is refused
_weights                          a checkpoint's tensors, checked at once and read when they are needed
_step                             a model's step, as a list of operations on weights and buffers
_cpu, _gpu                        run that list
_memory, _stacks, _launches       where it lies on a GPU, and its launches of ptx/decoder/
_params, _attention               the structs and sizes of those kernels
_phases, _resident, _trial        the same for the resident kernel: its plan, its binding, and whether to use it
_options, _sampling               how a token is chosen
_tokenizer_files, _tokenizer      what a checkpoint's files say of its tokenizer, and text as ids
_template, _renderer              its chat template, and the child process that runs it within limits
_stream                           ids as text, a token at a time
_text, _model                     all that concerns text, and the public class
"""

from ._model import Model
from ._stream import Token

__all__ = ["Model", "Token"]
