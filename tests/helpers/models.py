"""Small language models as checkpoints, and what transformers makes of the same values in float32."""

import json
import re

import numpy as np
import pytest

import nvfp4
from nvfp4._tools.reference.products import Sample
from nvfp4.llm import Model

from tests.helpers import checkpoint_files as files
from tests.helpers.answers import ids_of, logprob_errors
from tests.helpers.products import BFLOAT16

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = {
    "model_type": "llama",
    "vocab_size": 211,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
}
MOE = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
    "linear_conv_kernel_dim": 4,
}
HYBRID_MOE = HYBRID | MOE | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 48}
# Layers that take several laps of the resident kernel's rings, and more bands than there are SMs, with ragged ends.
WIDE = BASE | {"hidden_size": 2320, "intermediate_size": 9488, "num_attention_heads": 20, "head_dim": 128}
WIDE_EXPERTS = WIDE | MOE | {"num_experts": 140, "num_experts_per_tok": 5, "moe_intermediate_size": 528}
WIDE_HYBRID = WIDE | HYBRID_MOE | {"linear_num_value_heads": 6, "linear_key_head_dim": 128, "num_experts": 290}
# As compressed-tensors records a rotation of one layer's input. No tensor shows it.
_ROTATED = {"config_groups": {"u": {"apply": [{"targets": ["re:.*1.self_attn.o_proj"], "location": "input"}]}}}
ROTATION = {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": _ROTATED}}
PROJECTIONS = r"_proj(_qkv|_z)?\.weight"


def delta_net_shapes(config):
    heads, width = config["linear_num_value_heads"], config["hidden_size"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    rows = {"qkv": channels, "z": values, "b": heads, "a": heads}
    return {f"in_proj_{name}.weight": (count, width) for name, count in rows.items()} | {
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (width, values),
    }


def shapes(config):
    """Of each tensor, by its name in a checkpoint."""
    width, size, family = config["hidden_size"], config["head_dim"], config["model_type"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    found = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        found["lm_head.weight"] = config["vocab_size"], width

    def add(module, biased, **layers):
        for name, shape in layers.items():
            found[f"{module}.{name}.weight"] = shape
            found.update({f"{module}.{name}.bias": shape[:1]} if biased else {})

    def add_mlp(module, hidden):
        add(
            module,
            config.get("mlp_bias"),
            gate_proj=(hidden, width),
            up_proj=(hidden, width),
            down_proj=(width, hidden),
        )

    for at in range(config["num_hidden_layers"]):
        block, biased = f"model.layers.{at}", config.get("attention_bias")
        attention = f"{block}.self_attn"
        add(block, False, input_layernorm=(width,), post_attention_layernorm=(width,))
        if config.get("layer_types", {at: None})[at] == "linear_attention":
            found |= {f"{block}.linear_attn.{name}": shape for name, shape in delta_net_shapes(config).items()}
        else:
            q_proj = (1 + family.startswith("qwen3_5")) * queries, width
            add(attention, biased or family == "qwen2", q_proj=q_proj, k_proj=(keys, width), v_proj=(keys, width))
            add(attention, biased, o_proj=(width, queries))
            if family.startswith("qwen3"):
                add(attention, False, q_norm=(size,), k_norm=(size,))
        if shared := config.get("shared_expert_intermediate_size"):
            add(f"{block}.mlp", False, shared_expert_gate=(1, width))
            add_mlp(f"{block}.mlp.shared_expert", shared)
        is_dense = at in config.get("mlp_only_layers", ()) or (at + 1) % config.get("decoder_sparse_step", 1)
        experts = 0 if is_dense else config.get("num_experts") or config.get("num_local_experts", 0)
        if not experts:
            add_mlp(f"{block}.mlp", config["intermediate_size"])
            continue
        add(f"{block}.mlp", False, gate=(experts, width))
        for expert in range(experts):
            add_mlp(f"{block}.mlp.experts.{expert}", config["moe_intermediate_size"])
    return found


class Toy:
    """`values` maps each tensor's name to an array, or to a Sample if its name matches `quantised`."""

    def __init__(self, quantised=PROJECTIONS, dtype=BFLOAT16, **config):
        self.config, self.values, rng = BASE | config, {}, np.random.default_rng(1)
        for name, shape in shapes(self.config).items():
            if name.endswith("dt_bias"):  # so that heads forget within a few tokens, or over a thousand
                values = np.linspace(-8, -1, *shape)
            elif len(shape) == 1:
                is_offset = "qwen3_5" in self.config["model_type"] and "linear_attn" not in name
                values = rng.normal(0 if name.endswith("bias") or is_offset else 1, 0.3, shape)
            else:  # attention is sharp, so that a wrong position shows
                values = rng.standard_normal(shape) * (1.5 if re.search("[qk]_proj", name) else 1) / np.sqrt(shape[-1])
            self.values[name] = values.astype(dtype)
            if re.search(quantised, name) and shape[-1] % 16 == 0:
                w = nvfp4.quantize(self.values[name])
                self.values[name] = Sample(w.codes, w.scales, w.global_scale)

    def save(self, folder, producer="modelopt", **generation):
        tensors, metadata = {}, {}
        for name, value in self.values.items():
            layer = name.removesuffix(".weight")
            if not isinstance(value, Sample):
                tensors[name] = value
            elif producer == "mlx":
                tensors |= files.mlx(layer, value)
                metadata["format"] = "mlx"
            else:
                parts, marks = files.written_by(producer, layer, value)
                tensors, metadata = tensors | parts, metadata | (marks or {})
        return self.write(folder, tensors, metadata, **generation)

    def write(self, folder, tensors, metadata=None, **generation):
        folder.mkdir(exist_ok=True)
        files.save(folder / "model.safetensors", tensors, metadata)
        (folder / "config.json").write_text(json.dumps(self.config))
        if any(name.endswith("weight_scale_2") for name in tensors):  # whose layout only a config can tell
            (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
        if generation:
            (folder / "generation_config.json").write_text(json.dumps(generation))
        return folder

    def logits(self, ids):
        dense = {name: each.values() if isinstance(each, Sample) else each for name, each in self.values.items()}
        return transformers_logits(self.config, dense, ids)


class MixedToy(Toy):
    """`kinds` maps patterns to kinds of FP8, for the layers that are not NVFP4. The first that matches counts."""

    BLOCK = 64, 32  # of which the last are short

    def __init__(self, kinds, quantised="nothing", **config):
        super().__init__(quantised, **config)
        self.fp8, self.kinds = {}, {}
        for name, values in self.values.items():
            kind = next((kind for pattern, kind in kinds.items() if re.search(pattern, name)), None)
            if kind and not isinstance(values, Sample) and values.ndim == 2:
                layer = name.removesuffix(".weight")
                tensors, self.values[name] = files.fp8(layer, values, kind, self.BLOCK)
                self.fp8, self.kinds[layer] = self.fp8 | tensors, kind
        self.widened = [
            name
            for name, kind in self.kinds.items()
            if kind not in ("tensor", "row") or self.values[f"{name}.weight"].shape[1] % 16
        ]

    def write(self, folder, tensors, metadata=None, **generation):
        rest = {name: values for name, values in tensors.items() if name not in self.fp8}
        super().write(folder, rest | self.fp8, metadata, **generation)
        record = {"quant_method": "fp8", "weight_block_size": self.BLOCK}
        (folder / "config.json").write_text(json.dumps(self.config | {"quantization_config": record}))
        return folder


def with_logits(logits, folder, device, **generation):
    """A model that expects the same after every token: its blocks add nothing, and its embedding has one row."""
    toy = Toy(
        quantised=r"q_proj\.weight", dtype=np.float32, vocab_size=len(logits), hidden_size=16, num_hidden_layers=1
    )
    toy.config["rms_norm_eps"] = 1e-12
    for name, values in toy.values.items():
        if "q_proj" not in name:
            values[:] = "embed" in name or name == "model.norm.weight"
    toy.values["lm_head.weight"][:, 0] = logits
    model = Model(toy.save(folder, **generation), device=device)
    np.testing.assert_allclose(model.logits([0])[0], logits, rtol=2**-15)
    return model


def dequantized(layers):
    """Every tensor of a loaded checkpoint, as transformers names and lays it out."""
    tensors = dict(layers.tensors)
    for name, layer in layers.items():
        values = layer.weight.dequantize()
        tensors |= {f"{name}.weight": values} if values.ndim == 2 else {name: values.swapaxes(1, 2)}
        tensors |= {} if layer.bias is None else {name + (".bias" if values.ndim == 2 else "_bias"): layer.bias}
    return tensors


def stack_experts(tensors, names=None):
    """Joins each expert's layers into the stacks that transformers holds: those in `names`, or else all."""
    if names is None:
        modules = {name.partition(".experts.0.")[0] for name in tensors if ".experts.0." in name}
        names = [f"{module}.experts.{leaf}" for module in modules for leaf in ("gate_up_proj", "down_proj")]
    for name in names:
        module, _, leaf = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        count = sum(each.startswith(f"{module}.") and each.endswith(f".{parts[0]}.weight") for each in tensors)
        experts = [[tensors.pop(f"{module}.{at}.{part}.weight") for part in parts] for at in range(count)]
        tensors[name] = np.stack([np.concatenate(layers) for layers in experts])
    return tensors


def with_stacks(tensors, *, transposed=False):
    """The tensors with their experts in stacks, as Qwen3.6's are published, or transposed as Qwen3-VL's are.

    The scales of FP8 experts are stacked too.
    """
    tensors = dict(tensors)
    for module in {name.partition(".experts.0.")[0] + ".experts" for name in tensors if ".experts.0." in name}:
        count = sum(bool(re.fullmatch(rf"{module}\.\d+\.up_proj\.weight", name)) for name in tensors)
        for stack, layers in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            for part, suffix in {
                "weight": "",
                "weight_scale": "_weight_scale",
                "weight_scale_inv": "_scale_inv",
            }.items():
                if f"{module}.0.{layers[0]}_proj.{part}" in tensors:
                    each = [
                        [tensors.pop(f"{module}.{at}.{name}_proj.{part}") for name in layers] for at in range(count)
                    ]
                    values = np.stack([np.concatenate(rows) for rows in each])
                    tensors[f"{module}.{stack}{suffix}"] = values.swapaxes(1, 2) if transposed else values
    return tensors


def with_mtp(toy):
    """Gives a hybrid toy an MTP head, whose block is a copy of its last."""
    width = toy.config["hidden_size"]
    block = {
        name.replace("model.layers.1", "mtp.layers.0"): each for name, each in toy.values.items() if "layers.1" in name
    }
    norms = {
        f"mtp.{name}.weight": toy.values["model.norm.weight"]
        for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    toy.values |= block | norms | {"mtp.fc.weight": np.eye(width, 2 * width, dtype=np.float32)}
    return toy


def transformers_logits(config, dense, ids):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers", minversion="5")
    arrays = stack_experts({name: np.asarray(values).astype(np.float32) for name, values in dense.items()})
    state = {name: torch.from_numpy(values) for name, values in arrays.items()}
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32, attn_implementation="eager")
    model.load_state_dict(state)
    with torch.no_grad():
        return model.eval()(torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def random_ids(count, vocabulary=BASE["vocab_size"]):
    return np.random.default_rng(count).integers(vocabulary, size=count).tolist()


def assert_close(errors, device):
    """The CPU rounds nothing to 16 bits. A GPU does, which can tip a router's choice for a few tokens."""
    median, high = np.percentile(errors, (50, 90))
    assert (median <= 0.02 and high <= 0.06) if device != "cpu" else errors.max() <= 1e-3, (median, high, errors.max())


def relative_errors(got, wanted):
    return np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)


def assert_logits(model, ids, wanted):
    got = model.logits(ids)
    assert (got.shape, got.dtype) == (wanted.shape, np.float32)
    assert_close(relative_errors(got, wanted), model.device)


def assert_runs_as(model, reference, prompt, count=24):
    """Both ways through the model: one token at a time after a prompt, and all at once."""
    answer = list(model.generate(prompt, max_tokens=count, temperature=1, seed=0, stop_ids=()))
    ids = [*prompt, *ids_of(answer)]
    assert len(answer) == count
    wanted = reference(ids)
    assert_logits(model, ids, wanted)
    errors = logprob_errors([token.logprob for token in answer], ids[len(prompt) :], wanted[len(prompt) - 1 : -1])
    assert_close(errors, model.device)
