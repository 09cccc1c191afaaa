"""What the cache keeps, what it gives up first, and where that goes. A page has 64 tokens."""

from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvfp4._core import host_memory
from nvfp4.llm._cache.layout import CacheLayout
from nvfp4.llm._cache.prefix import STATE, span_hashes
from nvfp4.llm._cache.resume import pages_to_cache
from nvfp4.llm._engine.requests import End

from tests.helpers.answers import assert_only_the_prefix_cache_has_pages
from tests.helpers.steps import PAGE, Steps, attention, state, text


def snapshots(steps, prompt):
    """Returns the points of a prompt that have a snapshot on the device."""
    hashes = enumerate(span_hashes(prompt, PAGE), 1)
    return [point for point, each in hashes if (each, STATE) in steps.cache.prefixes.entries]


# Pages


def test_the_last_token_is_always_prefilled():
    steps = Steps()
    assert [steps.cached(text(1, 2, tail=tail)) for tail in (1, 0, 1)] == [0, 1, 2]


def test_the_end_of_the_least_recently_used_prompt_is_evicted_first():
    steps = Steps(budget=5)
    assert [steps.cached(text(*pages)) for pages in [(1, 2), (3, 4), (1, 2), (5, 6)]] == [0, 0, 2, 0]
    assert [steps.cached(text(*pages)) for pages in [(1, 2), (3, 4)]] == [2, 1]


def test_cached_pages_are_evicted_only_for_want_of_memory_and_before_any_preemption():
    steps = Steps(pages=4)
    assert [steps.cached(text(page)) for page in (1, 2, 1)] == [0, 0, 1]
    for name in "abc":
        steps.add(name, 2, 3)
    assert steps.run() == ["a2 b2 c2", "a1 b1 c1 x2"]
    assert [steps.cached(text(page)) for page in (1, 2)] == [1, 0]


def test_a_request_for_logits_leaves_nothing_cached():
    steps = Steps(state_pages=1)
    steps.add("e", text(1, 2), None)
    steps.run()
    assert (steps.cache.kept, steps.cached(text(1, 2))) == (0, 0)


# Snapshots


def test_snapshots_are_kept_at_the_end_and_at_checkpoints():
    steps, prompt = Steps(state_pages=1), text(*range(40), tail=40)
    steps.cached(prompt)
    assert snapshots(steps, prompt) == [16, 32, 40]
    assert steps.cached(text(*range(35), 99, 99)) == 32


def test_the_page_before_a_short_end_is_kept_too_since_a_template_may_rewrite_that_end():
    for tail, cached in (32, 2), (33, 0):
        steps = Steps(state_pages=1)
        steps.cached(text(1, 2, 3, tail=tail))
        assert steps.cached(text(1, 2, tail=40)) == cached


def test_a_snapshot_is_kept_where_two_prompts_part():
    steps, prompts = Steps(state_pages=1), [(1, 2, 3, 4), (9, 9, 9), (1, 2, 5, 6), (1, 2, 7, 8)]
    assert [steps.cached(text(*pages, tail=40)) for pages in prompts] == [0, 0, 0, 2]


def test_the_snapshot_that_was_used_last_stays():
    steps = Steps(state_pages=1, budget=4)
    assert [steps.cached(text(page, tail=40)) for page in (1, 2, 1, 3, 1, 2)] == [0, 0, 1, 0, 1, 0]


def test_the_end_of_a_chats_earlier_turn_goes_before_an_older_chat():
    steps, old = Steps(state_pages=1, budget=9), text(7, 8, tail=40)
    steps.cached(old)
    steps.cached(text(1, 2, tail=40))
    steps.cached(chat := text(1, 2, 3, 4, tail=40))
    assert (snapshots(steps, chat), snapshots(steps, old)) == ([2, 4], [2])
    steps.cached(chat := text(1, 2, 3, 4, 5, tail=40))
    assert (snapshots(steps, chat), snapshots(steps, old)) == ([5], [2])


def test_an_earlier_end_that_a_second_chat_goes_on_from_stays():
    steps = Steps(state_pages=1, host_pages=99)
    assert [steps.cached(text(*pages, tail=40)) for pages in [(1, 2), (1, 2, 3), (1, 2, 4)]] == [0, 2, 2]
    steps.cache.budget = 0
    assert [steps.cached(text(*pages, tail=40)) for pages in [(9,), (1, 2, 5)]] == [0, 2]


@pytest.mark.parametrize(("host_pages", "cached"), [(99, 20), (6 + 2, 0)])
def test_the_end_of_an_earlier_turn_stays_on_the_host_only_while_nothing_else_needs_the_room(host_pages, cached):
    """A template that drops every thought since the user's last message goes back to such an end."""
    steps, first, other = (
        Steps(state_pages=6, pages=40, host_pages=host_pages),
        text(*range(20), tail=40),
        text(7, 7, tail=40),
    )
    steps.cached(other)
    for turn in range(5):
        steps.cached(first + [1] * 100 * turn)
    assert steps.cached(first + [9] * 200) == cached


