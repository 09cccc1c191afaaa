"""Plans a program's body for ptx/decoder/resident/resident.cu: a pure function of the program and the chip.

The kernel fuses and reorders a great deal, so the planner follows every value from where it is made to where it is
used, and refuses whatever it does not wholly recognise.
"""

from dataclasses import dataclass, field

from ..._core.chips import Chip
from ..._core.formats import BFLOAT16, FLOAT32, NVFP4, ceil_div
from ..._plan.launch import Plan
from .._program import Attention, Buffer, Embed, Linear, Operation, Program, RmsNorm, SiluAndMul, TopK
from .._weights import Weight
from .attention import Decode, size_class
from .resident_params import (
    BAND_ROWS,
    BOX_TILES,
    GROUPS,
    KIND_NUMBERS,
    MOST_CHOSEN,
    MOST_SHAPES,
    MOST_SLOTS,
    SLOT_BYTES,
    THREADS,
    WARPS,
)

TILE_COLUMNS = 256
SHARED_PERCENT = 97  # which leaves room for the kernel's own variables

_IN_FLIGHT_NANOSECONDS = 1450  # of the SM's share of memory's speed. With more on their way, hand-offs are late
_HANDOFF_ALIGNMENT = 128


class Unsuitable(Exception):
    """Why a model runs by launches."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsuitable(reason)


@dataclass
class Phase:
    work: str
    operation: Operation
    handoffs: dict[str, int] = field(default_factory=dict)  # fields that point into the hand-offs, by their offsets
    numbers: dict[str, float] = field(default_factory=dict)
    norm_weight: Weight | None = None  # of the norm that follows


@dataclass(frozen=True)
class ResidentPlan:
    phases: list[Phase]
    launch: Plan
    handoff_bytes: int
    slots: int  # of each ring
    in_flight: tuple[int, int]  # boxes for each ring: of a later layer, and of the one being multiplied


@dataclass(frozen=True)
class _Value:
    """What a buffer holds at present."""

    maker: Operation
    handoffs: dict[str, int]  # where its readers find it


def plan_resident(program: Program, chip: Chip) -> ResidentPlan:
    _require(chip.has_tma, "this chip has no TMA")
    embed, *rest = program.body
    if not isinstance(embed, Embed):
        raise Unsuitable("it does not start with an embedding")
    _require(not program.delta_nets, "it has DeltaNet")
    for each in rest:  # before the rest, since it is the usual reason
        if isinstance(each, Linear) and each.w.format is not NVFP4 and not _is_dense_router(each):
            raise Unsuitable(f"some of its layers are {each.w.format.name}, not NVFP4")
    planner = _Planner(chip, embed)
    for operation in rest:
        planner.add(operation)
    first = program.head[0]
    _require(isinstance(first, RmsNorm) and first.x == embed.out, "its head reads more than the residual stream")
    _require(len(planner.head_sizes) == 1, "its heads are not all of one size")
    shapes = {w.shape[-2:] for w in program.parts(Weight) if w.format is NVFP4}
    _require(len(shapes) <= MOST_SHAPES, f"its layers have more than {MOST_SHAPES} shapes")

    room = chip.shared_bytes_each(1) * SHARED_PERCENT // 100 - planner.scratch_bytes
    slots = min(room // SLOT_BYTES // GROUPS, MOST_SLOTS)
    _require(slots > 0, f"its widest layer takes {planner.scratch_bytes:,} bytes of shared memory, and leaves no ring")
    launch = Plan(
        "resident",
        f"resident_{min(planner.head_sizes)}",
        grid=(chip.sm_count, 1, 1),
        threads=(THREADS + 32 * GROUPS, 1),
        shared_bytes=GROUPS * slots * SLOT_BYTES + planner.scratch_bytes,
        shared_percent=SHARED_PERCENT,
        cooperative=True,
    )
    ahead = max(round(_IN_FLIGHT_NANOSECONDS * chip.memory_speed / chip.sm_count / (GROUPS * SLOT_BYTES)), 1)
    return ResidentPlan(
        planner.phases, launch, planner.handoff_bytes, slots, (min(ahead, slots), min(ahead + 1, slots))
    )


def _is_dense_router(linear: Linear) -> bool:
    return linear.out.name == "router logits" and not linear.w.is_packed


class _Planner:
    def __init__(self, chip: Chip, embed: Embed) -> None:
        self._chip, self._residual = chip, embed.out
        self._values: dict[Buffer, _Value] = {}
        self._router: TopK | None = None  # whose choice the kernel holds
        self.handoff_bytes, self.scratch_bytes, self.head_sizes = 0, 8 * THREADS, set[int]()
        # A launch before has written the residual stream, so the first phase is a layer that adds nothing.
        self.phases = [Phase("product", embed, numbers=self._layer("residual", embed.out.width, 0))]

    def add(self, operation: Operation) -> None:
        match operation:
            case RmsNorm():
                self._add_norm(operation)
            case Linear(w) if w.format is NVFP4:
                self._add_product(operation)
            case Linear():
                self._add_router(operation)
            case TopK():
                self._add_top_k(operation)
            case Attention():
                self._add_attention(operation)
            case SiluAndMul():
                raise Unsuitable("its gate and up layers have biases")
            case _:
                raise Unsuitable(f"it has no phase for {type(operation).__name__}")

    def _new_handoff(self, nbytes: int) -> int:
        """No word of it is used twice in a step."""
        offset, self.handoff_bytes = self.handoff_bytes, self.handoff_bytes + nbytes + -nbytes % _HANDOFF_ALIGNMENT
        return offset

    def _send(self, maker: Operation, buffer: Buffer) -> int:
        _require(buffer != self._residual, "a layer overwrites the residual stream")
        self._values[buffer] = _Value(
            maker, {"x": self._new_handoff(buffer.slots * buffer.width * buffer.dtype.itemsize)}
        )
        return self._values[buffer].handoffs["x"]

    def _value(self, buffer: Buffer) -> _Value:
        _require(buffer in self._values, f"no phase sends {buffer.name}")
        return self._values[buffer]

    def _plain_result(self, buffer: Buffer) -> int:
        value = self._value(buffer)
        _require(isinstance(value.maker, Linear) and not value.maker.up, f"{buffer.name} is not a layer's own result")
        return value.handoffs["x"]

    def _add_norm(self, norm: RmsNorm) -> None:
        """The phase before sends the residual stream times the weight, and each reader finishes the norm."""
        last = self.phases[-1]
        is_fresh = last.work == "product" and last.numbers["kind"] == KIND_NUMBERS["residual"] and not last.norm_weight
        _require(
            norm.x == self._residual and is_fresh, "a norm does not directly follow a change of the residual stream"
        )
        _require(norm.out.dtype == BFLOAT16 and norm.out.slots == 1 and not norm.gathers, "a norm's result is unusual")
        last.norm_weight, last.handoffs["out"] = norm.weight, self._send(norm, norm.out)
        last.handoffs["out_squares"] = self._values[norm.out].handoffs["x_squares"] = self._new_handoff(
            norm.out.width // 2
        )

    def _add_product(self, linear: Linear) -> None:
        *_, rows, columns = linear.w.shape
        x, chosen = self._value(linear.x), linear.experts.width if linear.experts else 0
        kind = "gated" if linear.up else "residual" if linear.adds else "plain"
        _require(not linear.start and rows == linear.out.width, "a layer is in several parts")
        _require(
            isinstance(x.maker, RmsNorm) != linear.adds,
            "only layers that add to the residual stream take x without a norm",
        )
        _require(linear.x.dtype == BFLOAT16 and linear.x.width == columns, "a layer's x is unusual")
        if linear.experts or linear.topk_weights:
            routed = (
                (self._router.experts, self._router.topk_weights if linear.adds else None) if self._router else None
            )
            _require((linear.experts, linear.topk_weights) == routed, "its experts are not those of the router before")
            _require(kind != "plain" and not linear.bias, "its experts have biases, or no gates")
        if linear.adds:
            _require(linear.out == self._residual and not linear.up, "a layer adds to something else")
            _require(linear.x.slots == max(chosen, 1), "a layer's x is unusual")
        elif linear.up:
            is_usual = linear.out.dtype == BFLOAT16 and linear.out.slots == max(chosen, 1) and not linear.bias
            _require(is_usual and linear.up.format is NVFP4, "a gated layer is unusual")
        else:
            _require(linear.out.dtype == FLOAT32 and linear.out.slots == 1, "a layer's result is unusual")

        handoffs = x.handoffs | ({} if linear.adds else {"out": self._send(linear, linear.out)})
        epsilon = x.maker.epsilon if isinstance(x.maker, RmsNorm) else 0
        self.phases.append(
            Phase("product", linear, handoffs, self._layer(kind, rows, columns, chosen) | {"epsilon": epsilon})
        )

    def _add_router(self, linear: Linear) -> None:
        rows, columns = linear.w.shape[-2:]
        x = self._value(linear.x)
        is_plain = linear == Linear(linear.w, linear.x, linear.out) and linear.out == Buffer(linear.out.name, rows)
        if not (is_plain and isinstance(x.maker, RmsNorm) and columns % 16 == 0):
            raise Unsuitable("a router has a bias, or takes x without a norm")
        numbers = {"rows": rows, "columns": columns, "epsilon": x.maker.epsilon}
        self.phases.append(Phase("scores", linear, x.handoffs | {"out": self._send(linear, linear.out)}, numbers))

    def _add_top_k(self, top_k: TopK) -> None:
        _require(not top_k.has_shared, "it has a shared expert")
        total, chosen = top_k.logits.width, top_k.experts.width
        fits = total <= THREADS and chosen <= MOST_CHOSEN
        _require(fits, f"it chooses more than {MOST_CHOSEN} experts, or among more than {THREADS}")
        numbers = {"experts": total, "slots": chosen, "normalize": top_k.normalize}
        self.phases.append(Phase("route", top_k, {"logits": self._plain_result(top_k.logits)}, dict(numbers)))
        self._router = top_k

    def _add_attention(self, op: Attention) -> None:
        sizes, sms = Decode(op, self._chip), self._chip.sm_count
        _require(not op.start, "its attention has a gate")
        _require(sizes.teams <= sms, f"attention needs {sizes.teams} SMs, and the chip has {sms}")
        self.head_sizes.add(size_class(op))
        self.scratch_bytes = max(self.scratch_bytes, sizes.shared_bytes(WARPS))
        handoffs = {
            "qkv": self._plain_result(op.qkv),
            "parts": self._new_handoff(sizes.parts_bytes()),
            "out": self._send(op, op.out),
        }
        # Joining splits costs no more than one SM reading all of a short context.
        numbers = {"most_splits": sizes.most_splits(), "unsplit_keys": 0, "split_tiles": 4}
        self.phases.append(Phase("attend", op, handoffs, dict(numbers)))

    def _layer(self, kind: str, rows: int, columns: int, chosen: int = 0) -> dict[str, float]:
        experts, tiles = max(chosen, 1), ceil_div(columns, TILE_COLUMNS)
        bands, terms, x_tiles = ceil_div(rows, BAND_ROWS), experts, experts * tiles
        if kind == "gated":
            bands, terms, x_tiles = experts * bands, 2, tiles
        bands_each, boxes = ceil_div(bands, self._chip.sm_count), ceil_div(tiles, BOX_TILES)
        _require(
            bands_each * BAND_ROWS <= THREADS,
            f"a layer has {bands * BAND_ROWS:,} rows, which is more than {THREADS} for each SM",
        )
        sums = bands_each * terms * BOX_TILES * min(boxes, GROUPS) * BAND_ROWS
        self.scratch_bytes = max(self.scratch_bytes, x_tiles * (2 * TILE_COLUMNS + 4) + 4 * sums)
        return {
            "kind": KIND_NUMBERS[kind],
            "rows": rows,
            "columns": columns,
            "has_experts": chosen > 0,
            "bands": bands,
            "bands_each": bands_each,
            "terms": terms,
            "tiles": tiles,
            "boxes": boxes,
        }
