"""`nvfp4 bench --model NAME --drafts`: measures what drafts gain at best, and lose at worst.

A model of random weights would accept no draft, so this one is built to be predictable: it counts through the ids, in a
cycle. Its blocks still have their full size and random weights, and its tokens choose random experts.
"""

import functools
import json
import time

from ... import _driver
from ...llm import Model
from ...llm._workbench import DRAFT_COUNTS, fix_draft_count, generated_program, start_model
from ..random_models.configs import CONFIGS
from ..random_models.predictable import PredictableCheckpoint
from .errors import WrongResult

_ANSWER, _WARM_UP, _PROMPT = 512, 96, 128


def run(name: str, *, as_json: bool) -> None:
    gpu, config = _driver.get_device(0), CONFIGS[name]
    has_mtp = config["model_type"].startswith(("qwen3_5", "qwen4", "nemotron"))

    @functools.cache
    def checkpoint(is_right: bool) -> PredictableCheckpoint:
        # Prompt lookup is always right if the prompt holds a whole cycle, and never if no id comes round again.
        return PredictableCheckpoint(config, _PROMPT if is_right else 2 * (_PROMPT + _ANSWER), is_right=is_right)

    def load(drafts: int | None, *, is_right: bool = True) -> Model:
        program = generated_program(config, checkpoint(is_right), wants_mtp=drafts != 0)
        return start_model(program, "cuda:0", 2 * (_PROMPT + _ANSWER), drafts=drafts)

    def speed(model: Model, *, is_right: bool = True) -> tuple[float, float]:
        _timed(model, checkpoint(is_right).cycle, _WARM_UP)
        return _timed(model, checkpoint(is_right).cycle, _ANSWER)

    figures = {"no drafts": speed(load(0))}
    model = load(None)
    figures["by default, all right"] = speed(model)
    for count in DRAFT_COUNTS:
        fix_draft_count(model, count)
        figures[f"{count} in each step, all right"] = speed(model)
    del model
    figures["by default, none right"] = speed(load(None, is_right=False), is_right=False)

    plain, source = figures["no drafts"][0], "its MTP head" if has_mtp else "the text"
    columns = {
        what: {"tokens_per_second": rate, "gain": rate / plain, "tokens_per_step": kept, "cost": kept * plain / rate}
        for what, (rate, kept) in figures.items()
    }
    if as_json:
        print(json.dumps({"device": gpu.name, "model": name, "drafts_from": source, "figures": columns}, indent=1))
        return
    print(f"{gpu.name}: {name}, built to be predictable, with drafts from {source}. Real text gains less")
    print(f"{'':26}{'tokens a second':>16}{'gain':>7}{'tokens a step':>15}{'a step, in plain ones':>23}")
    for what, row in columns.items():
        print("{:<26}{:>16,.0f}{:>7.2f}{:>15.2f}{:>23.2f}".format(what, *row.values()))


def _timed(model: Model, cycle: int, tokens: int) -> tuple[float, float]:
    """Generates an answer and checks it. Returns its tokens per second and per step, leaving out the first token."""
    prompt = [at % cycle for at in range(-_PROMPT - 16, 0)]
    answer, ids, times = model.generate(prompt, max_tokens=tokens + 1), [], []
    for token in answer:
        ids.append(token.id)
        times.append(time.perf_counter())
    if ids != [at % cycle for at in range(tokens + 1)]:
        raise WrongResult("the answer is not the one that the model was built to give")
    return tokens / (times[-1] - times[0]), tokens / (answer.steps - 1)