def test_a_short_start_that_prompts_share_is_cached_even_in_a_full_cache():
    steps = Steps(state_pages=6, budget=100)
    for page in range(10, 20):
        steps.cached(text(*[page] * 10, tail=40))
    assert [steps.cached(text(1, 2, 3, 4, 5, tail=40)) for _ in range(4)] == [0, 0, 5, 5]


def test_the_end_of_a_prompt_outlasts_a_preemption_of_its_answer():
    steps, prompt = Steps(state_pages=6, pages=37, host_pages=6 * 3 + 20), text(*range(15), tail=40)
    requests = steps.add("a", 10, 8 * PAGE), steps.add("b", prompt, 5 * PAGE)
    while steps.open:
        steps.run()
        list(map(steps.consume, requests))
    assert steps.runner.prefilled > len(prompt) + PAGE, "it was preempted"
    assert not steps.cache.prefixes.is_superseded((list(span_hashes(prompt, PAGE))[-1], STATE))
    assert steps.cached(prompt + [9] * 20) == 15


def test_a_snapshot_that_is_larger_than_its_prefix_goes_before_an_older_one():
    steps, chat = Steps(state_pages=3, budget=8 + 3 + 8), text(*range(8), tail=40)
    steps.cached(chat)
    for page in range(10, 18):
        steps.cached(text(page, tail=40))
    assert steps.cached(chat) == 8


# These have Qwen3.6-27B's proportions: a state of six pages.


def test_a_long_chat_outlasts_eight_short_prompts():
    steps, chat = Steps(state_pages=6), text(*range(117), tail=12)
    steps.cache.budget = pages_to_cache(steps.runner.layout, 128 * PAGE)
    steps.cached(chat)
    for page in range(200, 208):
        steps.cached(text(page, tail=11))
    assert steps.cached(chat + [1] * 9) == 117


@pytest.mark.parametrize(("pages", "host_pages"), [(9999, 0), (70, 480)], ids=["on the device", "through the host"])
def test_six_chats_that_take_turns_prefill_only_their_new_text_and_a_page(pages, host_pages):
    steps, chats = Steps(state_pages=6, pages=pages, host_pages=host_pages), [[each] for each in range(6)]
    for turn in range(50):
        for chat in chats:
            before = steps.runner.prefilled
            chat += [turn] * 49
            steps.cached(chat)
            assert steps.runner.prefilled - before <= 50 + PAGE


def test_a_chat_that_fills_the_device_is_still_cached_whole():
    steps, chat = Steps(state_pages=6, pages=86, host_pages=99), text(*range(70), tail=9)
    for _ in range(10):
        pages = len(chat) // PAGE
        steps.cached(chat)
        assert steps.cached(chat + [1] * 30) == pages
        chat += [1] * PAGE


# The host store


def test_what_leaves_the_device_comes_back_from_the_host_and_is_copied_there_once():
    steps = Steps(state_pages=2, budget=0, host_pages=99)
    assert [steps.cached(text(1, 2, 3, tail=40)) for _ in range(3)] == [0, 3, 3]
    assert (steps.cache.kept, steps.runner.copies_to_host) == (0, 3 + 2)


@pytest.mark.parametrize("limit", ["budget", "pages"])
def test_the_host_pins_its_pages_during_prefill_and_only_once_the_cache_is_nearly_full(limit):
    steps = Steps(state_pages=2, host_pages=9999, **{limit: 900})
    for first in range(20):
        steps.cached(text(first, *range(59)))
        assert bool(steps.runner.on_host) == (steps.cache.kept > 900 - 512 - 2)
    assert len(steps.runner.on_host) == steps.runner.pinned_during_steps > steps.runner.copies_to_host > 300


def test_the_host_store_is_bounded_and_drops_the_least_recently_used():
    steps = Steps(budget=0, host_pages=4)
    prompts = [(1, 2), (3, 4), (1, 2), (5,), (1, 2), (3, 4)]
    assert [steps.cached(text(*pages)) for pages in prompts] == [0, 0, 2, 0, 2, 1]


def test_the_host_store_holds_half_of_what_is_left_free_and_shrinks_when_that_does(monkeypatch):
    steps, free = Steps(budget=0, host_pages=99), 30
    monkeypatch.setattr(host_memory, "available_bytes", lambda: free - len(steps.runner.on_host))
    steps.cached(text(*range(20)))
    assert len(steps.runner.on_host) == 10
    free = 12
    steps.cache.trim()
    assert (len(steps.runner.on_host), steps.cached(text(*range(20)))) == (4, 4)


def test_a_host_that_refuses_memory_only_loses_cached_pages():
    steps = Steps(budget=0, host_pages=99)
    new_host_page = steps.runner.new_host_page

    def at_most_two():
        if len(steps.runner.on_host) == 2:
            raise MemoryError
        return new_host_page()

    steps.runner.new_host_page = at_most_two
    assert [steps.cached(text(*pages)) for pages in [(1, 2, 3), (4, 5), (4, 5)]] == [0, 0, 2]


