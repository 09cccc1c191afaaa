"""What the command line needs from the decoder beyond its public interface, to calibrate, check and time it.

This is the only private part of `nvfp4.llm` that `nvfp4._tools` may import, and only by the names below. To the tools,
a `Program` is opaque: they get one from here, and pass it back.

programs       builds a program from a config and generated weights, and says how much work a step of it is
models         starts a `Model` from a program, and reads or sets what a `Model` does not make public
moments        runs a checkpoint while it sums the second moments of each layer's inputs
sampler        compares the GPU's sampler with the CPU's
small_files    checks a checkpoint's configs and reads its tokenizer, before its weights are downloaded
"""

from .._ngrams import MappedRows, TablePart
from .._program import Program
from .models import DRAFT_COUNTS, fix_draft_count, how_steps_run, share_reads, start_model, vocabulary_size
from .moments import InputMoments, MomentRecorder
from .programs import GeneratedCheckpoint, bytes_per_token, generated_program, packed_layers
from .sampler import sampler_mismatch
from .small_files import TextEncoder, check_runnable, checked_vocabulary_size, read_tokenizer

__all__ = [
    "DRAFT_COUNTS",
    "GeneratedCheckpoint",
    "InputMoments",
    "MappedRows",
    "MomentRecorder",
    "Program",
    "TablePart",
    "TextEncoder",
    "bytes_per_token",
    "check_runnable",
    "checked_vocabulary_size",
    "fix_draft_count",
    "generated_program",
    "how_steps_run",
    "packed_layers",
    "read_tokenizer",
    "sampler_mismatch",
    "share_reads",
    "start_model",
    "vocabulary_size",
]
