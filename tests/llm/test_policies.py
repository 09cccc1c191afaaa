"""The scheduler's policies, step by step. A page has 64 tokens."""

from unittest.mock import Mock

import pytest

from tests.helpers.steps import NARROW_IDS, PAGE, Steps, attention, text

# What a step holds


def test_whole_pages_take_turns_with_the_end_of_a_prompt_and_running_answers_ride_with_them():
    steps = Steps()
    steps.add("a", 3, 6)
    steps.add("b", 3 * PAGE + 2)
    assert steps.run() == ["b64", "a3", "b64 a1", "b64 a1", "b2 a1", "a1 x2"]


def test_a_prompt_that_is_alone_takes_several_pages_in_a_step():
    steps = Steps(step_spans=4)
    steps.add("a", 10 * PAGE + 2)
    assert steps.run() == ["a256", "a256", "a128", "a2"]
    assert [steps.cached([ord("a")] * (pages * PAGE + 1)) for pages in (1, 6, 10)] == [1, 6, 10]


def test_steps_have_one_page_while_an_answer_is_running():
    steps = Steps(step_spans=4)
    steps.add("a", 2, 3)
    steps.run(1)
    steps.add("b", 7 * PAGE)
    assert steps.run() == ["b64 a1", "b64 a1", "b256", "b64"]


def test_a_step_has_no_more_pages_than_a_waiting_prompt():
    steps = Steps(step_spans=4)
    steps.add("a", 9 * PAGE)
    steps.add("b", 2 * PAGE)
    assert steps.run() == ["a128", "b128", "a256", "a192"]


def test_a_step_ends_wherever_a_recurrent_state_is_to_be_kept():
    steps = Steps(step_spans=4, state_pages=1)
    steps.add("a", text(*range(19), tail=40))
    assert steps.run() == ["a256"] * 4 + ["a192", "a40"]
    steps.add("b", text(0, 1, *range(50, 57), tail=2))
    assert steps.run() == ["b128", "b256", "b128", "b64", "b2"], "at a branch, and at two points near its end"
    assert steps.cached(text(0, 1, 99)) == 2


@pytest.mark.parametrize(
    ("pages", "wanted"), [(99, ["a256", "a256", "a1"]), (3, ["a192", "a128", "a128", "a64", "a1"])]
)
def test_a_window_has_long_steps_as_far_as_there_is_room(pages, wanted):
    steps = Steps(step_spans=4, pages=pages, caches=[attention(9)])
    steps.add("a", text(*range(8)))
    assert steps.run() == wanted
    assert steps.cached(text(*range(8), tail=5)) == 8


def test_longer_steps_preempt_nobody():
    steps = Steps(step_spans=4, pages=4, caches=[attention(9)])
    for name in "ab":
        steps.add(name, 6 * PAGE)
    steps.run()
    assert steps.runner.prefilled == 12 * PAGE


def test_the_ends_of_prompts_share_a_step_before_any_decode_and_the_rest_wait():
    steps = Steps()
    steps.add("a", 1, 2)
    for name, length in ("b", 40), ("c", 30), ("d", 24):
        steps.add(name, length)
    assert steps.run() == ["b40 d24", "c30 a1", "a1"]


def test_an_evaluation_has_steps_of_its_own_and_reuses_nothing():
    steps = Steps()
    steps.cached(text(1))
    steps.add("a", 2, 3)
    steps.add("e", text(1, tail=3), None)
    assert steps.run() == ["e64", "a2", "e3", "a1 x2"]


def test_decode_repeats_up_to_the_end_of_a_page_or_an_answer():
    steps = Steps()
    steps.add("a", PAGE - 6, 20)
    steps.add("b", 2, 10)
    assert steps.run() == ["a58 b2", "a1 b1 x6", "a1 b1 x3", "a1 x10"]


def test_steps_with_a_mask_repeat_and_have_drafts():
    steps = Steps()
    steps.add("a", 2, 11, drafts=1)
    steps.add("b", 2, 5, drafts=1, has_mask=True)
    assert steps.run() == ["a2 b2", "a1 b1 +1 x2", "a1 +1 x3"]


