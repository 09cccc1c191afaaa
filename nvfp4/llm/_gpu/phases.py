"""Plans the resident kernel: turns the operations of a program's body into phases.

resident_plan.py says what phases and hand-offs are, and resident_bands.py how a product's rows are divided among SMs.

The planner takes the operations in order. Each either starts a new phase, or is fused into another operation's:

    Embed         starts the first phase, a product that adds nothing to the residual stream
    Linear        starts a product
    Attention     starts an attention phase
    DeltaNet      starts a DeltaNet phase
    RmsNorm       is started by the residual product just before it, and finished by each product that reads it
    ActivateAndMul
                  is fused into the product just before it, which made its `up`
    SigmoidGate   is fused into the phase just before it, which made its `x`
    TopK          is fused into the start of the next product that uses experts

So a Llama block becomes five phases:

    operations   ... RmsNorm   Linear   Attention   Linear RmsNorm   Linear (gate, up)   Linear RmsNorm ...
    phases                   | plain  | attention | residual       | gated             | residual       |

Fusing changes where and in what form values exist, so it is right only for the patterns that the kernel was written
for. The planner therefore records which phase made each buffer's contents, checks every use against that, and raises
Unsuitable for anything else. The model then runs by separate launches.
"""

from dataclasses import dataclass

from ..._core.chips import Chip
from ..._core.formats import BFLOAT16, FLOAT16, FLOAT32
from ..._core.sizes import round_up
from .._program import (
    ActivateAndMul,
    AddToStreams,
    Attention,
    Buffer,
    DeltaNet,
    Embed,
    Linear,
    Mamba2,
    Operation,
    Program,
    RmsNorm,
    SigmoidGate,
    TopK,
)
from . import resident_bands
from .attention import Decode, size_class
from .params import FEW_TOKENS
from .resident_bands import BandDivision
from .resident_params import BOX_ROWS, CODING_NUMBERS, MOST_CHOSEN, MOST_EXPERTS, MOST_SHAPES
from .resident_plan import (
    AttentionPhase,
    DeltaNetPhase,
    Kind,
    Offset,
    Phase,
    ProductPhase,
    ResidentPlan,
    SplitNorm,
    boxes_along,
)

_HANDOFF_ALIGNMENT = 128  # bytes


class Unsuitable(Exception):
    """The resident kernel cannot run this model on this chip. The message completes "it runs by launches, since"."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsuitable(reason)


def plan_resident(program: Program, chip: Chip) -> ResidentPlan:
    """Returns the phases that run a program's body on a chip, or raises Unsuitable. It needs no GPU."""
    require(chip.has_tma, "this chip has no TMA")
    embed, *operations = program.body
    if not isinstance(embed, Embed):
        raise Unsuitable("it does not start with an embedding")
    _check_weights(operations)  # This comes first because a weight's format is the usual reason to refuse.
    head_size, splits = _attention_sizes(operations, chip)

    planner = _Planner(chip, embed)
    for operation in operations:
        planner.add(operation)

    # The head runs after the kernel, which leaves a result in no buffer but the residual stream.
    first = program.head[0]
    require(isinstance(first, RmsNorm) and first.x == embed.out, "its output head reads more than the residual stream")
    return ResidentPlan(planner.phases, planner.common_bytes, planner.token_bytes, head_size, splits)


def _check_weights(operations: list[Operation]) -> None:
    weights = [w for each in operations if isinstance(each, Linear) for w in (each.w, each.up) if w]
    for w in weights:
        require(w.format.name in CODING_NUMBERS, f"some of its layers are {w.format.name}, not NVFP4, FP8 or bfloat16")
    # Each format and shape needs its own tensor maps, and the kernel's parameters have room for only so many.
    shapes = {(w.format.name, w.shape[-2:]) for w in weights}
    require(len(shapes) <= MOST_SHAPES, f"its layers have more than {MOST_SHAPES} shapes")


def _attention_sizes(operations: list[Operation], chip: Chip) -> tuple[int, int]:
    """Returns the plan's `head_size` and `splits`. A launch has one of each, so all layers must agree on them."""
    attentions = [each for each in operations if isinstance(each, Attention)]
    sizes = {(size_class(each), Decode(each, chip).most_splits()) for each in attentions}
    require(len(sizes) <= 1, "its attention layers are not all of one size")
    require(all(each.head_size <= 256 for each in attentions), "its heads are larger than 256")
    return sizes.pop() if sizes else (64, 1)


