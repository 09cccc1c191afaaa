"""Merges a checkpoint's tokenizer files into one tokenizer.json that encodes as transformers 5's AutoTokenizer does.

In transformers, the class that tokenizer_config.json names keeps only the vocabulary, the merges and the post-processor
of tokenizer.json, and supplies the rest itself. tokenizer_config.json, special_tokens_map.json and added_tokens.json
can each add tokens.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..._checkpoint.folder import find_file
from ..._checkpoint.headers import refuse_lfs_pointer
from ..._checkpoint.json_files import read_json
from .._settings import Settings
from .tiktoken_file import bpe_model

Json = dict[str, Any]

CONFIG = "tokenizer_config.json"
# Qwen4's main tokenizer files are for its own Python code. It keeps those for other engines in this subfolder.
OTHER_FILES = "tokenizer-compat"
_SUPPLY_IT = "Pass tokenizer= or --tokenizer, with a folder or a name on the hub that has a tokenizer.json"
_MOST_TEXT_BYTES = 100_000_000
_FILE_PATTERNS = "tokenizer*", "vocab*", "merges.txt", "*.model", "tekken.json", "*.tiktoken"
# Tokens that are new to the vocabulary get their ids in this order.
_ROLES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 keeps combining marks with their letters.
_QWEN3_5_WORDS = _QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


class TokenizerFiles(NamedTuple):
    spec: Json  # This has the format of tokenizer.json.
    named_tokens: dict[str, str]  # This maps a role, such as "eos_token", to its token.
    splits_special_tokens: bool


def has_tokenizer(folder: Path) -> bool:
    """Returns whether the folder has any tokenizer file, even of a format that is refused."""
    return bool(_tokenizer_files(folder))


def read_text(path: Path) -> str:
    if (size := path.stat().st_size) > _MOST_TEXT_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit for a text file is {_MOST_TEXT_BYTES:,}")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error})") from None
    refuse_lfs_pointer(path, text[:100].encode())
    return text


def read_tokenizer_files(folder: Path, model_config: Json) -> TokenizerFiles:
    if not find_file(folder, "tokenizer.json") and (folder / OTHER_FILES / "tokenizer.json").is_file():
        folder /= OTHER_FILES
    settings = read_json(path) if (path := find_file(folder, CONFIG)) else {}
    if "added_tokens_decoder" not in settings and (path := find_file(folder, "special_tokens_map.json")):
        settings |= read_json(path)
    config = Settings(settings, CONFIG)

    path = find_file(folder, "tokenizer.json")
    rebuild = _CLASSES.get(_class_name(config, model_config))
    if not path and (ranks := sorted(folder.glob("*.tiktoken"))) and not find_file(folder, "vocab.json"):
        spec, rebuild = _from_tiktoken(ranks, config, model_config), None
    else:
        spec = read_json(path) if path else _vocabulary_and_merges(folder, rebuild)
    if rebuild and _suits(rebuild, spec):
        model = {"type": "BPE", "vocab": spec["model"]["vocab"], "merges": spec["model"]["merges"]}
        parts = rebuild.parts(config)
        spec |= parts | {"model": model | parts.get("model", {})}
        config = Settings(rebuild.default_tokens | settings, CONFIG)  # A null in the settings removes a default.

    named, unnamed = _special_tokens(config)
    tokens = _added_tokens(folder, spec, config, named, unnamed)
    if rebuild in (_QWEN, _QWEN3_5):  # These classes reset the flags of their special tokens.
        tokens |= {each["content"]: _token(each["content"], CONFIG) for each in (*named.values(), *unnamed)}
    spec |= {"added_tokens": _numbered(tokens, spec["model"]["vocab"]), "truncation": None, "padding": None}
    names = {role: token["content"] for role, token in named.items()}
    if not path:  # If there is a tokenizer.json, its post-processor is used, whatever add_bos_token says.
        spec["post_processor"] = _post_processor(config, names, spec["added_tokens"])
    return TokenizerFiles(spec, names, config.flag("split_special_tokens"))


def _tokenizer_files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if any(map(Path(path.name.lower()).match, _FILE_PATTERNS)))


def _from_tiktoken(paths: list[Path], config: Settings, model_config: Json) -> Json:
    """Returns a tokenizer.json for a tiktoken file.

    That file has neither the special tokens nor the pattern that splits text into words. The first come from the other
    files, and the second is known only for Qwen4.
    """
    path, *others = paths
    if others:
        raise ValueError(f"{path.parent} has both {path.name} and {others[0].name}. {_SUPPLY_IT}")

    def lacking(part: str) -> ValueError:
        return ValueError(
            f"{path.parent} has its tokenizer only as {path.name}, and its {part} only in its Python, which is never "
            f"run. {_SUPPLY_IT}"
        )

    if not str(model_config.get("model_type")).startswith("qwen4"):
        raise lacking("pattern for words")
    listed = Settings(config.get("added_tokens_decoder", {}), f"added_tokens_decoder in {CONFIG}")
    special = {_token(each, listed.source)["content"]: at for at, each in listed.items()}
    if not (special := special or dict(Settings.read(path.parent, "added_tokens.json"))):
        raise lacking("special tokens")
    model = bpe_model(read_text(path), str(path))
    if not all(str(at).isdecimal() and int(at) >= len(model["vocab"]) for at in special.values()):
        raise ValueError(f"the added tokens of {path.parent} must have ids after the last of {path.name}")
    # In the vocabulary, they keep their ids even if those have gaps.
    model["vocab"] |= {content: int(at) for content, at in special.items()}
    return {"version": "1.0", "model": model, **_QWEN3_5.parts(config)}


def _vocabulary_and_merges(folder: Path, rebuild: "_TokenizerClass | None") -> Json:
    vocabulary, merges = find_file(folder, "vocab.json"), find_file(folder, "merges.txt")
    if vocabulary and merges and rebuild and rebuild.is_byte_level:
        lines = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
        model = {"type": "BPE", "vocab": read_json(vocabulary), "merges": lines}
        return {"version": "1.0", "model": model, "decoder": _byte_level()}
    if files := [name for name in _tokenizer_files(folder) if name != CONFIG]:
        raise ValueError(
            f"{folder} has its tokenizer only as {', '.join(files)}, which nvfp4.llm does not read. It reads "
            "tokenizer.json, which transformers' save_pretrained writes, or vocab.json with merges.txt for a "
            "tokenizer_class of Qwen2Tokenizer or GPT2Tokenizer. " + _SUPPLY_IT
        )
    raise ValueError(f"{folder} has no tokenizer.json, so a prompt must be token ids")


# The tokenizer classes


class _TokenizerClass(NamedTuple):
    parts: Callable[[Settings], Json]  # This returns the parts that replace those of tokenizer.json.
    is_byte_level: bool
    default_tokens: dict[str, str]


def _byte_level(add_prefix_space: bool = False, use_regex: bool = True) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def _gpt2_parts(config: Settings) -> Json:
    return {"normalizer": None, "pre_tokenizer": _byte_level(config.flag("add_prefix_space")), "decoder": _byte_level()}


def _qwen_parts(config: Settings, pattern: str = _QWEN_WORDS) -> Json:
    words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [words, _byte_level(config.flag("add_prefix_space"), use_regex=False)]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return {"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer, "decoder": _byte_level()}


def _llama_parts(config: Settings) -> Json:
    has_prefix = config.flag("add_prefix_space", True)
    scheme = "never" if not has_prefix else "always" if config.flag("legacy") else "first"
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1 if has_prefix else 0, "stop": 0},
    ]
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "model": {"fuse_unk": True, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": steps},
    }


_QWEN = _TokenizerClass(_qwen_parts, True, dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"))
_QWEN3_5 = _QWEN._replace(parts=lambda config: _qwen_parts(config, _QWEN3_5_WORDS))
_CLASSES = {
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN3_5,
    "GPT2Tokenizer": _TokenizerClass(
        _gpt2_parts, True, dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    ),
    "LlamaTokenizer": _TokenizerClass(
        _llama_parts, False, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    ),
}
# Many checkpoints of these families name the wrong class, so transformers ignores the name that they give.
_FORCED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "mistral3", "llava", "llava_next", "smolvlm"), ""),
}


def _class_name(config: Settings, model_config: Json) -> str:
    family = str(model_config.get("model_type"))
    usual = "Qwen2Tokenizer" if family.startswith(("qwen", "internvl")) else ""
    usual = "Qwen3_5Tokenizer" if family.startswith("qwen4") else usual
    name = config.get("tokenizer_class") or model_config.get("tokenizer_class") or usual
    if not isinstance(name, str):
        raise config.invalid("tokenizer_class", "a string", name)
    return _FORCED_CLASSES.get(family, name.removesuffix("Fast"))


def _suits(rebuild: _TokenizerClass, spec: Json) -> bool:
    """Returns whether a tokenizer class suits the vocabulary in `spec`.

    Some checkpoints name LlamaTokenizer for a byte-level vocabulary, with which it would drop every space.
    """
    is_byte_level = '"ByteLevel"' in json.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
    return "merges" in spec["model"] and is_byte_level == rebuild.is_byte_level


# Added tokens


def _token(value: Any, source: str, *, special: bool = True) -> Json:
    """Returns a token as an entry of tokenizer.json's "added_tokens", without its id."""
    given = {"content": value} if isinstance(value, str) else value
    if not (isinstance(given, dict) and isinstance(given.get("content"), str)):
        raise ValueError(f'{source} must give a token as a string, or an object with a "content", got {value!r:.100}')
    flags = Settings(given, f"a token of {source}")
    special = flags.flag("special", special)
    matching = {name: flags.flag(name) for name in ("single_word", "lstrip", "rstrip")}
    normalized = flags.flag("normalized", not special)
    return {"content": given["content"], **matching, "normalized": normalized, "special": special}