def test_steps_stop_32_tokens_ahead_of_the_consumer_and_carry_an_answer_that_has_none():
    steps = Steps()
    first = steps.add("a", 2, 40)
    steps.add("b", 2, 40, is_consumed=False)
    assert steps.run() == ["a2 b2", "a1 b1 x31"]
    steps.consume(first)
    assert steps.run() == ["a1 b1 x8"]


def test_drafts_start_after_the_first_token_and_fit_the_step():
    steps = Steps(max_sequences=8)
    steps.add("a", 2, 9, drafts=7)
    steps.add("b", 2, 25, drafts=7)
    assert steps.run() == ["a2 b2", "a1 b1 +3 x2", "b1 +7 x2"]


def test_a_page_is_reserved_for_drafts():
    steps = Steps()
    steps.add("a", PAGE - 2, 9, drafts=3)
    assert steps.run() == ["a62", "a1 +3 x2"]


@pytest.mark.parametrize(("count", "drafts"), [(2, "7"), (4, "3"), (8, "1"), (16, ""), (33, "")])
def test_by_default_several_answers_have_the_drafts_that_pay_for_them_all(count, drafts):
    """Tokens beyond a step's first 16 take time, so drafts stop paying there."""
    steps = Steps()
    for number in range(count):
        steps.add(chr(ord("A") + number), 1, 25, drafts=None)
    assert {each.partition(" +")[2][:1] for each in steps.run()} == {"", drafts}


@pytest.mark.parametrize(
    ("prompts", "wanted"),
    [
        ([[7] * 9], ["a9", "a1 +1n x10"]),
        ([[7] * 6 + [NARROW_IDS] * 3], ["a9", "a1 +1 x10"]),
        ([[NARROW_IDS] * 3 + [7] * 56], ["a59", "a1 +1 x2", "a1 +1 x3", "a1 +1n x5"]),
        ([[7] * 9, [8] * 9], ["a9 b9", "a1 b1 +1n x10"]),
        ([[7] * 9, [NARROW_IDS] * 9], ["a9 b9", "a1 b1 +1 x10"]),
    ],
)
def test_drafts_are_narrow_while_every_answers_recent_ids_are_low(prompts, wanted):
    steps = Steps()
    for name, prompt in zip("ab", prompts, strict=False):
        steps.add(name, prompt, 21, drafts=1, can_be_narrow=True)
    assert steps.run() == wanted


# Who goes first


def test_places_go_to_requests_with_a_waiting_consumer_and_then_to_the_oldest():
    steps = Steps(max_sequences=2)
    steps.add("a", 2, is_consumed=False)
    for name in "bcd":
        steps.add(name, 2)
    assert steps.run() == ["b2 c2", "d2 a2"]


@pytest.mark.parametrize("state_pages", [0, 1])
def test_a_prompt_waits_only_for_the_start_that_it_shares_with_another(state_pages):
    steps = Steps(state_pages=state_pages)
    steps.add("a", text(1, 2, 3, 4, 5, 6, tail=2))
    follower = steps.add("b", text(1, 2, 7, tail=3))
    steps.add("c", 5)
    assert steps.run() == ["a64", "c5", "a64", "a64", "b64", "b3", "a64", "a64", "a64", "a2"]
    assert follower.cached_tokens == 2 * PAGE


def test_a_short_prompt_takes_turns_with_a_long_one():
    steps = Steps()
    steps.add("a", 9 * PAGE)
    steps.run(2)
    steps.add("b", 2 * PAGE + 3)
    assert steps.run(5) == ["a64", "b64", "a64", "b64", "b3"]


def test_a_short_prompt_gives_its_turn_to_the_long_one_whose_start_it_waits_for():
    steps = Steps()
    steps.add("a", 60 * PAGE)
    steps.add("b", text(1, *[2] * 80))
    steps.add("c", text(1, tail=9))
    assert steps.run(3) == ["a64", "b64", "c9"]