@dataclass
class _Contents:
    """The latest contents of one of the program's buffers, which the kernel keeps in a hand-off instead."""

    maker: Phase  # The phase that sends them, or that sends their first columns.
    handoff: Offset
    columns_sent: int = 0
    norm: SplitNorm | None = None  # If they are a norm's result, that norm, which their readers must finish.

    @property
    def has_topk_weights(self) -> bool:
        """Returns whether they are experts' results that have been multiplied by top-k weights ahead of the sum."""
        return isinstance(self.maker, ProductPhase) and self.maker.applies_topk_weights


class _Planner:
    """Builds the list of phases one operation at a time, and lays out their hand-offs."""

    def __init__(self, chip: Chip, embed: Embed) -> None:
        self._chip = chip
        self._residual = embed.out
        self._contents: dict[Buffer, _Contents] = {}
        self._router: TopK | None = None  # The latest TopK, whose choice any layer with experts must use.
        self._pending_logits: Offset | None = None  # Its logits, until some phase has been told to make the choice.
        self._operations_done = 1
        self.common_bytes = self.token_bytes = 0

        require(embed.out.width % BOX_ROWS == 0, f"its width is not a multiple of {BOX_ROWS}")
        bands = resident_bands.consecutive(embed.out.width, chip.sm_count)
        self.phases: list[Phase] = [ProductPhase(operation=embed, kind="residual", bands=bands, operations_done=1)]

    def add(self, operation: Operation) -> None:
        match operation:
            case Linear():
                self._add_product(operation)
            case Attention():
                self._add_attention(operation)
            case DeltaNet():
                self._add_delta_net(operation)
            case RmsNorm():
                self._fuse_norm(operation)
            case ActivateAndMul():
                self._fuse_silu(operation)
            case SigmoidGate():
                self._fuse_sigmoid_gate(operation)
            case TopK():
                self._defer_top_k(operation)
            case AddToStreams():
                raise Unsuitable("it has several residual streams")
            case Mamba2():
                raise Unsuitable("it has Mamba-2 layers")
            case _:
                raise Unsuitable(f"it has no phase for {type(operation).__name__}")
        self._operations_done += 1
        self.phases[-1].operations_done = self._operations_done

    # Operations that start a phase.

    def _add_product(self, linear: Linear) -> None:
        x, kind = self._whole(linear.x), _kind_of(linear)
        require(linear.activation in (None, "silu"), f"it has no phase for {linear.activation}")
        _check_shapes(linear, x)
        phase = ProductPhase(
            operation=linear,
            kind=kind,
            bands=self._divide_rows(linear, x),
            x=x.handoff,
            x_norm=x.norm,
            waits_long=not isinstance(self.phases[-1], ProductPhase),
        )
        if linear.experts or linear.topk_weights:
            self._connect_experts(phase, linear, x)
        else:
            require(not x.has_topk_weights, "a layer without experts takes the result of one with them")

        if linear.adds:
            require(linear.out == self._residual and not linear.up, "a layer adds to something else")
        else:
            dtype = BFLOAT16 if kind == "gated" else FLOAT32
            require(
                linear.out.dtype == dtype and linear.out.slots == _slots(linear),
                "a layer's result has an unusual type or shape",
            )
            if linear.up:
                require(
                    linear.up.format == linear.w.format and not linear.bias, "a gated layer has a bias or two formats"
                )
            self._send(phase, linear.out, linear.start, phase.rows)
        self.phases.append(phase)

    def _divide_rows(self, linear: Linear, x: _Contents) -> BandDivision:
        rows, sms, last = linear.w.shape[-2], self._chip.sm_count, self.phases[-1]
        if linear.adds:
            # Every layer that adds to the residual stream must give a row to the same SM, so it has no other choice.
            return resident_bands.consecutive(rows, sms)
        if linear.experts:
            return resident_bands.round_robin(rows, sms)
        if isinstance(last, ProductPhase) and last.x == x.handoff:
            band_cost = boxes_along(linear.w) * (2 if linear.up else 1)
            # The neighbour is charged for one matrix even if it is gated, so its idle SMs get no more than that.
            return resident_bands.beside(last.bands, last.boxes, rows, band_cost, sms)
        return resident_bands.consecutive(rows, sms)

    def _connect_experts(self, phase: ProductPhase, linear: Linear, x: _Contents) -> None:
        """Ties a layer of experts to the latest router.

        The first such layer after the router makes the choice. The last, the down projection, is a weighted sum over
        the chosen experts. The kernel computes it as one product, with those experts' matrices side by side, so
        it never has one expert's result to multiply by a factor. The gated phase that makes its x applies those factors
        instead: the top-k weights, and for NVFP4 the global scales of the down projection.
        """
        router = self._router
        expected = (router.experts, router.topk_weights if linear.adds else None) if router else None
        require((linear.experts, linear.topk_weights) == expected, "its experts are not those of the router before")
        require(not linear.bias, "its experts have biases")
        if linear.adds:
            gated, has_chosen = x.maker, self._pending_logits is None
            if not (isinstance(gated, ProductPhase) and gated.applies_topk_weights and has_chosen and not gated.down):
                raise Unsuitable("a sum over experts does not take their gated results")
            gated.down = linear.w
        elif self._pending_logits is not None:
            phase.router, phase.router_logits = router, self._pending_logits
            self._pending_logits = None

    def _add_attention(self, op: Attention) -> None:
        require(op.kv_bits == 16, f"its KV cache has {op.kv_bits} bits")
        sizes, sms = Decode(op, self._chip), self._chip.sm_count
        require(sizes.head_tiles <= sms, f"attention needs {sizes.head_tiles} SMs, and the chip has {sms}")
        phase = AttentionPhase(
            operation=op,
            qkv=self._plain_result(op.qkv) + op.start * FLOAT32.itemsize,
            parts=self._new_common_handoff(sizes.parts_bytes()),
            most_splits=sizes.most_splits(),
        )
        self._send(phase, op.out)
        self.phases.append(phase)

    def _add_delta_net(self, op: DeltaNet) -> None:
        # A hand-off is written in whole words, and a word of two bfloat16 must not span two heads.
        require(op.value_size % 2 == 0, "its heads of DeltaNet have an odd size")
        phase = DeltaNetPhase(operation=op, inputs=self._plain_result(op.inputs))
        self._send(phase, op.out)
        self.phases.append(phase)

    # Operations that are fused into another's phase.

    def _fuse_norm(self, norm: RmsNorm) -> None:
        """Makes the last phase, which has just added to the residual stream, start the norm. See SplitNorm."""
        last = self.phases[-1]
        if norm.x != self._residual or not isinstance(last, ProductPhase) or last.kind != "residual" or last.out_norm:
            raise Unsuitable("a norm does not directly follow a change of the residual stream")
        is_16_bit = norm.out.dtype in (BFLOAT16, FLOAT16)
        require(is_16_bit and norm.out.slots == 1 and not norm.gathers, "a norm's result has an unusual type or shape")
        require(norm.groups == 1 and not norm.adds and not norm.factor, "a norm does more than scale a whole row")
        self._send(last, norm.out)
        bands = norm.out.width // BOX_ROWS
        squares = self._new_common_handoff(bands * FEW_TOKENS * FLOAT32.itemsize)
        last.out_norm = self._contents[norm.out].norm = SplitNorm(norm, squares)

    def _fuse_silu(self, op: ActivateAndMul) -> None:
        """Turns the last phase, a plain product that made `up`, into a gated one that reads `gate` from a hand-off.

        A program has this operation where gate and up could not be one Linear, as when their formats differ.
        """
        require(op.activation == "silu", f"it has no phase for {op.activation}")
        last = self.phases[-1]
        gate = self._plain_result(op.gate, op.out.slots)
        self._plain_result(op.up, op.out.slots)
        up = self._contents.pop(op.up)  # The phase will no longer send it, so nothing else may read it.
        if not (
            isinstance(last, ProductPhase)
            and up.maker is last
            and op.gate != op.up
            and op.gate.width == op.up.width == op.out.width == last.rows
            and op.out.dtype == BFLOAT16
        ):
            raise Unsuitable("a SiLU does not directly follow its layers")
        last.kind, last.silu_gate = "gated", gate
        self._send(last, op.out)

    def _fuse_sigmoid_gate(self, op: SigmoidGate) -> None:
        """Makes the last phase, which made x, apply the gate before it sends x.

        The kernel can gate attention, with a gate for each value, and a shared expert, with one for the whole token.
        """
        last, gates = self.phases[-1], self._plain_result(op.gates)
        made_x = self._whole(op.x).maker is last
        if isinstance(last, ProductPhase):
            can_apply = last.kind == "gated" and not last.has_slots and op.column is not None
        else:
            can_apply = op.column is None
        if isinstance(last, DeltaNetPhase) or not (made_x and can_apply and last.sigmoid_gate is None):
            raise Unsuitable("a sigmoid gate does not directly follow what it gates")
        last.sigmoid_gate = gates + (op.column or 0) * FLOAT32.itemsize

    def _defer_top_k(self, top_k: TopK) -> None:
        """Records the router, for the next layer of experts to run as it starts."""
        require(not top_k.choice_bias and not top_k.scales, "its router has more than a softmax")
        experts = top_k.routed_experts
        fits = experts <= MOST_EXPERTS and top_k.experts.width <= MOST_CHOSEN
        require(fits, f"it chooses more than {MOST_CHOSEN} experts, or among more than {MOST_EXPERTS}")
        self._router, self._pending_logits = top_k, self._plain_result(top_k.logits)
        # Results that carry the previous router's top-k weights must not be summed under this one's choice.
        self._contents = {buffer: each for buffer, each in self._contents.items() if not each.has_topk_weights}

    # Hand-offs.

    def _send(self, maker: Phase, buffer: Buffer, start: int = 0, columns: int | None = None) -> None:
        """Makes a phase send some columns of a buffer, or by default all of them, and sets its `out`.

        Several layers may fill one buffer from left to right, as q, k and v do if their formats differ. The one that
        starts at column 0 gets a new hand-off for the whole buffer, and the others write further along in it.
        """
        require(buffer != self._residual, "a layer overwrites the residual stream")
        if start == 0:
            handoff = self._new_token_handoff(buffer.slots * buffer.width * buffer.dtype.itemsize)
            self._contents[buffer] = _Contents(maker, handoff)
        require(
            buffer in self._contents and self._contents[buffer].columns_sent == start, "a layer's parts leave a gap"
        )
        contents = self._contents[buffer]
        contents.columns_sent += columns or buffer.width
        maker.out = contents.handoff + start * buffer.dtype.itemsize

    def _whole(self, buffer: Buffer) -> _Contents:
        """Returns a buffer's contents, all of whose columns earlier phases must have sent."""
        is_whole = buffer in self._contents and self._contents[buffer].columns_sent == buffer.width
        require(is_whole, f"no phase sends {buffer.name}")
        return self._contents[buffer]

    def _plain_result(self, buffer: Buffer, slots: int = 1) -> Offset:
        """Returns the hand-off of a buffer that must hold a plain product's float32 result, with nothing fused in."""
        contents = self._whole(buffer)
        is_plain = isinstance(contents.maker, ProductPhase) and contents.maker.kind == "plain"
        require(is_plain and buffer.slots == slots, f"{buffer.name} is not a layer's own result")
        return contents.handoff

    def _new_token_handoff(self, nbytes: int) -> Offset:
        """Reserves a hand-off of which each token has its own. These grow upwards from offset 0."""
        offset = self.token_bytes
        self.token_bytes += round_up(nbytes, _HANDOFF_ALIGNMENT)
        return offset

    def _new_common_handoff(self, nbytes: int) -> Offset:
        """Reserves a hand-off that is common to all tokens. These grow downwards from offset 0."""
        self.common_bytes += round_up(nbytes, _HANDOFF_ALIGNMENT)
        return -self.common_bytes


def _kind_of(linear: Linear) -> Kind:
    if linear.up:
        return "gated"
    return "residual" if linear.adds else "plain"


def _slots(linear: Linear) -> int:
    """Returns how many experts each token chooses, or 1 for a layer without experts."""
    return linear.experts.width if linear.experts else 1


def _check_shapes(linear: Linear, x: _Contents) -> None:
    """Requires that the kernel can read the layer's x, and can write its result where the program wants it."""
    rows, columns = linear.w.shape[-2:]
    x_slots = _slots(linear) if linear.adds else 1  # Only a sum over experts has an x for each expert.
    has_readable_type = x.norm is not None or linear.x.dtype == BFLOAT16
    require(
        has_readable_type and linear.x.width == columns and linear.x.slots == x_slots,
        "a layer's x has an unusual type or shape",
    )
    require(columns % BOX_ROWS == 0, f"a layer's columns are not a multiple of {BOX_ROWS}")
    fills_out = linear.start == 0 and rows == linear.out.width
    may_fill_part = _kind_of(linear) == "plain" and not linear.experts and linear.start + rows <= linear.out.width
    require(fills_out or may_fill_part, "a layer is in several parts")
