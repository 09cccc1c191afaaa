"""Kinds of cache and of drafts that no family has, run by the scheduler and the pool as they are."""

from dataclasses import dataclass

from nvfp4._core.formats import FLOAT16
from nvfp4.llm._cache.spec import PerPosition, RecurrentState
from nvfp4.llm._drafts.plan import Drafting, DraftPlan

from tests.helpers.answers import assert_only_the_prefix_cache_has_pages
from tests.helpers.steps import PAGE, Steps, attention


@dataclass(frozen=True)
class Chunks:
    """A token attends only within its own chunk of two pages."""

    def first_needed(self, position):
        return position // (2 * PAGE) * 2 * PAGE


def test_a_layer_with_another_retention_holds_only_what_it_needs_and_its_prefix_is_reused():
    steps = Steps(caches=[attention(), PerPosition(1, FLOAT16, Chunks())])
    assert [steps.cached([1] * (3 * PAGE + 1)) for _ in range(2)] == [0, 3]
    assert [table[1::2] for table in steps.runner.tables] == ["#...", "##..", "..#.", "..##", "..##"]
    assert_only_the_prefix_cache_has_pages(steps.cache)


def test_a_second_kind_of_state_gets_pages_and_snapshots():
    steps = Steps(state_pages=1, caches=[attention(), RecurrentState(((4, 4), (3,)))])
    assert [steps.cached([1] * (2 * PAGE + 40)) for _ in range(2)] == [0, 2]
    assert steps.cache.kept == 2 + 2
    assert_only_the_prefix_cache_has_pages(steps.cache)


class Oracle:
    operations, needs_history, needs_evidence = (), False, False

    def new_acceptance(self):
        return self

    def rate(self, ids):
        return 1.0


def test_the_plan_follows_a_third_source_of_drafts():
    plan = DraftPlan(Drafting(None, Oracle(), lambda *_: [1 + 0.1 * drafts for drafts in range(8)]), [0])
    plan.plan_alone()
    assert plan.drafts.count == 7
