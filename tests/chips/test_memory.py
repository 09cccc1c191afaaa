"""All that a model takes of a GPU's memory is counted."""

import re

import numpy as np
import pytest

import nvfp4
from nvfp4.llm import Model
from nvfp4.llm._gpu.params import MAX_SEQUENCES, Penalty, SamplerParams, StepInputs

from tests.helpers.answers import assert_no_page_is_held, ids_of
from tests.helpers.models import Toy
from tests.helpers.stand_in import standing_in
from tests.helpers.stand_in.kernels import sample

GB = 10**9


def assert_takes_its_whole_context(model, first_id=0, **options):
    prompt = (np.arange(model.context - 1) + first_id) % 200
    assert ids_of(model.generate(prompt, **options)) == [prompt[-1] + 1]


def test_a_crowd_with_penalties_on_a_small_card_and_then_the_whole_context(stand_in, sparse):
    stand_in("H100").memory.leave_free(24 * GB)
    model = Model(sparse("Qwen3.6-27B"), device="cuda")
    answers = [model.generate([at], max_tokens=3, presence_penalty=1.5) for at in range(256)]
    assert list(map(ids_of, answers)) == [[at + 1, at + 2, at + 3] for at in range(256)]
    assert_takes_its_whole_context(model, presence_penalty=1.5)