def test_prompts_that_wait_for_a_start_do_not_search_the_cache_at_every_step():
    steps = Steps()
    steps.cache.cached_spans = search = Mock(wraps=steps.cache.cached_spans)
    for name in "abcd":
        steps.add(name, text(*range(50), tail=2))
    assert (len(steps.run()), search.call_count) == (50 + 1, 1 + 3 * 2)


def test_prompts_of_one_length_finish_one_after_another():
    steps = Steps()
    for name in "abc":
        steps.add(name, 3 * PAGE)
    assert "".join(each[0] for each in steps.run()) == "aaabbbccc"


def test_a_stream_of_short_prompts_does_not_hold_up_a_long_one():
    steps = Steps()
    steps.add("a", 3 * PAGE)
    for name in "bcdef":
        steps.add(name, PAGE)
    assert "".join(each[0] for each in steps.run()) == "abaacdef"


def test_of_two_requests_that_need_steps_of_their_own_the_older_goes_first():
    steps = Steps()
    steps.add("e", 2, None)
    steps.add("f", 3, None)
    assert steps.run() == ["e2", "f3"]


def test_a_long_prompt_that_is_cached_need_not_wait_for_another():
    steps = Steps()
    steps.cached(text(1, 2))
    steps.add("a", text(3, 4, 5))
    steps.add("b", text(1, 2, tail=4))
    assert steps.run(2) == ["a64", "b4"]


# Preemption


def test_a_growing_answer_preempts_the_youngest_which_is_prefilled_again_later():
    steps = Steps(pages=3)
    steps.add("a", PAGE - 1, 5)
    steps.add("b", 1, 6)
    youngest = steps.add("c", 1, 6)
    assert steps.run() == ["a63 b1", "a1 b1 c1", "a1 b1 x3", "c2 b1", "c1 x4"]
    assert len(steps.consume(youngest)) == 6 + 1


def test_nobody_is_preempted_for_a_request_that_would_still_not_fit():
    steps = Steps(pages=3)
    steps.add("a", 2, 9)
    steps.add("b", 2, 9, is_consumed=False)
    steps.run(1)
    steps.add("c", 2 * PAGE + 1)
    assert steps.run() == ["a1 b1 x8", "c64", "c64", "c1"]


def test_the_youngest_preempts_nobody():
    steps = Steps(pages=2)
    steps.add("a", 2, 6)
    steps.add("b", PAGE - 2, 5)
    assert steps.run() == ["a2 b62", "a1 b1 x2", "a1 x3", "b1 x2"]


def test_a_new_request_preempts_only_one_that_nobody_waits_for():
    steps = Steps(pages=2)
    for name in "ab":
        steps.add(name, 2, 50)
    waiting = steps.add("c", 3)
    assert steps.run(2) == ["a2 b2", "a1 b1 x31"]
    assert steps.run() == ["c3 a1"]
    assert len(steps.consume(waiting)) == 1 + 1


def test_a_consumer_that_comes_back_does_not_preempt_another_that_waits():
    steps = Steps(pages=1)
    first = steps.add("a", 2, 35)
    steps.run()
    steps.add("b", 2, 4)
    assert steps.run(1) == ["b2"]
    steps.consume(first)
    assert steps.run() == ["b1 x3", "a34", "a1 x2"]


def test_a_small_request_does_not_overtake_one_that_waits_for_memory():
    steps = Steps(pages=2)
    steps.add("a", 2, 3)
    steps.add("b", PAGE + 1)
    steps.add("c", 2)
    assert steps.run() == ["a2", "a1 x2", "b64", "b1", "c2"]


def test_only_a_request_that_could_not_fit_alone_fails():
    steps = Steps(pages=2)
    steps.add("a", 2, 2)
    too_long = steps.add("b", 2 * PAGE + 1)
    assert steps.run() == ["a2", "a1"]
    assert "which holds 128" in str(steps.consume(too_long)[0])