def _special_tokens(config: Settings) -> tuple[dict[str, Json], list[Json]]:
    """Returns the special tokens that have a role, such as "eos_token", by role, and a list of the others."""
    key = "extra_special_tokens" if config.get("extra_special_tokens") else "additional_special_tokens"
    extra = config.get(key, [])
    if not isinstance(extra, list | dict):
        raise config.invalid(key, "a list of tokens", extra)
    named = {role: config[role] for role in _ROLES if role in config}
    named |= {role: each for role, each in config.items() if role.endswith("_token") and isinstance(each, str | dict)}
    named |= extra if isinstance(extra, dict) else {}
    return (
        {role: _token(each, f"{role} in {CONFIG}") | {"special": True} for role, each in named.items()},
        [_token(each, f"{key} in {CONFIG}") for each in extra] if isinstance(extra, list) else [],
    )


def _added_tokens(
    folder: Path, spec: Json, config: Settings, named: dict[str, Json], unnamed: list[Json]
) -> dict[str, Json]:
    """Returns the added tokens of all the files, keyed by their text, in the order in which they get ids."""
    in_spec = {each["id"]: _token(each, "tokenizer.json") for each in spec.get("added_tokens") or ()}
    special, roles = [*named.values(), *unnamed], {each["content"] for each in named.values()}
    if "added_tokens_decoder" in config:
        listed = Settings(config["added_tokens_decoder"], f"added_tokens_decoder in {CONFIG}")
        if not all(map(str.isdecimal, listed)):
            raise config.invalid("added_tokens_decoder", "an object whose keys are ids", list(listed))
        declared = {int(at): _token(each, listed.source, special=False) for at, each in listed.items()}
    else:
        listed, contents = Settings.read(folder, "added_tokens.json"), {each["content"] for each in special}
        declared = {listed.count(it, least=0): _token(it, listed.source, special=it in contents) for it in listed}
        declared |= in_spec

    tokens = {each["content"]: each for _, each in sorted(in_spec.items())}
    tokens |= {each["content"]: each for _, each in sorted(declared.items())}
    for each in special:
        tokens.setdefault(each["content"], each)
    return {text: each | {"special": each["special"] or text in roles} for text, each in tokens.items()}


def _numbered(tokens: dict[str, Json], vocabulary: Any) -> list[Json]:
    """Returns the tokens with their ids.

    The tokenizers package numbers new tokens consecutively, whatever ids the files declare, so this does too.
    """
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: at for at, (piece, _) in enumerate(vocabulary)}
    new = {text: at for at, text in enumerate((text for text in tokens if text and text not in ids), len(ids))}
    return [{"id": ids[text] if text in ids else new[text], **each} for text, each in tokens.items() if text]


def _post_processor(config: Settings, names: dict[str, str], added_tokens: list[Json]) -> Json:
    ids = {each["content"]: each["id"] for each in added_tokens}
    ends = {role: names[role] for role in ("bos_token", "eos_token") if config.flag(f"add_{role}") and role in names}
    start = [{"SpecialToken": {"id": "bos_token", "type_id": 0}}] if "bos_token" in ends else []
    end = [{"SpecialToken": {"id": "eos_token", "type_id": 0}}] if "eos_token" in ends else []
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*start, first, *end],
        "pair": [*start, first, second, *end],
        "special_tokens": {role: {"id": role, "ids": [ids[text]], "tokens": [text]} for role, text in ends.items()},
    }
