"""Which tokens to draft from the text, and how many."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4._runtime.transfer import download
from nvfp4._tools.random_models.model import random_program
from nvfp4.llm import Model
from nvfp4.llm._drafts.lookup import HISTORY_TOKENS, LONGEST_MATCH, MatchFinder
from nvfp4.llm._drafts.mtp import MtpDrafts
from nvfp4.llm._drafts.plan import Drafting, DraftPlan
from nvfp4.llm._gpu.calls.kernel_call import StepShape
from nvfp4.llm._gpu.launches import Launcher, in_order
from nvfp4.llm._options import Options
from nvfp4.llm._runner import Segment, Sequence

from tests.helpers.models import BASE


def continuation(ids, count):
    ids, best = ids[-HISTORY_TOKENS:], (0, -1)
    for distance in range(1, len(ids)):
        pairs = (
            itertools.islice(zip(reversed(ids), reversed(ids[:-distance]), strict=False), LONGEST_MATCH)
            if ids[-1] == ids[-1 - distance]
            else []
        )
        length = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        best = max(best, (length, -distance))
    return (ids[best[1] :] * count)[:count]


@given(st.lists(st.sampled_from([0, 1, 0xD800, 250_000]), min_size=1, max_size=60), st.integers(1, 7))
def test_the_lookup_continues_the_latest_longest_match(ids, count):
    finder = MatchFinder()
    for length in range(1, len(ids) + 1, 3):
        assert finder.drafts(ids[:length], count) == continuation(ids[:length], count)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 2, 9, 1500, 32768, 32769, 40_001])
def test_the_gpus_lookup_is_the_same(length):
    runner, rng = Model._of(random_program(BASE), "cuda", 50, drafts=7)._runner, np.random.default_rng(length)
    texts = [rng.integers(vocabulary, size=length).tolist() for vocabulary in (2, 5, 30, 211)]
    batch = [Segment(Sequence(ids, Options()), length - 1, length, [], True) for ids in texts]
    with runner._current():
        runner._inputs.write_batch(batch, 7)
        list(runner._queue.repeat([in_order([Launcher(StepShape(runner._memory, 32, drafts=7)).draft_from_text()])]))
    inputs = download(runner._memory.scratch["inputs"])
    step = type(runner._inputs._inputs).from_buffer_copy(inputs).step
    assert [each.id for each in step.tokens[:32]] == [
        each for ids in texts for each in (ids[-1], *continuation(ids, 7))
    ]


def test_a_plan_never_takes_back_a_count_that_it_has_given():
    rng, ids = np.random.default_rng(0), [0]
    plan = DraftPlan(Drafting(None, MtpDrafts(None), lambda *_: [1 + 0.2 * drafts for drafts in range(8)]), ids)
    promised, counts = [], []
    for step in range(600):
        count = plan.drafts.count
        assert promised[:1] in ([], [count])
        promised = ([count] * max(plan.steps_committed, 1))[1:]
        kept = min(rng.geometric(0.1 if 200 < step < 500 else 0.99), count + 1)
        ids += [0] * kept
        plan.record(count, kept)
        plan.plan_alone()
        counts.append(count)
    assert np.mean(counts[20:200]) < 0.3
    assert np.mean(counts[480:500]) > 4


@pytest.mark.parametrize(("rate", "fewest", "most"), [(0.9, 0.8, 1), (0.3, 0.01, 0.1)])
def test_a_head_is_tried_even_if_it_would_not_pay_at_the_rate_that_is_first_guessed(rate, fewest, most):
    """These costs are like those after a long context, where drafts pay only if three in four are right."""
    drafting = Drafting(None, MtpDrafts(None), lambda *_: [1, *(1.25 + 0.45 * drafts for drafts in range(1, 8))])
    rng, has_drafts = np.random.default_rng(0), []
    for plan in (DraftPlan(drafting, [0]) for _ in range(10)):
        for _ in range(400):
            has_drafts.append((count := plan.drafts.count) > 0)
            plan.record(count, min(rng.geometric(1 - rate), count + 1))
            plan.plan_alone()
    assert fewest <= np.mean(has_drafts) <= most