def test_a_host_that_refused_once_is_asked_again():
    steps = Steps(budget=0, host_pages=99)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps.runner, "new_host_page", Mock(side_effect=MemoryError))
        steps.cached(text(1, 2))
    steps.cache.trim()
    assert [steps.cached(text(1, 2)) for _ in range(2)] == [0, 2]


def test_the_store_keeps_its_size_while_the_hosts_memory_cannot_be_read(monkeypatch):
    steps = Steps(budget=0, host_pages=99)
    steps.cached(text(1, 2))
    size = len(steps.runner.on_host)
    monkeypatch.setattr(host_memory, "available_bytes", Mock(side_effect=OSError(24, "Too many open files")))
    steps.cache.trim()
    assert ([steps.cached(text(1, 2)), steps.cached(text(3, 4, 5))], len(steps.runner.on_host)) == ([2, 0], size)


def test_a_restore_that_runs_out_of_memory_is_tried_again():
    steps = Steps(state_pages=1, budget=0, host_pages=99)
    steps.cached(prompt := text(1, 2, 3, tail=40))
    steps.cache.pool.trim(0)
    new_page, failures = steps.runner.new_page, [None, MemoryError]

    def fail_the_second_time():
        if failures and (failure := failures.pop(0)):
            raise failure
        return new_page()

    steps.runner.new_page = fail_the_second_time
    assert (steps.cached(prompt), failures) == (3, [])
    assert_only_the_prefix_cache_has_pages(steps.cache)


# Windows


def test_a_window_holds_only_the_pages_in_it_and_a_prefix_keeps_only_those():
    steps, prompt = Steps(caches=[attention(), attention(PAGE)]), text(1, 2, 3, tail=40)
    assert [steps.cached(prompt) for _ in range(2)] == [0, 3]
    assert [table[1::2] for table in steps.runner.tables] == ["#...", "##..", ".##.", "..##", "..##"]
    assert ({table[::2] for table in steps.runner.tables}, steps.cache.kept) == ({"####"}, 3 + 1)


def test_a_model_with_only_windows_takes_any_prompt_in_a_few_pages():
    steps, prompt = Steps(pages=3, host_pages=9, caches=[attention(2 * PAGE)]), text(*range(30), tail=40)
    assert [steps.cached(prompt) for _ in range(2)] == [0, 30]


def test_windowed_layers_are_packed_into_pages_of_the_size_of_the_others():
    """These are Gemma 4 31B's layers, in megabytes."""
    sizes = {attention(): 4 for _ in range(10)} | {attention(1024): 8 for _ in range(50)}
    layout = CacheLayout(sizes, 512)
    assert (layout.page_bytes, len(layout.groups), len(set(layout.places.values()))) == (40, 11, 60)
    assert layout.most_pages(32768) == 64 + 10 * 4
    assert layout.most_tokens(64 + 10 * 4) == 32768


# Everything at once


@settings(max_examples=60)
@given(
    caches=st.lists(st.sampled_from([None, 5, PAGE + 1, 150, "state"]), min_size=1, max_size=4),
    spare_pages=st.sampled_from([0, 3, 12, 999]),
    budget=st.sampled_from([0, 1, 4, 999]),
    host_pages=st.sampled_from([0, 1, 5, 999]),
    seed=st.integers(0, 99),
)
def test_any_mix_reads_only_the_right_pages_keeps_its_bounds_and_leaks_nothing(
    caches, spare_pages, budget, host_pages, seed
):
    caches, rng = [state() if each == "state" else attention(each) for each in caches], np.random.default_rng(seed)
    steps = Steps(budget=budget, host_pages=host_pages, max_sequences=8, caches=caches)
    steps.runner.capacity = steps.runner.layout.most_pages(20 * PAGE) + spare_pages
    chats, results = [[0], [1]], {}
    for _ in range(25):
        chat = chats[rng.integers(len(chats))]
        chat = chat[: rng.integers(1, len(chat) + 1)] if rng.random() < 0.3 else chat
        chats.append((chat + [int(rng.integers(3))] * int(rng.integers(5 * PAGE)))[: 19 * PAGE])
        request = steps.add("a", chats[-1], int(rng.integers(1, PAGE)), drafts=int(rng.choice([0, 3])))
        results[request] = []
        steps.run(rng.integers(12))
        if rng.random() < 0.15:
            request.end(End("closed"))
        assert steps.cache.kept <= budget
    while steps.open:
        for request, so_far in results.items():
            so_far += steps.consume(request)
        steps.run()
    assert all(isinstance((so_far + steps.consume(each))[-1], End) for each, so_far in results.items())
    assert_only_the_prefix_cache_has_pages(steps.cache)
