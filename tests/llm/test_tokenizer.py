"""A checkpoint's tokenizer files, and the ids that they give."""

import re

import pytest

from nvfp4.llm._sampling import Choice

from tests.helpers.answers import text_of
from tests.helpers.scripted import TURNS
from tests.helpers.vocabularies import (
    CHATML,
    WORDS,
    added,
    byte_level,
    sentencepiece,
    spellings,
    tokens_of,
    user,
    write,
)

TAGS = added("<think>", special=False), added("<pad>", lstrip=True, rstrip=True), added("Hi", single_word=True)
ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
LLAMA, QWEN, GPT2 = ({"tokenizer_class": name} for name in ("LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"))


def declared(spec, *tokens):
    """As transformers 4 saves it, with the tokens of tokenizer.json too."""
    listed = {each["id"]: {key: each[key] for key in added("")} for each in spec["added_tokens"]}
    first = max(len(spec["model"]["vocab"]) - 1, *listed) + 1
    return {"spec": spec, "added_tokens_decoder": listed | dict(enumerate(tokens, first))}


OLD_FILES = {
    "added_tokens.json": {"<think>": 902, "<|im_start|>": 900, "<|im_end|>": 901},
    "special_tokens_map.json": {
        "eos_token": {"content": "<|im_end|>"},
        "pad_token": {"content": "<pad>", "lstrip": True},
    },
}
STYLES = {
    "byte-level": {"spec": byte_level(*TURNS, *TAGS, has_bos=True), **ENDS},
    "Qwen3 that names no class of its own": {"spec": byte_level(*TURNS, has_bos=True), "family": "qwen3"}
    | {"tokenizer_class": "PreTrainedTokenizerFast"},
    "GPT-2": {"spec": byte_level(*TURNS), **GPT2},
    "GPT-2 with a prefix space": {"spec": byte_level(*TAGS), **GPT2, "add_prefix_space": True},
    "Qwen3": {"spec": byte_level(*TURNS, *TAGS), "family": "qwen3", "pad_token": "<pad>"},
    "Qwen3 with a prefix space": {"spec": byte_level(), "family": "qwen3_moe", "add_prefix_space": True},
    "Qwen3.5, named Qwen2": {"spec": byte_level(*TURNS, *TAGS), "family": "qwen3_5", **QWEN},
    "Mistral 3, named Llama": {"spec": byte_level(*TURNS, has_bos=True), "family": "mistral3", **LLAMA},
    "LLaVA, named Llama": {"spec": sentencepiece(*TURNS), "family": "llava", **LLAMA, "add_prefix_space": False},
    "Qwen2, named Llama": {"spec": byte_level(*TURNS, has_bos=True), "family": "qwen2", **LLAMA},
    "Qwen2 in two files": declared(byte_level(), *TURNS, *TAGS) | {"family": "qwen2", "is_split": True, **QWEN},
    "Qwen2 in two files, and old ones": {"spec": byte_level(), "family": "qwen2", "is_split": True, "files": OLD_FILES},
    "two files with both ends": {"spec": byte_level(), "is_split": True, **GPT2, **ENDS}
    | {"add_bos_token": True, "add_eos_token": True},
    "two files with no default tokens": {"spec": byte_level(), "is_split": True, **QWEN, **ENDS}
    | {"unk_token": None, "pad_token": None, "additional_special_tokens": ["<|im_end|>"]},
    "SentencePiece, old": {"spec": sentencepiece(*TURNS), **ENDS},
    "SentencePiece, old and normalised": {"spec": sentencepiece(*TURNS, normalized=True), **ENDS},
    "SentencePiece, new": {"spec": sentencepiece(*TURNS, *TAGS, scheme="first"), **ENDS},
    "Llama": {"spec": sentencepiece(*TURNS, *TAGS), **LLAMA},
    "Llama, legacy": {"spec": sentencepiece(*TURNS, scheme="first"), **LLAMA, "legacy": True},
    "Llama with no prefix space": {"spec": sentencepiece(*TURNS), **LLAMA, "add_prefix_space": False},
    "Llama with other ends": {"spec": sentencepiece(), **LLAMA, "add_bos_token": False, "add_eos_token": True},
    "Mistral, named Llama": {"spec": sentencepiece(*TURNS), "family": "mistral", **LLAMA, "add_prefix_space": False},
    "declared in the config": declared(byte_level(), *TURNS, *TAGS),
    "declared in the config of a Llama": declared(sentencepiece(), *TURNS, *TAGS) | LLAMA,
    "declared with a gap": {"spec": byte_level(), "added_tokens_decoder": {999: TURNS[0], 900: TURNS[1]}},
    "flags changed by the config": {"spec": byte_level(*TURNS)}
    | {"added_tokens_decoder": {900: added("<|im_end|>", rstrip=True, lstrip=True)}},
    "declared in old files": {"spec": byte_level(), "files": OLD_FILES},
    "old files beside the config's list": declared(byte_level(), TURNS[0]) | {"files": OLD_FILES},
    "named by the config": {"spec": byte_level(), "pad_token": "<pad>", "eos_token": "<|im_end|>", "x_token": "<think>"}
    | {"bos_token": {"__type": "AddedToken", **added("<|im_start|>", rstrip=True)}},
    "additional tokens": {"spec": sentencepiece(), "additional_special_tokens": ["<|im_end|>", "<|im_start|>"]},
    "extra tokens": {"spec": byte_level(), "extra_special_tokens": ["<|im_end|>", "blue"]},
    "extra tokens with names": {"spec": byte_level(), "extra_special_tokens": {"turn_token": "<|im_end|>"}},
    "special tokens are split": {"spec": byte_level(*TURNS, *TAGS, has_bos=True), "split_special_tokens": True},
}
PLAIN = [*WORDS, " ", " ", "  ", "\n", "\n\n", ".", "<", ">", "|", "e\u0301", "🙂", "'S", "<think>"]
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "</s>", "<s>", "<pad>", "<unk>"]


