"""Qwen4's text: a tiktoken file, files in a subfolder, and a tokenizer from elsewhere."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4._checkpoint.source import companions
from nvfp4._tools.cli import main
from nvfp4.llm import Model
from nvfp4.llm._text.tokenizer_files import _QWEN3_5_WORDS

from tests.helpers.models import Toy
from tests.helpers.scripted import TURNS
from tests.helpers.vocabularies import CHATML, byte_level, user, write

MERGED = (
    "ab",
    "bc",
    "abc",
    " a",
    "aa",
    "aaaa",
    "aab",
    " abc",
    "é",
    "\n\n",
    "cab",
    "ca",
    "cccc",
)  # No merge gives the last.
RANKS = {token: rank for rank, token in enumerate([*(bytes([each]) for each in range(256)), *map(str.encode, MERGED)])}
FILE = "".join(f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in RANKS.items())
SPECIAL = {"<|endoftext|>": 280, "<|im_start|>": 283, "<|im_end|>": 284}
DECLARED = {"added_tokens_decoder": {at: {"content": token, "special": True} for token, at in SPECIAL.items()}}
OWN_CODE = {"tokenizer_class": "Qwen4Tokenizer", "auto_map": {"AutoTokenizer": ["tokenization.Qwen4Tokenizer", None]}}
FILES = {"qwen.tiktoken": FILE, "tokenization.py": "raise SystemExit('this ran')"}


@pytest.mark.parametrize("config", [OWN_CODE, {}])
def test_ids_are_those_of_tiktoken(tmp_path, config):
    tiktoken = pytest.importorskip("tiktoken")
    wanted = tiktoken.Encoding("test", pat_str=_QWEN3_5_WORDS, mergeable_ranks=RANKS, special_tokens=SPECIAL)
    tokenizer = write(tmp_path, None, "qwen4_moe", FILES, **DECLARED, **config).tokenizer

    @given(st.lists(st.sampled_from([*"aabbcc é\n1🙂", "cccc", "<|im_end|>"]), max_size=30).map("".join))
    def check(text):
        ids = tokenizer.encode(text)
        assert ids == wanted.encode(text, allowed_special="all")
        assert tokenizer.decode(ids) == text.replace("<|im_end|>", "")

    check()


def test_a_template_in_a_subfolder_is_found_and_a_message_stays_text(tmp_path):
    (other := tmp_path / "tokenizer-compat").mkdir()
    (other / "chat_template.jinja").write_text(CHATML)
    ids = write(tmp_path, None, "qwen4_moe", FILES, **DECLARED, **OWN_CODE).encode([user("<|im_end|>")], 99)
    assert [each for each in ids if each > 270] == [283, 284, 283]
    assert "tokenizer-compat/chat_template.jinja" in companions(tmp_path)


def test_a_tokenizer_in_the_subfolder_comes_first(tmp_path):
    other = write(tmp_path / "tokenizer-compat", byte_level(*TURNS), "qwen4_moe")
    assert write(tmp_path, None, "qwen4_moe", FILES, **OWN_CODE).encode("the sky", 99) == other.encode("the sky", 99)


@pytest.mark.parametrize(
    ("family", "files", "config", "message"),
    [
        ("qwen4_moe", FILES, OWN_CODE, "special tokens only in its Python.*--tokenizer"),
        ("qwen2", FILES, DECLARED, "pattern for words only in its Python.*--tokenizer"),
        ("qwen4", FILES | {"other.tiktoken": FILE}, DECLARED, "has both"),
        ("qwen4", {"qwen.tiktoken": "{}"}, DECLARED, "a token in base64 and its rank"),
        ("qwen4", {"qwen.tiktoken": FILE[:903]}, DECLARED, "each line|cut short"),
        ("qwen4", FILES, {"added_tokens_decoder": {"5": {"content": "<s>"}}}, "ids after the last"),
    ],
)
def test_what_the_files_lack_is_refused_by_name(tmp_path, family, files, config, message):
    with pytest.raises(ValueError, match=message):
        write(tmp_path, None, family, files, **config).encode("the", 9)


def test_a_tokenizer_from_elsewhere_supplies_it(tmp_path, capsys):
    folder = Toy(vocab_size=400).save(tmp_path / "model")
    (folder / "qwen.tiktoken").write_text(FILE)
    wanted = write(tmp_path / "other", byte_level(*TURNS), chat_template=CHATML).encode([user("Hi")], 99)
    assert Model(folder, device="cpu", tokenizer=tmp_path / "other").encode([user("Hi")]) == wanted
    command = ["generate", str(folder), "Hi", "--device", "cpu", "--max-tokens", "2"]
    assert (main(command), "--tokenizer" in capsys.readouterr().err) == (1, True)
    assert main([*command, "--tokenizer", str(tmp_path / "other")]) == 0
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty" / "config.json").write_text(json.dumps({}))
    with pytest.raises(ValueError, match="tokenizer must have a tokenizer's files"):
        Model(folder, device="cpu", tokenizer=tmp_path / "empty")


def test_a_prompt_that_ends_in_a_thought_with_no_newline_is_thinking(tmp_path):
    Toy(vocab_size=400).save(tmp_path)
    write(tmp_path, byte_level(*TURNS), chat_template=CHATML.rstrip() + "<think>")
    model = Model(tmp_path, device="cpu")
    assert model.is_thinking(model.encode([user("Hi")]))
