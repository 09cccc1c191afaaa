"""Nemotron-H. A block is one norm and one mixer, which is Mamba-2, experts, attention without RoPE, or an MLP."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..._core.formats import BFLOAT16
from .._cache.spec import RecurrentState
from .._program import NO_WINDOW, Buffer, Linear, Mamba2, Operation, Program, RmsNorm
from .._rope import no_rope
from .._settings import Settings, Unsupported
from .blocks import LARGEST_RECURRENT_HEAD, MAX_BLOCKS, MOST_TAPS, Blocks, Half
from .experts import MAX_EXPERTS, chosen_experts, experts_hidden, sum_of_experts, take_stack, top_k
from .heads import Heads
from .mtp import MtpLayout, with_usual_mtp_head

DEFAULTS = {
    "num_hidden_layers": 1,  # This is only a placeholder, since the list of blocks gives their number.
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "num_experts_per_tok": 2,
}
EXTRAS = "hidden_act", "n_shared_experts"

_LETTERS = {"mamba": "M", "linear_attention": "M", "moe": "E", "attention": "*", "full_attention": "*", "mlp": "-"}
# Older configs have these names for Mamba's settings, and transformers prefers them.
_OLDER_NAMES = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}
_MTP_PATTERN = "*E"
_NO_LIMITS = [0, math.inf], [0, {"__float__": "Infinity"}]


def nemotron_h(blocks: Blocks) -> Program:
    config = blocks.config
    config.require({"mlp_hidden_act": "relu2", "attention_bias": False, "sliding_window": None})
    pattern = _pattern(config, "", "")
    blocks.count, blocks.epsilon = len(pattern), config.positive("layer_norm_epsilon", 1e-5)
    blocks.embedding_name, blocks.attention_name, blocks.last_norm_name = "embeddings", "mixer", "norm_f"
    heads = Heads(blocks.kv_heads, blocks.head_size, no_rope(blocks.head_size))
    makers: dict[str, Callable[[Blocks], Half]] = {"M": _mamba, "E": _experts, "-": _dense_mlp}
    makers["*"] = lambda blocks: lambda at: blocks.attention(at, NO_WINDOW, heads=heads)
    mixers = {letter: makers[letter](blocks) for letter in dict.fromkeys(pattern)}

    def block(at: int) -> Iterator[Operation]:
        letter = (pattern + _MTP_PATTERN)[at]
        yield blocks.norm(f"{blocks.block(at)}.norm")
        yield from (mixers.get(letter) or makers[letter](blocks))(at)  # Only an MTP head may have a new kind.

    return with_usual_mtp_head(blocks.program(block), blocks, _MTP, block)


def _pattern(config: Settings, prefix: str, default: str) -> str:
    """Returns a letter for each block of the model, or with a `prefix` of its MTP head."""
    listed, spelled = f"{prefix}layers_block_type", f"{prefix}hybrid_override_pattern"
    key = next((each for each in (listed, f"{prefix}layer_types") if each in config), spelled)
    kinds = config.get(key, default)
    letters = [_LETTERS.get(str(each)) for each in kinds] if isinstance(kinds, list) else list(str(kinds))
    if not (0 < len(letters) <= MAX_BLOCKS and set(letters) <= set(_LETTERS.values())):
        raise config.refusal(
            key, f"; it runs up to {MAX_BLOCKS:,} blocks of mamba, moe, attention and mlp (M, E, * and -)"
        )
    return "".join(map(str, letters))


def _check_mtp_settings(config: Settings) -> None:
    if config.count("num_nextn_predict_layers", 1, least=0) > 1:
        raise config.refusal("num_nextn_predict_layers")
    if (pattern := _pattern(config, "mtp_", _MTP_PATTERN)) != _MTP_PATTERN:
        raise Unsupported(f"its blocks are {pattern}, and not attention and then experts")


_MTP = MtpLayout(
    embedding_norm="layers.0.enorm",
    state_norm="layers.0.hnorm",
    joiner="layers.0.eh_proj",
    last_norm="layers.1.final_layernorm",
    blocks=len(_MTP_PATTERN),
    check_settings=_check_mtp_settings,
)


def _mamba(blocks: Blocks) -> Half:
    config = blocks.config
    keys = {key: older if older in config else key for key, older in _OLDER_NAMES.items()}
    if config.get("mamba_hidden_act", "silu") not in ("silu", "swish"):
        raise config.refusal("mamba_hidden_act")
    if config.get(keys["time_step_limit"], _NO_LIMITS[0]) not in _NO_LIMITS:
        raise config.refusal(keys["time_step_limit"])
    heads, groups = config.count("mamba_num_heads"), config.count(keys["n_groups"])
    size, state_size = (config.count(key, most=LARGEST_RECURRENT_HEAD) for key in ("mamba_head_dim", "ssm_state_size"))
    if heads % groups or heads // groups * size % 4:
        raise config.refusal(keys["n_groups"], ", since a group must have whole heads, and a multiple of 4 values")
    taps, has_conv_bias = config.count(keys["conv_kernel"], most=MOST_TAPS), config.flag(keys["use_conv_bias"])
    has_bias = config.flag("use_bias")
    inner, keys_width = heads * size, groups * state_size

    # The checkpoint's rows are z, x, B, C and dt, and its convolution's are the middle three.
    z, x, b, c, dt = np.split(np.arange(2 * inner + 2 * keys_width + heads), np.cumsum([inner] * 2 + [keys_width] * 2))
    rows, channels = np.concatenate([c, b, x, z, dt]), np.concatenate([c, b, x]) - inner
    inputs = Buffer("CBxz dt", len(rows), is_transient=True)
    gated, normed = Buffer("gated", inner), Buffer("mixed", inner, BFLOAT16)

    def mixer(at: int) -> Iterator[Operation]:
        module = f"{blocks.block(at)}.mixer"
        w, bias = blocks.layer(f"{module}.in_proj", len(rows), blocks.width, has_bias)
        yield Linear(w.reordered(rows), blocks.normed, inputs, bias=bias and bias.reordered(rows))
        convolution = blocks.checkpoint.take(f"{module}.conv1d", (len(channels), 1, taps))
        bias = blocks.vector(f"{module}.conv1d.bias", len(channels)).reordered(channels) if has_conv_bias else None
        yield Mamba2(
            inputs=inputs,
            out=gated,
            key_heads=groups,
            value_heads=heads,
            key_size=state_size,
            value_size=size,
            convolution=convolution.mapped(lambda values: values[channels, 0].T, (taps, len(channels))),
            convolution_bias=bias,
            rates=blocks.vector(f"{module}.A_log", heads).mapped(np.exp),
            dt_bias=blocks.vector(f"{module}.dt_bias", heads),
            skips=blocks.vector(f"{module}.D", heads),
            cache=RecurrentState(((heads, state_size, size), (taps - 1, len(channels)))),
        )
        yield RmsNorm(gated, blocks.vector(f"{module}.norm", inner), normed, blocks.epsilon, groups=groups)
        w, bias = blocks.layer(f"{module}.out_proj", blocks.width, inner, has_bias)
        yield blocks.output(w, normed, bias)

    return mixer


def _mlp(blocks: Blocks, module: str, inner: int) -> tuple[Linear, Linear]:
    hidden, has_bias = Buffer("hidden", inner, BFLOAT16), blocks.config.flag("mlp_bias")
    up, up_bias = blocks.layer(f"{module}.up_proj", inner, blocks.width, has_bias)
    down, down_bias = blocks.layer(f"{module}.down_proj", blocks.width, inner, has_bias)
    return (
        Linear(up, blocks.normed, hidden, bias=up_bias, activation="relu2"),
        blocks.output(down, hidden, down_bias),
    )


def _dense_mlp(blocks: Blocks) -> Half:
    inner = blocks.config.count("intermediate_size")
    return lambda at: _mlp(blocks, f"{blocks.block(at)}.mixer", inner)


def _experts(blocks: Blocks) -> Half:
    config, width = blocks.config, blocks.width
    # With as many groups chosen as there are, the groups make no difference.
    config.require({"n_shared_experts": 1, "n_group": config.get("topk_group", 1)})
    total = config.count("num_local_experts" if "num_local_experts" in config else "n_routed_experts", most=MAX_EXPERTS)
    chosen, normalize = chosen_experts(config, "num_experts_per_tok", total), config.flag("norm_topk_prob", True)
    inner, shared_inner = map(config.count, ("moe_intermediate_size", "moe_shared_expert_intermediate_size"))
    factor, has_bias = config.positive("routed_scaling_factor", 1), config.flag("mlp_bias")
    choice = top_k(total, chosen, normalize=normalize)
    is_latent = "moe_latent_size" in config
    x = Buffer("latent", config.count("moe_latent_size"), BFLOAT16) if is_latent else blocks.normed
    hidden = experts_hidden(choice, inner)

    def mixer(at: int) -> Iterator[Operation]:
        module, checkpoint = f"{blocks.block(at)}.mixer", blocks.checkpoint
        shared_up, shared_down = _mlp(blocks, f"{module}.shared_experts", shared_inner)
        choice_bias = blocks.vector(f"{module}.gate.e_score_correction_bias", total)
        # In this order the router runs beside the shared expert's first product, and the weights of its second load
        # while the experts are chosen.
        yield from (shared_up, Linear(checkpoint.take(f"{module}.gate", (total, width)), blocks.normed, choice.logits))
        yield choice._replace(
            choice_bias=choice_bias, scales=choice_bias.mapped(lambda each: np.full_like(each, factor))
        )
        yield shared_down
        if is_latent:
            w, bias = blocks.layer(f"{module}.fc1_latent_proj", x.width, width, has_bias)
            yield Linear(w, blocks.normed, x, bias=bias)
        up = take_stack(checkpoint, module, "up_proj", (total, inner, x.width))
        down = take_stack(checkpoint, module, "down_proj", (total, x.width, inner))
        yield Linear(up, x, hidden, experts=choice.experts, activation="relu2")
        yield sum_of_experts(down, choice, hidden, x if is_latent else blocks.residual, adds=not is_latent)
        if is_latent:
            w, bias = blocks.layer(f"{module}.fc2_latent_proj", width, x.width, has_bias)
            yield blocks.output(w, x, bias)

    return mixer
