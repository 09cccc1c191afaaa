"""Times drafts for several answers at once, and what a JSON schema costs an answer and its neighbour.

    python -m tests.benchmarks.batches [NAME]

The model is that of `nvfp4 bench --agent`, whose drafts are right five times in six. Every token is checked. Its ids
are low, so that an MTP head's drafts are narrow. The schema is a string's, and the tokenizer has the model's size.
"""

import sys
import tempfile
import time
from pathlib import Path

from nvfp4._tools.benchmarks.agent_speed import WRITTEN_TOKENS, Agent
from nvfp4._tools.random_models.configs import model_name
from nvfp4.llm._text.text import Text
from nvfp4.llm._workbench import fix_draft_count, vocabulary_size

from tests.benchmarks.serve import write_tokenizer

COUNTS, FIRST_ID, SPACING = (1, 2, 4, 8, 16, 32), 300, 170


def speed(agent, count, schema=None):
    """Returns the tokens a second of answers that run at once, from when all have a token. The first has the schema."""
    lasts = [FIRST_ID + SPACING * at for at in range(count)]
    answers = [
        agent.model.generate(
            [*agent.filler(127), last], max_tokens=WRITTEN_TOKENS, json_schema=schema if last == FIRST_ID else None
        )
        for last in lasts
    ]
    times = []
    for at, tokens in enumerate(zip(*answers, strict=True), 1):
        assert [each.id for each in tokens] == [last + at for last in lasts]
        times.append(time.perf_counter())
    return count * (WRITTEN_TOKENS - 1) / (times[WRITTEN_TOKENS - 1] - times[0])


def report(agent, counts=COUNTS):
    def warm_speed(*arguments):
        return [speed(agent, *arguments) for _ in range(2)][1]  # The first time builds graphs.

    print(f"{'answers':>8}{'no drafts':>12}{'by default':>12}   tokens a second, in all")
    for count in counts:
        fix_draft_count(agent.model, 0)
        plain = speed(agent, count)
        fix_draft_count(agent.model, None)
        print(f"{count:>8}{plain:>12,.0f}{warm_speed(count):>12,.0f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), vocabulary_size(agent.model), {FIRST_ID + 1: '"x'})
        agent.model._text = Text(Path(folder), {})
        for count in 1, 2:
            free, held = warm_speed(count), warm_speed(count, {"type": "string"})
            print(
                f"{count} at once: {free:,.0f}, and {held:,.0f} if one has a schema, or {held / free:.2f}", flush=True
            )


if __name__ == "__main__":
    report(Agent(model_name((*sys.argv[1:], "Qwen3.6-27B")[0]), 4096))
