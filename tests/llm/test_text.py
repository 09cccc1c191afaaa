"""Tokenizers and chat templates."""

import sys

import pytest

from nvfp4.llm import Model
from nvfp4.llm._sampling import Choice
from nvfp4.llm._text import Text

from tests.helpers.models import Toy, byte_tokenizer, write_tokenizer

CHAT = [{"role": "user", "content": "é<"}]


def texts(folder, ids):
    tokens = list(Text(folder).tokens(Choice(each, -1.0) for each in ids))
    assert [token.id for token in tokens] == list(ids)
    return [token.text for token in tokens]


def test_no_character_is_split(tmp_path):
    ids = byte_tokenizer(tmp_path).encode("aé🙂</s>b", add_special_tokens=False).ids
    assert texts(tmp_path, ids) == ["a", "", "é", "", "", "", "🙂", "", "b"]
    assert texts(tmp_path, ids[:5]) == ["a", "", "é", "", "\ufffd"]


def sentencepiece_tokenizer(folder):
    """It drops the space before the first word, and has tokens for bytes."""
    words = ["▁", "▁the", "▁a", "cat", "é", *(f"<0x{byte:02X}>" for byte in b"\n\xc3\xa9\xe2\x82\xac")]
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    steps = [
        spaces,
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return write_tokenizer(folder, words, decoder={"type": "Sequence", "decoders": steps})


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_the_texts_of_any_ids_join_to_what_the_tokenizer_decodes(make, tmp_path, rng):
    tokenizer = make(tmp_path)
    for _ in range(300):
        ids = rng.integers(tokenizer.get_vocab_size() + 1, size=rng.integers(30)).tolist()  # a model's may be larger
        assert "".join(texts(tmp_path, ids)) == tokenizer.decode(ids)


def test_a_string_and_a_chat_are_the_same_as_their_ids(device, tmp_path):
    folder = Toy(vocab_size=260).save(tmp_path)
    tokenizer = byte_tokenizer(folder, chat_template="{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    model = Model(folder, device=device)
    for prompt, text in ("é<", "é<"), (CHAT, "é<</s>"):
        answer = list(model.generate(prompt, max_tokens=30))
        assert answer == list(model.generate(tokenizer.encode(text).ids, max_tokens=30))
        assert "".join(token.text for token in answer) == tokenizer.decode([token.id for token in answer]) != ""


def test_ids_need_no_tokenizer_package(tmp_path, monkeypatch):
    byte_tokenizer(Toy(vocab_size=260).save(tmp_path))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    model = Model(tmp_path, device="cpu")
    assert [token.text for token in model.generate([1], max_tokens=2)] == ["", ""]
    with pytest.raises(ValueError, match="pip install tokenizers"):
        model.generate("text")


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% if tools is not none %}tools{% endif %}
    {% break %}
{% endfor %}
{% if add_generation_prompt %}{{ strftime_now("%%") }}{% endif %}"""


@pytest.mark.parametrize("place", ["config", "list", "file"])
def test_a_template_renders_as_in_transformers(place, tmp_path):
    transformers = pytest.importorskip("transformers")
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    byte_tokenizer(tmp_path, chat_template={"config": TEMPLATE, "list": named, "file": "no"}[place])
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert Text(tmp_path).encode(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ messages.__class__.__name__ }}", CHAT, "unsafe"),
        ("{{ messages.append(1) }}", CHAT, "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", CHAT, "roles must alternate"),
        ("{% if %}", CHAT, "chat template of .* failed"),
        ("{{ messages }}", [{"role": "user"}], 'a "role" and a "content"'),
    ],
)
def test_a_template_is_sandboxed_and_its_errors_are_clear(template, messages, message, tmp_path):
    byte_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(ValueError, match=message):
        Text(tmp_path).encode(messages)
