"""Kinds of cache and of drafts that no family has, run by the scheduler and the pool as they are."""

from dataclasses import dataclass

from nvfp4._core.formats import FLOAT16
from nvfp4.llm._cache.spec import PerPosition, RecurrentState, Rollback
from nvfp4.llm._drafts.plan import Drafting, DraftPlan

from tests.helpers.answers import assert_only_the_prefix_cache_has_pages
from tests.helpers.steps import PAGE, Steps


@dataclass(frozen=True)
class LastPage:
    def first_needed(self, position):
        return max(position - PAGE + 1, 0)


def test_a_layer_with_a_window_holds_only_the_pages_in_it_and_its_prefix_is_reused():
    steps = Steps(caches=[PerPosition(1, FLOAT16, LastPage())])
    assert steps.cached([1] * (3 * PAGE + 1)) == 0
    assert steps.cached([1] * (3 * PAGE + 1)) == 3
    windows = [table[1::2] for table in steps.runner.tables]
    assert windows == ["#...", "##..", ".##.", "..##", "..##"]
    assert {table[::2] for table in steps.runner.tables} == {"####"}
    assert_only_the_prefix_cache_has_pages(steps.cache)


def test_a_long_prompt_fits_because_its_window_gives_pages_up():
    steps = Steps(pages=10 + 2, caches=[PerPosition(1, FLOAT16, LastPage())])
    request = steps.add("a", 9 * PAGE + 1, 3)
    steps.run()
    assert steps.consume(request)[-1].reason == "length"


def test_a_second_kind_of_state_gets_pages_and_snapshots():
    steps = Steps(max_snapshots=2, caches=[RecurrentState(((4, 4), (3,)), Rollback.OVERWRITE)])
    assert [steps.cached([1] * (2 * PAGE + 40)) for _ in range(2)] == [0, 2]
    assert {len(each) for each in steps.cache.prefixes.snapshots.values()} == {2}
    assert_only_the_prefix_cache_has_pages(steps.cache)


class Oracle:
    operations, needs_history = (), False

    def new_acceptance(self):
        return self

    def observe(self, ids, drafts, new_tokens):
        return 1.0


def test_the_plan_follows_a_third_source_of_drafts():
    plan = DraftPlan(Drafting(None, Oracle(), lambda drafts, position: 1 + 0.1 * drafts))
    plan.observe([0], 0, 1)
    assert plan.count == 7