@pytest.mark.parametrize("style", STYLES)
def test_ids_and_text_are_those_of_transformers(style, tmp_path, rng):
    transformers = pytest.importorskip("transformers", minversion="5")
    ours = write(tmp_path, **STYLES[style], chat_template="{{ bos_token }}" + CHATML + "{{ eos_token }}")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.tokenizer.eos_id == theirs.eos_token_id
    special_ids = {at for at, token in theirs.added_tokens_decoder.items() if token.special}
    for _ in range(150):
        prompt = "".join(rng.choice(PLAIN + SPECIAL, rng.integers(1, 12)))
        if not prompt.startswith("<s>"):  # to which transformers adds a second
            ids = ours.encode(prompt, 999)
            assert ids == theirs.encode(prompt), prompt
            text = text_of(tokens_of(ours, [], (Choice(each, 0) for each in ids)))
            # skip_special_tokens misses those that are normalised.
            assert text == theirs.decode([each for each in ids if each not in special_ids]), prompt
    harmless = [each for each in PLAIN if each not in ("Hi", "blue", "<think>")]  # which are special in some styles
    for _ in range(20):
        chat = [user("".join(rng.choice(harmless, rng.integers(9)))) for _ in range(2)]
        assert ours.encode(chat, 999) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("style", [name for name in STYLES if re.search("declared|in two files|^(named|add)", name)])
def test_a_token_that_only_another_file_declares_is_one_id(style, tmp_path):
    assert spellings(write(tmp_path, **STYLES[style]), "a<|im_start|>").count("<|im_start|>") == 1


def test_a_vocabulary_and_merges_give_ids(tmp_path):
    text = write(tmp_path, byte_level(), "qwen2", is_split=True)
    assert spellings(text, "the sky 12.\n<|endoftext|>") == ["the", "Ġsky", "Ġ", "1", "2", ".Ċ", "<|endoftext|>"]


def test_a_byte_level_vocabulary_keeps_its_spaces_when_the_config_names_llama(tmp_path):
    assert spellings(write(tmp_path, byte_level(), **LLAMA), "the sky") == ["the", "Ġsky"]


def test_a_token_of_tokenizer_json_stays_when_the_configs_list_lacks_it(tmp_path):
    spec = byte_level(*TURNS)
    text = write(tmp_path, spec, "qwen2", added_tokens_decoder={})
    assert text.encode("<|im_end|>", 9) == [spec["added_tokens"][-1]["id"]]


@pytest.mark.parametrize("spec", [byte_level(has_bos=True), sentencepiece(), sentencepiece(normalized=True)])
def test_a_string_that_starts_with_the_bos_gets_no_second(spec, tmp_path):
    text = write(tmp_path, spec)
    (bos, *_), prompts = text.encode("the", 9), ("the", "<s>", "<s>the", "<s> <s>the", "the <s>")
    assert [text.encode(prompt, 99).count(bos) for prompt in prompts] == [1, 1, 1, 2, 2]


def test_a_tokenizer_that_adds_no_bos_keeps_those_of_the_string(tmp_path):
    assert spellings(write(tmp_path, byte_level(), **ENDS), "<s><s>") == ["<s>", "<s>"]


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.model.v3", "tekken.json", "vocab.json"])
def test_another_form_is_refused_by_name(name, tmp_path):
    with pytest.raises(ValueError, match=f"only as {name}, which nvfp4.llm does not read"):
        write(tmp_path, None, "qwen2", {name: "{}"}).encode("the", 9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eos_token": 5}, "eos_token in tokenizer_config.json must give a token"),
        ({"added_tokens_decoder": []}, "added_tokens_decoder in tokenizer_config.json must be a JSON object"),
        ({"added_tokens_decoder": {"x": added("a")}}, "added_tokens_decoder in tokenizer_config.json must be"),
        ({"added_tokens_decoder": {"1": 7}}, "added_tokens_decoder in tokenizer_config.json must give a token"),
        ({"additional_special_tokens": "<a>"}, "additional_special_tokens in tokenizer_config.json must be a list"),
        ({**GPT2, "add_prefix_space": "no"}, "add_prefix_space in tokenizer_config.json must be true or false"),
        ({"tokenizer_class": 5}, "tokenizer_class in tokenizer_config.json must be a string"),
        ({"files": {"added_tokens.json": {"<a>": "1"}}}, "<a> in added_tokens.json must be an integer"),
        ({"spec": {"model": 5}}, "tokenizer.json or vocab.json of"),
        ({"spec": byte_level() | {"decoder": {"type": "none"}}}, "tokenizer.json or vocab.json of"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_bad_setting_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        write(tmp_path, **{"spec": byte_level()} | changes).encode("the", 9)
