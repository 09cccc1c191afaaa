"""Small tokenizers in the styles that checkpoints have, as files."""

import json

import pytest

from nvfp4.llm._text.text import Text

WORDS = "the sky is blue Hi system user assistant 12 345 é 's x\u0321".split()  # noqa: SIM905
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
BYTE_LETTERS = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def added(content, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, **plain, "special": True, **flags}


def _bpe(letters, words, **options):
    """Each word is merged from its left."""
    merges = list(dict.fromkeys((word[:at], word[at]) for word in words for at in range(1, len(word))))
    pieces = dict.fromkeys([*letters, *"".join(words), *map("".join, merges)])
    return {"type": "BPE", "vocab": {each: at for at, each in enumerate(pieces)}, "merges": merges, **options}


def _spec(model, tokens, has_bos, **parts):
    ids = dict(model["vocab"])
    entries = [{"id": ids.setdefault(each["content"], len(ids)), **each} for each in tokens]
    text = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    bos = {"type": "TemplateProcessing", "single": text, "pair": [*text, {"Sequence": {"id": "B", "type_id": 1}}]}
    bos["special_tokens"] = {"<s>": {"id": "<s>", "ids": [ids["<s>"]], "tokens": ["<s>"]}}
    return {
        "version": "1.0",
        "model": model,
        "added_tokens": entries,
        "post_processor": bos if has_bos else None,
    } | parts


def byte_level(*tokens, has_bos=False):
    """It splits digits apart, which Qwen2Tokenizer does too and GPT2Tokenizer does not."""
    words = [each.encode().decode("latin-1") for each in WORDS]
    model = _bpe(BYTE_LETTERS, [*(f"Ġ{each}" for each in words), *words, "ĠĠ", "ĊĊ", ".Ċ"])
    steps = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]}
    tokens = [added("<|endoftext|>"), added("<s>"), added("</s>"), *tokens]
    return _spec(model, tokens, has_bos, pre_tokenizer=steps, decoder=BYTE_LEVEL)


def sentencepiece(*tokens, scheme=None, normalized=False):
    """With no `scheme` it is of the old kind, whose normaliser adds the spaces. Its merges can spell </s>."""
    letters = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [*(f"▁{each}" for each in WORDS), *WORDS, "▁▁", "</s>"]
    model = _bpe(letters, words, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    old = {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}}
    new = {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    tokens = [*(added(each, normalized=normalized) for each in letters[:3]), *tokens]
    return _spec(model, tokens, True, decoder={"type": "Sequence", "decoders": steps}, **(new if scheme else old))


def write(folder, spec, family="llama", files=None, *, is_split=False, **config):
    """`is_split` writes vocab.json and merges.txt in place of tokenizer.json. Returns it as the decoder reads it."""
    pytest.importorskip("tokenizers")
    folder.mkdir(exist_ok=True)
    files = {"tokenizer_config.json": config, **(files or {})}
    if not (folder / "config.json").exists():
        files["config.json"] = {"model_type": family}
    if is_split:
        merges = "".join(f"{left} {right}\n" for left, right in spec["model"]["merges"])
        files |= {"vocab.json": spec["model"]["vocab"], "merges.txt": f"#version: 0.2\n{merges}"}
    elif spec:
        files["tokenizer.json"] = spec
    for name, contents in files.items():
        (folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents), encoding="utf-8")
    return Text(folder, {"model_type": family})


def byte_tokenizer(folder, **config):
    """One token for each byte, then <s>, which it puts before a text, and </s>. Returns it as `tokenizers` reads it."""
    tokenizers = pytest.importorskip("tokenizers")
    spec = _spec(
        _bpe(BYTE_LETTERS, []), [added("<s>"), added("</s>")], True, pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL
    )
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config}))
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def spellings(text, prompt):
    return [text.tokenizer.spelling(each) for each in text.encode(prompt, 10**6)]


def user(content):
    return {"role": "user", "content": content}


def tokens_of(text, prompt, choices, stop=()):
    """As an answer gives them, taking each choice only when it needs to."""
    writer, tokens = text.writer(prompt, stop), []
    for choice in choices:
        writer.write(choice, tokens.append)
        yield from tokens
        tokens.clear()
        if writer.has_stopped:
            break
    writer.finish(tokens.append)
    yield from tokens
