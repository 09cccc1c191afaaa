"""Finds steps that a layer needs at run time, such as a rotation of x, and that its own tensors do not show."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from .folder import Contents
from .names import Parts
from .records import Record

_STEP = re.compile(r"rotat(e|ion)|hadamard|transform(?!er)|quarot|spinquant|convrot", re.IGNORECASE)
_STEP_TENSOR = re.compile(r"(rotation|hadamard|pre_quant_scale)[^.]*(\.weight)?$", re.IGNORECASE)
# Transforms at these locations are folded into the weights, or act within attention.
_NOT_IN_THE_PRODUCT = ("weight_input", "weight_output", "q_attn", "k_cache")

Step = tuple[str, Collection[str]]  # A step is the reason to skip some layers, and their names.


def find_steps(contents: Contents, groups: dict[str, Parts], records: list[Record]) -> dict[str, str]:
    """Maps the name of each layer that needs such a step to the reason to skip it."""
    steps = [step for record in records for step in recorded_steps(record, groups)]
    accounted_for = {tensor.name for parts in groups.values() for part, tensor in parts.items() if part != "weight"}
    for name in contents.tensors:
        if name not in accounted_for and (match := _STEP_TENSOR.search(name)):
            module = name[: name.rfind(".", 0, match.start()) + 1]
            under = [layer for layer in groups if layer.startswith(module)]
            steps.append((f"it may need the step that {name} holds, which is not applied", under))
    if any(tensor.shard.is_gguf for tensor in contents.tensors.values()):
        for key, value in contents.metadata.items():
            if _STEP.search(key) and value not in ("", "0", "False"):
                steps.append((f"the file records a rotation ({key}), which is not applied", groups))
    return {layer: reason for reason, layers in steps for layer in layers}


def recorded_steps(record: Record, names: Collection[str]) -> Iterator[Step]:
    for key, value in record.at_any_depth:
        if key == "transform_config":
            try:
                yield from list(_transforms(value, record.source, names))
            except (AttributeError, KeyError, TypeError, re.error) as error:
                yield (
                    f"{record.source} has a transform_config, such as a rotation, that is malformed ({error!r})",
                    names,
                )
        elif key == "algo_config":
            for algorithm in value if isinstance(value, list) else [value]:
                if _is_quarks_online_rotation(algorithm):
                    yield f"{record.source} records a rotation at run time (in {key}), which is not applied", names
        elif _STEP.search(key):
            yield f"{record.source} records a rotation ({key}), which is not applied", names


def _is_quarks_online_rotation(algorithm: Any) -> bool:
    """Returns whether this is a Quark rotation of a layer's input, not one in the weights or within attention."""
    if not (isinstance(algorithm, dict) and _STEP.search(str(algorithm.get("name")))):
        return False
    return bool(algorithm.get("r4", True) or algorithm.get("online_r1_rotation"))


def _transforms(config: Any, source: str, names: Collection[str]) -> Iterator[Step]:
    """Yields the steps in a transform_config of compressed-tensors.

    It can save a rotation that several layers share under only one of them, so only the config shows who needs it.
    """
    for group, scheme in config["config_groups"].items():
        for use in scheme["apply"]:
            if use["location"] in _NOT_IN_THE_PRODUCT:
                continue
            what = f"the transform {group} of {source}, a rotation of its {use['location']} which is not applied"
            ignored = {name for pattern in _as_list(use.get("ignore") or []) for name in _select(pattern, names)}
            for pattern in _as_list(use["targets"]):
                # A target can be a class name. The files do not give classes, but every layer here is a kind of Linear.
                chosen = names if pattern.endswith("Linear") else _select(pattern, names)
                if chosen:
                    yield f"it needs {what}", [name for name in chosen if name not in ignored]
                else:
                    yield f"it may need {what}; no stored name matches the target {pattern}", names


def _as_list(patterns: Any) -> list[Any]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _select(pattern: str, names: Collection[str]) -> list[str]:
    """Returns the names that match `pattern`, which is a layer's name, or "re:" and a regular expression."""
    if pattern.startswith("re:"):
        return list(filter(re.compile(pattern[3:]).match, names))
    return [pattern] if pattern in names else []
