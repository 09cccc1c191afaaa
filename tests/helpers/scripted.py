"""Models whose answers a test dictates. All but the forward pass is real: tokenizer, template, scheduler and masks."""

import itertools

import numpy as np

from nvfp4.llm import Model
from nvfp4.llm._sampling import NOT_NUMBERS, Choice

from tests.helpers.models import Toy
from tests.helpers.vocabularies import CHATML, added, byte_level, write

TURNS = added("<|im_start|>"), added("<|im_end|>")
THOUGHTS = added("<think>", special=False), added("</think>", special=False)


def text_model(folder, spec=None, template=CHATML, *, vocabulary=400, device="cpu", context=4096, eos="<|im_end|>"):
    """Its weights are random."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
    Toy(vocab_size=vocabulary, **sizes).save(folder)
    write(folder, spec or byte_level(*TURNS), chat_template=template, eos_token=eos, bos_token="<s>")
    return Model(folder, device=device, context=context)


def script(model, reply, before_step=lambda batch: None):
    """`reply` gives the answer's text from the prompt's, special tokens and all. A stop follows it.

    Where a mask forbids the next token of that text, the first token that it allows comes in its place.
    """
    (stop_id,) = model.stop_ids

    def choose(sequence):
        if not hasattr(sequence, "script"):
            text = reply(spelled(model, sequence.ids[: sequence.prompt_tokens]))
            sequence.script = model._text.tokenizer._ids(model._text.tokenizer._backend, text)
        at = len(sequence.ids) - sequence.prompt_tokens
        token = sequence.script[at] if at < len(sequence.script) else stop_id
        if (
            sequence.masks
            and not (mask := checked_mask(sequence, sequence.script[at : at + 2]))[token // 32] >> token % 32 & 1
        ):
            token = int(np.unpackbits(mask.view(np.uint8), bitorder="little").argmax()) if mask.any() else NOT_NUMBERS
        return Choice(token, -0.5, ((token, -0.5),)[: sequence.options.top_logprobs])

    def run(batch, limit, drafts, chore):
        for step in itertools.count():
            if step and step >= limit():
                return
            before_step(batch)
            yield [[choose(each.sequence)] for each in batch if each.samples]

    model._runner.run = run
    return model


def checked_mask(sequence, drafts):
    """Returns the next token's mask. It also looks ahead, and checks that the last look ahead saw this same mask."""
    drafts = drafts if sequence.can_draft else []
    mask, *later = sequence.masks(drafts)
    draft, foreseen = getattr(sequence, "foreseen", (None, None))
    assert draft != sequence.ids[-1] or sequence.is_finished or (foreseen == mask).all()
    sequence.foreseen = (drafts[0], later[0]) if drafts else (None, None)
    return mask


def spelled(model, ids):
    return b"".join(map(model.token_bytes, ids)).decode(errors="replace")
