"""Completions, as evaluation harnesses use them."""

import numpy as np
import pytest

from tests.helpers.answers import ids_of, text_of
from tests.helpers.scripted import text_model
from tests.helpers.servers import serving
from tests.helpers.vocabularies import sentencepiece

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai package calls this endpoint


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = text_model(tmp_path_factory.mktemp("random"), sentencepiece(), eos="</s>")
    with serving(model) as server:
        yield model, lambda prompt, **options: server.openai.completions.create(model="any", prompt=prompt, **options)


def completion_of(model, prompt, count):
    return text_of(model.generate(prompt, max_tokens=count, stop_ids=model.stop_ids))


@pytest.mark.parametrize("prompts", ["the sky", ["the sky", "Hi"], [5, 6, 7], [[5, 6, 7], [9]]])
def test_prompts_are_strings_or_ids_and_one_or_many(prompts, served):
    model, complete = served
    many = prompts if isinstance(prompts, list) and not isinstance(prompts[0], int) else [prompts]
    wanted = [completion_of(model, each, 16) for each in many for _ in range(2)]
    whole, streamed = complete(prompts, n=2), [""] * len(wanted)
    for chunk in complete(prompts, n=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [(each.index, each.text, each.logprobs) for each in whole.choices] == [
        (at, each, None) for at, each in enumerate(wanted)
    ]
    assert streamed == wanted
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        sum(len(model.encode(each)) for each in many),
        16 * len(wanted),
    )


@pytest.mark.parametrize("count", [0, 1])
def test_an_echo_has_the_models_scores_and_tells_which_were_greedy(count, served):
    model, complete = served
    start = [7] * 140
    prompts = [start + ids_of(model.generate(start, max_tokens=5)), [8], [3, 4]]
    choices = complete(prompts, echo=True, logprobs=1, max_tokens=count).choices
    for ids, choice in zip(prompts, choices, strict=True):
        logprobs, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (len(logprobs), logprobs[0], tops[0]) == (len(ids) + count, None, None)
        np.testing.assert_array_equal(np.float32(logprobs[1 : len(ids)]), model.score(ids))
        is_greedy = [logprobs[at] == max(tops[at].values()) for at in range(1, len(ids))]
        assert is_greedy == (model.logits(ids).argmax(axis=1)[:-1] == ids[1:]).tolist()
        assert (choice.text, choice.finish_reason) == (model.decode(ids) + completion_of(model, ids, count), "length")


def test_offsets_point_at_each_tokens_text(served):
    model, complete = served
    (sky,) = model.encode("sky")[1:]
    (choice,) = complete("the sky</s> is🙂", echo=True, logprobs=0, max_tokens=2, logit_bias={sky: 100}).choices
    assert choice.text == "the sky</s> is🙂 sky sky"
    places = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert places[:4] == [("<s>", 0), ("the", 0), (" sky", 3), ("</s>", 7)]
    assert places[-3:] == [("bytes:\\x82", 14), (" sky", 15), (" sky", 19)]
    assert complete("Hi", echo=True, max_tokens=1, logit_bias={sky: 100}).choices[0].text == "Hi sky"


def test_ids_stop_where_text_does(served):
    model, complete = served
    (choice,) = complete([5], logit_bias=dict.fromkeys(model.stop_ids, 100)).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")