def test_the_whole_context_fits_after_graphs_of_every_size(stand_in, sparse):
    """The model is so deep that its graphs would take more than the spare memory, if all were kept."""
    stand_in("RTX 3090", graph_node_bytes=8 << 10).memory.leave_free(3 * GB)
    sizes = {"num_hidden_layers": 256, "hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = Model(sparse("Llama-3.1-8B", intermediate_size=256, head_dim=64, **sizes), device="cuda", drafts=7)
    for length in (16, 32, 48, *range(64, 513, 64)):
        assert ids_of(model.generate(range(length), max_tokens=1)) == [length]
    for count in 1, 2, 4, 8, 16, 20:
        answers = [model.generate([at], max_tokens=3) for at in range(count)]
        assert [len(list(answer)) for answer in answers] == [3] * count
    assert_takes_its_whole_context(model)


@pytest.mark.parametrize("chip", ["H100", "GB10"])
@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Qwen3.6-27B", "Qwen3.6-35B-A3B"])
def test_a_model_loads_and_answers_in_the_memory_that_it_says_it_needs(name, chip, stand_in, sparse):
    """The 35B's MTP head has stacks of 512 MiB in 16 bits, which are quantised on the GPU."""
    gpu = stand_in(chip)
    gpu.memory.leave_free(GB)
    with pytest.raises(ValueError, match="needs") as refusal:
        Model(sparse(name), device="cuda")
    needed = float(re.search(r"needs (\S+) GB", str(refusal.value))[1]) * GB
    gpu.memory.leave_free(int(needed + 0.005 * GB))  # which is the message's rounding
    model = Model(sparse(name), device="cuda")
    assert gpu.memory.free < 0.8 * GB, "it asks for little more than it takes"
    assert_takes_its_whole_context(model, presence_penalty=1)


def test_small_pages_are_counted_as_the_driver_packs_them(stand_in, tmp_path):
    """Only two pages of 768 KiB fit in a unit of 2 MiB."""
    stand_in("A100").memory.leave_free(1200 << 20)
    toy = Toy(num_hidden_layers=1, num_attention_heads=3, num_key_value_heads=3, head_dim=128)
    toy.config["max_position_embeddings"] = 2**24
    assert_takes_its_whole_context(Model(toy.save(tmp_path), device="cuda"))


def test_an_answer_waits_if_another_program_takes_memory_that_was_just_counted(stand_in, sparse, monkeypatch):
    gpu = stand_in("H100")
    model = Model(sparse("Llama-3.1-8B"), device="cuda")
    allocate, pages = gpu.cuMemAlloc, []

    def allocate_after_the_other(nbytes):
        pages.append(nbytes)
        if len(pages) == 2:
            gpu.memory.leave_free(40 << 20)
        return allocate(nbytes)

    monkeypatch.setattr(gpu, "cuMemAlloc", allocate_after_the_other)
    answers = [model.generate([at], max_tokens=2) for at in range(3)]
    assert list(map(ids_of, answers)) == [[1, 2], [2, 3], [3, 4]]
    assert pages == [64 << 20] * 2


def test_old_graphs_make_way_for_a_new_one_when_memory_has_run_out(stand_in, sparse):
    gpu = stand_in("A100")
    model = Model(sparse("Llama-3.1-8B"), device="cuda")
    for length in 100, 200, 300:
        list(model.generate(range(length), max_tokens=1))
    assert_no_page_is_held(model)
    gpu.memory.leave_free(0)
    assert ids_of(model.generate(range(400), max_tokens=2)) == [400, 401]


def test_an_answer_that_lost_its_table_of_penalties_gets_its_own_back(tmp_path):
    """Each answer is biased towards its own first id, and there are more answers than tables."""
    seen = []

    def check_and_sample(gpu, launch):
        p = SamplerParams.from_buffer_copy(launch.arguments[0])
        step = gpu.memory.value_at(p.step, StepInputs)
        for output in step.outputs:
            if output.token >= 0 and (token := step.tokens[output.token]).position >= 0:
                table = gpu.memory.value_at(output.penalties, Penalty * p.vocabulary)
                seen.append((token.id - token.position, int(np.argmax(np.ctypeslib.as_array(table)["offset"]))))
        sample(gpu, launch)

    with standing_in("A100") as gpu:
        model, count = Model(Toy().save(tmp_path), device="cuda", drafts=0), MAX_SEQUENCES + 6
        gpu.kernels["sample"] = check_and_sample
        answers = [model.generate([at], max_tokens=80, logit_bias={at: 5}) for at in range(count)]
        assert len(list(zip(*answers, strict=True))) == 80
    assert len(seen) == 80 * count
    assert [pair for pair in seen if pair[0] != pair[1]] == []


def test_under_wsl2_a_prompt_that_fitted_fits_again(stand_in, sparse):
    gpu = stand_in("RTX 4090", hides_frees=True)
    gpu.memory.leave_free(8 * GB)
    model = Model(sparse("Llama-3.1-8B"), device="cuda")
    for first_id in range(3):
        assert_takes_its_whole_context(model, first_id)
        assert_no_page_is_held(model)


def test_under_wsl2_a_second_model_has_the_memory_of_one_that_was_dropped(stand_in, sparse):
    stand_in("RTX 4090", hides_frees=True)
    first, second = (Model(sparse("Qwen3.6-27B"), device="cuda").context for _ in range(2))
    assert first - 1024 <= second <= first


def test_under_wsl2_an_array_that_was_dropped_leaves_room_for_a_model(stand_in, sparse):
    stand_in("RTX 4090", hides_frees=True)
    nvfp4.empty((20 * GB,), np.uint8)
    assert Model(sparse("Llama-3.1-8B"), device="cuda").context > 100_000


def test_a_model_that_fits_only_without_its_mtp_head_runs_so(stand_in, sparse):
    memory, folder = stand_in("RTX 4090").memory, sparse("Qwen3.6-27B")
    memory.leave_free(9 * GB)
    with pytest.raises(ValueError, match="the model needs") as caught:
        Model(folder, device="cuda", drafts=1)
    needed = float(re.search(r"needs ([\d.]+) GB", str(caught.value))[1])
    stand_in("H100").memory.leave_free(int((needed - 0.1) * GB))
    with pytest.raises(ValueError, match="the model needs"):
        Model(folder, device="cuda", drafts=1)
    with pytest.warns(UserWarning, match="without its MTP head"):
        model = Model(folder, device="cuda")
    assert ids_of(model.generate([5], max_tokens=2)) == [6, 7]


def turn(model, chat):
    """Returns how many of a prompt's tokens had to be prefilled."""
    answer = model.generate(chat, max_tokens=1)
    assert ids_of(answer) == [chat[-1] + 1]
    return len(chat) - answer.cached_tokens


def test_a_long_chat_outlasts_eight_short_prompts(stand_in, sparse):
    stand_in("H100")
    model, chat = Model(sparse("Qwen3.6-27B"), device="cuda"), np.arange(60_000) % 200
    turn(model, chat)
    assert [turn(model, range(first, first + 600)) for first in range(1, 9)] == [600] * 8
    assert (turn(model, [*chat, 1]) < 512, model._engine.cache.host.entries) == (True, {})


def test_chats_that_do_not_fit_on_a_small_card_together_come_back_from_the_host(stand_in, sparse):
    stand_in("RTX 4090")
    model = Model(sparse("Qwen3.6-27B"), device="cuda")
    chats = [[first] * (model.context - 900) for first in range(2)]
    assert [turn(model, chat) for chat in chats] == [model.context - 900] * 2
    assert [turn(model, chat + [1] * 300) < 300 + 512 for chat in chats] == [True, True]
    assert_no_page_is_held(model)


@pytest.mark.parametrize(("chip", "is_off", "again"), [("A100", "0", 88), ("A100", "1", 600), ("GB10", "0", 600)])
def test_the_host_store_can_be_turned_off_and_an_integrated_gpu_has_none(
    chip, is_off, again, stand_in, tmp_path, monkeypatch
):
    stand_in(chip)
    monkeypatch.setenv("NVFP4_NO_HOST_CACHE", is_off)
    model = Model(Toy().save(tmp_path), device="cuda", cache=0)
    assert [turn(model, [1] * 600) for _ in range(2)] == [600, again]


def test_windows_of_several_groups_give_the_kernels_only_live_pages(stand_in, sparse):
    """The stand-in checks each pointer in the page table."""
    gpu = stand_in("RTX 4090")
    windows = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 2}
    model = Model(sparse("Qwen2.5-14B", num_hidden_layers=8, **windows), device="cuda", cache=0)
    free, page_bytes = gpu.memory.free, model._runner.layout.page_bytes
    assert [turn(model, [1] * 20_000) for _ in range(2)] == [20_000, 20_000 % 512]
    assert free - gpu.memory.least_free < (40 + 3 * 4) * page_bytes + (64 << 20)


@pytest.mark.parametrize(
    ("name", "free_gb", "spans"),
    [("Qwen3.6-27B", 25.2, 2), ("Qwen3.6-27B", 80, 4), ("Qwen3.6-35B-A3B", 25.2, 3), ("Qwen3.6-35B-A3B", 33.5, 4)],
)
def test_steps_are_only_as_long_as_leaves_the_cache_its_memory(name, free_gb, spans, stand_in, sparse):
    stand_in("H100").memory.leave_free(int(free_gb * GB))
    model = Model(sparse(name), device="cuda", kv_bits=8)
    assert (model._runner.step_spans, model.context >= 99_000) == (spans, True)


@pytest.mark.parametrize(("name", "context", "most_gb"), [("Gemma-4-31B", 32768, 26), ("Qwen4-35B-A3B", 131072, 28)])
def test_the_memory_of_a_model_with_a_full_context(name, context, most_gb, stand_in, sparse):
    gpu = stand_in("H100")
    free, model = gpu.memory.free, Model(sparse(name), device="cuda", context=context)
    assert turn(model, [1] * (context - 68)) == context - 68
    assert free - gpu.memory.least_free < most_gb * GB
