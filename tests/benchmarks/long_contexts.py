"""Times drafts after long contexts, a long prompt's prefill, and what that does to other requests.

    python -m tests.benchmarks.long_contexts [NAME] [KV_BITS]

The model is that of `nvfp4 bench --agent`, whose drafts are right five times in six. Every token is checked.
"""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from nvfp4._tools.benchmarks.agent_speed import READ_TOKENS, WRITTEN_TOKENS, Agent
from nvfp4._tools.random_models.configs import model_name
from nvfp4.llm._workbench import fix_draft_count

CONTEXTS = READ_TOKENS, 65_536, 100_000


def longest_gap(agent):
    """Returns the most seconds between two tokens of a running answer, while another prompt is prefilled."""
    prompt, times = [*agent.filler(29_999), 0], []
    running = agent.model.generate([0], max_tokens=6000)
    with ThreadPoolExecutor(1) as threads:
        for count, token in enumerate(running, 1):
            assert token.id == count
            times.append(time.perf_counter())
            if count == 50:
                long = threads.submit(lambda: list(agent.model.generate(prompt, max_tokens=1)))
            if count > 50 and long.done():
                break
    running.close()
    assert [token.id for token in long.result()] == [1]
    return max(later - earlier for earlier, later in itertools.pairwise(times[49:]))


def main(name="Qwen3.6-27B", kv_bits="16"):
    agent = Agent(model_name(name), CONTEXTS[-1] + WRITTEN_TOKENS, kv_bits=int(kv_bits))
    print(
        f"{name}, with a cache of {kv_bits} bits\n{'context':>8}{'drafts':>9}{'ms a step':>11}{'tokens a second':>17}"
    )
    text = agent.filler(CONTEXTS[-1])
    for context in CONTEXTS:
        prompt = text[: context - READ_TOKENS] + agent.reading(0)
        for drafts in 0, 3, None:
            fix_draft_count(agent.model, drafts)
            _, turn = agent.answer(prompt)
            step, speed = 1e3 * turn.writing_seconds / (turn.steps - 1), (WRITTEN_TOKENS - 1) / turn.writing_seconds
            print(f"{context:>8,}{'default' if drafts is None else drafts:>9}{step:>11.2f}{speed:>17,.0f}", flush=True)

    fix_draft_count(agent.model, None)
    start = time.perf_counter()
    [token] = agent.model.generate([*agent.filler(CONTEXTS[-1] - 1), 0], max_tokens=1)
    print(f"prefill of {CONTEXTS[-1]:,}: {CONTEXTS[-1] / (time.perf_counter() - start):,.0f} tokens a second")
    assert token.id == 1
    # The first time builds graphs that any later time finds.
    first, later = (1e3 * longest_gap(agent) for _ in range(2))
    print(
        f"the longest gap in an answer, beside a prompt of 30,000: {first:.0f} ms the first time, and then {later:.0f}"
    )

    with ThreadPoolExecutor(1) as threads:
        long = agent.model.generate(agent.filler(30_000), max_tokens=1)
        threads.submit(list, long)
        time.sleep(0.3)
        start = time.perf_counter()
        [token] = agent.model.generate([*agent.filler(699), 0], max_tokens=1)
        print(f"the first token of 700, beside a prompt of 30,000: {time.perf_counter() - start:.2f} s")
        assert (token.id, long.finish_reason) == (1, None)
        long.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
