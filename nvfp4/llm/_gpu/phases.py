"""Turns a program's body into the phases of ptx/decoder/resident/resident.cu, for any number of tokens.

The kernel fuses and reorders a great deal, so the planner follows every value from where it is made to where it is
used, and refuses whatever it does not wholly recognise.
"""

from dataclasses import dataclass, field

from ..._core.chips import Chip
from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32
from ..._core.sizes import ceil_div, round_up
from .._program import (
    Attention,
    Buffer,
    DeltaNet,
    Embed,
    Linear,
    Operation,
    Program,
    RmsNorm,
    SigmoidGate,
    SiluAndMul,
    TopK,
)
from .._weights import Weight
from .attention import Decode, size_class
from .params import FEW_TOKENS
from .resident_params import BAND_ROWS, CODING_NUMBERS, MOST_CHOSEN, MOST_EXPERTS, MOST_SHAPES, THREADS

_HANDOFF_ALIGNMENT = 128


class Unsuitable(Exception):
    """Why a model runs by launches."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsuitable(reason)


@dataclass(eq=False)
class Phase:
    work: str
    operation: Operation
    kind: str = ""  # of a product
    handoffs: dict[str, int] = field(default_factory=dict)  # fields that point into the hand-offs, by their offsets
    numbers: dict[str, int] = field(default_factory=dict)  # further fields
    epsilon: float = 0  # of the norm that x has, which the product finishes
    norm_weight: Weight | None = None  # of the norm that follows
    router: TopK | None = None  # whose choice it starts with
    down: Weight | None = None  # the experts that take its result
    operations: int = 0  # of the body, which have been done when it ends


@dataclass(frozen=True)
class ResidentPlan:
    """Each token has its own hand-offs, which start at offset 0.

    Before the first token's come `parts_bytes` that all tokens share: attention's parts, and norms' sums of squares.
    """

    phases: list[Phase]
    parts_bytes: int
    token_bytes: int
    head_size: int
    splits: int  # of attention, that the SMs have room for


@dataclass
class _Value:
    """What a buffer holds at present."""

    maker: Phase
    handoffs: dict[str, int]  # where its readers find it
    columns: int  # that have been made
    epsilon: float = 0  # of a norm that its readers finish


def box_columns(w: Weight) -> int:
    return 1024 >> CODING_NUMBERS[w.format.name]


def plan_resident(program: Program, chip: Chip) -> ResidentPlan:
    require(chip.has_tma, "this chip has no TMA")
    embed, *rest = program.body
    if not isinstance(embed, Embed):
        raise Unsuitable("it does not start with an embedding")
    weights = [w for each in rest if isinstance(each, Linear) for w in (each.w, each.up) if w]
    for w in weights:  # before the rest, since it is the usual reason
        require(w.format.name in CODING_NUMBERS, f"some of its layers are {w.format.name}, not NVFP4, FP8 or bfloat16")
    shapes = {(w.format.name, w.shape[-2:]) for w in weights}
    require(len(shapes) <= MOST_SHAPES, f"its layers have more than {MOST_SHAPES} shapes")
    attentions = [each for each in rest if isinstance(each, Attention)]
    sizes = {(size_class(each), Decode(each, chip).most_splits()) for each in attentions} or {(64, 1)}
    require(len(sizes) == 1, "its heads are not all of one size")

    planner = _Planner(chip, embed)
    for count, operation in enumerate(rest, 2):
        planner.add(operation)
        planner.phases[-1].operations = count
    first = program.head[0]
    require(isinstance(first, RmsNorm) and first.x == embed.out, "its head reads more than the residual stream")
    return ResidentPlan(planner.phases, planner.parts_bytes, planner.token_bytes, *sizes.pop())


class _Planner:
    def __init__(self, chip: Chip, embed: Embed) -> None:
        self._chip, self._residual = chip, embed.out
        self._values: dict[Buffer, _Value] = {}
        self._router: TopK | None = None  # the last
        self._logits: int | None = None  # of that router, until a phase has chosen by them
        self.parts_bytes = self.token_bytes = 0
        require(embed.out.width % BAND_ROWS == 0, f"its width is not a multiple of {BAND_ROWS}")
        # A launch before has written the residual stream, so the first phase is a layer that adds nothing.
        self.phases: list[Phase] = []
        self._append_product(Phase("product", embed, "residual", operations=1), embed.out.width, {"sides": 1})

    def add(self, operation: Operation) -> None:
        match operation:
            case RmsNorm():
                self._add_norm(operation)
            case Linear():
                self._add_product(operation)
            case SiluAndMul():
                self._add_silu(operation)
            case SigmoidGate():
                self._add_gate(operation)
            case TopK():
                self._add_top_k(operation)
            case Attention():
                self._add_attention(operation)
            case DeltaNet():
                self._add_delta_net(operation)
            case _:
                raise Unsuitable(f"it has no phase for {type(operation).__name__}")

    def _new_handoff(self, nbytes: int) -> int:
        """No word of it is used twice in a step."""
        offset, self.token_bytes = self.token_bytes, self.token_bytes + round_up(nbytes, _HANDOFF_ALIGNMENT)
        return offset

    def _send(self, maker: Phase, buffer: Buffer, start: int = 0, columns: int | None = None) -> None:
        """Layers side by side send the columns of one buffer in turn."""
        require(buffer != self._residual, "a layer overwrites the residual stream")
        if not start:
            offset = self._new_handoff(buffer.slots * buffer.width * buffer.dtype.itemsize)
            self._values[buffer] = _Value(maker, {"x": offset}, 0)
        require(buffer in self._values and self._values[buffer].columns == start, "a layer's parts leave a gap")
        value = self._values[buffer]
        value.columns += columns or buffer.width
        maker.handoffs["out"] = value.handoffs["x"] + start * buffer.dtype.itemsize

    def _value(self, buffer: Buffer) -> _Value:
        is_whole = buffer in self._values and self._values[buffer].columns == buffer.width
        require(is_whole, f"no phase sends {buffer.name}")
        return self._values[buffer]

    def _plain_result(self, buffer: Buffer, slots: int = 1) -> int:
        value = self._value(buffer)
        require(value.maker.kind == "plain" and buffer.slots == slots, f"{buffer.name} is not a layer's own result")
        return value.handoffs["x"]

    def _add_norm(self, norm: RmsNorm) -> None:
        """The phase before sends the residual stream times the weight, and each reader finishes the norm."""
        last = self.phases[-1]
        is_fresh = norm.x == self._residual and last.kind == "residual" and not last.norm_weight
        require(is_fresh, "a norm does not directly follow a change of the residual stream")
        is_16_bit = norm.out.dtype in (BFLOAT16, FLOAT16)
        require(is_16_bit and norm.out.slots == 1 and not norm.gathers, "a norm's result is unusual")
        self._send(last, norm.out)
        value, last.norm_weight = self._values[norm.out], norm.weight
        self.parts_bytes += round_up(4 * FEW_TOKENS * norm.out.width // BAND_ROWS, _HANDOFF_ALIGNMENT)
        last.handoffs["out_squares"] = value.handoffs["x_squares"] = -self.parts_bytes
        last.numbers["out_is_float16"] = norm.out.dtype == FLOAT16
        value.epsilon = norm.epsilon

    def _add_product(self, linear: Linear) -> None:
        *_, rows, columns = linear.w.shape
        x, slots = self._value(linear.x), linear.experts.width if linear.experts else 1
        phase = Phase("product", linear, "gated" if linear.up else "residual" if linear.adds else "plain")
        phase.handoffs, phase.epsilon = dict(x.handoffs), x.epsilon
        x_slots, out_slots = (slots, 1) if linear.adds else (1, slots)
        has_usual_type = "x_squares" in x.handoffs or linear.x.dtype == BFLOAT16
        require(has_usual_type and (linear.x.width, linear.x.slots) == (columns, x_slots), "a layer's x is unusual")
        require(columns % BAND_ROWS == 0, f"a layer's columns are not a multiple of {BAND_ROWS}")
        is_part = phase.kind == "plain" and not linear.experts and linear.start + rows <= linear.out.width
        require(is_part or (linear.start, rows) == (0, linear.out.width), "a layer is in several parts")
        if linear.experts or linear.topk_weights:
            self._use_experts(phase, linear, x)
        else:
            require(not _is_weighted(x.maker), "a layer without experts takes the result of one with them")
        if linear.adds:
            require(linear.out == self._residual and not linear.up, "a layer adds to something else")
        else:
            wanted = BFLOAT16 if linear.up else FLOAT32, out_slots
            require((linear.out.dtype, linear.out.slots) == wanted, "a layer's result is unusual")
            if linear.up:
                require(linear.up.format == linear.w.format and not linear.bias, "a gated layer is unusual")
            self._send(phase, linear.out, linear.start, rows)

        boxes, has_slots = ceil_div(columns, box_columns(linear.w)), bool(linear.experts) and not linear.adds
        numbers = {"columns": columns, "boxes": boxes, "sides": 2 if linear.up else 1, "has_slots": has_slots}
        self._append_product(phase, rows, numbers | {"x_is_float16": linear.x.dtype == FLOAT16})

    def _use_experts(self, phase: Phase, linear: Linear, x: _Value) -> None:
        router = self._router
        routed = router and (router.experts, router.topk_weights if linear.adds else None)
        require((linear.experts, linear.topk_weights) == routed, "its experts are not those of the router before")
        require(not linear.bias, "its experts have biases")
        if linear.adds:  # the phase that made x multiplies it by the top-k weights, and by these experts' global scales
            is_fresh = _is_weighted(x.maker) and not x.maker.down and self._logits is None
            require(is_fresh, "a sum over experts does not take their gated results")
            x.maker.down = linear.w
        elif self._logits is not None:
            phase.router, phase.handoffs["logits"], self._logits = router, self._logits, None

    def _append_product(self, phase: Phase, rows: int, numbers: dict[str, int]) -> None:
        """A small layer beside the one before goes to the SMs which that leaves idle, or else to the last."""
        sms, bands = self._chip.sm_count, ceil_div(rows, BAND_ROWS)
        each, first = ceil_div(bands, sms), 0
        last = self.phases[-1] if self.phases else phase
        if last is not phase and phase.kind != "residual" and last.handoffs.get("x") == phase.handoffs["x"]:
            first, before = sms - ceil_div(bands, each), last.numbers
            end = before["first_block"] + ceil_div(before["bands"], before["most_bands"])
            crowded, boxes = ceil_div(bands, max(sms - end, 1)), numbers["boxes"] * numbers["sides"]
            if end < sms and (crowded == each or crowded * boxes <= before["most_bands"] * before["boxes"]):
                each, first = crowded, end
        phase.numbers = numbers | {"rows": rows, "bands": bands, "most_bands": each, "first_block": first}
        phase.numbers |= {"block_step": each, "band_step": 1, "waits_long": last.work != "product"}
        if numbers.get("has_slots"):  # whose bands depend on the choice, and are dealt in turn
            phase.numbers |= {"first_block": 0, "block_step": 1, "band_step": sms, "most_bands": THREADS // BAND_ROWS}
        self.phases.append(phase)

    def _add_silu(self, op: SiluAndMul) -> None:
        """The layer that has just made `up` becomes a gated one."""
        last = self.phases[-1]
        gates, _ = (self._plain_result(each, op.out.slots) for each in (op.gate, op.up))
        is_alike = op.gate.width == op.up.width == op.out.width == last.numbers.get("rows") and op.gate != op.up
        is_fresh = self._values.pop(op.up).maker is last
        require(is_alike and is_fresh and op.out.dtype == BFLOAT16, "a SiLU does not directly follow its layers")
        last.kind, last.handoffs["gates"] = "gated", gates
        self._send(last, op.out)

    def _add_gate(self, op: SigmoidGate) -> None:
        """The phase that has just made x applies it."""
        last, gates = self.phases[-1], self._plain_result(op.gates)
        is_attention = isinstance(last.operation, Attention) and op.gates.width >= op.x.width > 1
        is_shared = last.kind == "gated" and not _is_weighted(last) and op.gates.width == 1
        name = "gates" if is_attention else "shared_gate"
        is_fresh = self._value(op.x).maker is last and name not in last.handoffs
        require(is_fresh and (is_attention or is_shared), "a sigmoid gate does not directly follow what it gates")
        last.handoffs[name] = gates

    def _add_top_k(self, top_k: TopK) -> None:
        fits = top_k.logits.width - top_k.has_shared <= MOST_EXPERTS and top_k.experts.width <= MOST_CHOSEN
        require(fits, f"it chooses more than {MOST_CHOSEN} experts, or among more than {MOST_EXPERTS}")
        self._router, self._logits = top_k, self._plain_result(top_k.logits)
        self._values = {buffer: value for buffer, value in self._values.items() if not _is_weighted(value.maker)}

    def _add_attention(self, op: Attention) -> None:
        sizes, sms = Decode(op, self._chip), self._chip.sm_count
        require(sizes.teams <= sms, f"attention needs {sizes.teams} SMs, and the chip has {sms}")
        self.parts_bytes += round_up(sizes.parts_bytes(), _HANDOFF_ALIGNMENT)
        handoffs = {"qkv": self._plain_result(op.qkv) + op.start * FLOAT32.itemsize, "parts": -self.parts_bytes}
        # Joining splits costs no more than one SM reading all of a short context.
        numbers = {"most_splits": sizes.most_splits(), "unsplit_keys": 0, "split_tiles": 4}
        self.phases.append(Phase("attention", op, handoffs=handoffs, numbers=numbers))
        self._send(self.phases[-1], op.out)

    def _add_delta_net(self, op: DeltaNet) -> None:
        require(op.value_size % 2 == 0, "its heads of DeltaNet have an odd size")
        self.phases.append(Phase("delta_net", op, handoffs={"inputs": self._plain_result(op.inputs)}))
        self._send(self.phases[-1], op.out)


def _is_weighted(phase: Phase) -> bool:
    """Whether its result has been multiplied by top-k weights."""
    return phase.kind == "gated" and bool(phase.numbers["has_slots"])
