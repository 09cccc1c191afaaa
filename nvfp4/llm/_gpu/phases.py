"""Plans a step's body for ptx/decoder/resident/resident.cu: a pure function of the model's description and the chip."""

from dataclasses import dataclass, field

from ..._core.chips import Chip
from ..._core.formats import NVFP4, ceil_div
from ..._plan.launch import Plan
from .._program import Attend, Buffer, Embed, Gate, Norm, Operation, Product, Route, Step
from .._weights import Weight
from .attention import TokenAttention
from .params import KINDS

# As in table.cuh and stream.cuh there.
BAND_ROWS, TILE_COLUMNS, BOX_TILES, MOST_SHAPES = 16, 256, 4, 8
_WARPS, _THREADS, _GROUPS, _MOST_CHOSEN = 16, 512, 4, 32
_SLOT_BYTES, _MOST_SLOTS = NVFP4.nbytes(BOX_TILES * BAND_ROWS * TILE_COLUMNS), 6
SHARED_PERCENT = 97  # which leaves room for the kernel's own variables

_IN_FLIGHT_NANOSECONDS = 1450  # of the SM's share of memory's speed. With more on their way, its mail is late
_MAIL_ALIGNMENT = 128


class Unsuitable(Exception):
    """Why a model runs by launches."""


@dataclass
class Phase:
    work: str
    operation: Operation
    mail: dict[str, int] = field(default_factory=dict)  # fields that point into the mail, by their offsets
    numbers: dict[str, int] = field(default_factory=dict)
    gain: Weight | None = None  # of the norm that follows


@dataclass(frozen=True)
class ResidentPlan:
    phases: list[Phase]
    launch: Plan
    mail_bytes: int
    slots: int  # of each ring
    in_flight: tuple[int, int]  # boxes for each ring: of a later layer, and of the one being multiplied


def plan_resident(step: Step, chip: Chip) -> ResidentPlan:
    if not chip.has_tma:
        raise Unsuitable("this chip has no copy engine")
    attention = TokenAttention(step.architecture, chip)
    if attention.teams > chip.sm_count:
        raise Unsuitable(f"attention needs {attention.teams} SMs, and the chip has {chip.sm_count}")
    planner = _Planner(chip, attention)
    for operation in step.body:
        planner.add(operation)

    room = chip.shared_bytes_each(1) * SHARED_PERCENT // 100 - planner.scratch_bytes
    slots = min(room // _SLOT_BYTES // _GROUPS, _MOST_SLOTS)
    if slots < 1:
        raise Unsuitable(f"its widest layer takes {planner.scratch_bytes:,} bytes of shared memory, and leaves no ring")
    launch = Plan(
        "resident",
        f"resident_{attention.size}",
        grid=(chip.sm_count, 1, 1),
        threads=(_THREADS + 32 * _GROUPS, 1),
        shared_bytes=_GROUPS * slots * _SLOT_BYTES + planner.scratch_bytes,
        shared_percent=SHARED_PERCENT,
        cooperative=True,
    )
    ahead = max(round(_IN_FLIGHT_NANOSECONDS * chip.memory_speed / chip.sm_count / (_GROUPS * _SLOT_BYTES)), 1)
    return ResidentPlan(planner.phases, launch, planner.mail_bytes, slots, (min(ahead, slots), min(ahead + 1, slots)))


class _Planner:
    def __init__(self, chip: Chip, attention: TokenAttention) -> None:
        self._chip, self._attention = chip, attention
        self.phases: list[Phase] = []
        self.mail_bytes, self.scratch_bytes = 0, max(attention.scratch_bytes(_WARPS), 8 * _THREADS)
        self._latest: dict[Buffer, dict[str, int]] = {}  # where a product finds each buffer's latest values

    def _new_mail(self, nbytes: int) -> int:
        """No word of it is used twice in a step."""
        offset, self.mail_bytes = self.mail_bytes, self.mail_bytes + nbytes + -nbytes % _MAIL_ALIGNMENT
        return offset

    def _send(self, buffer: Buffer) -> int:
        self._latest[buffer] = {"x": self._new_mail(buffer.slots * buffer.width * buffer.dtype.itemsize)}
        return self._latest[buffer]["x"]

    def add(self, operation: Operation) -> None:
        match operation:
            case Embed(_, out):  # a launch before has written it, so it is a layer that adds nothing
                self.phases.append(Phase("product", operation, numbers=self._layer("residual", out.width, 0)))
            case Norm(_, gain, out):
                last = self.phases[-1]
                last.gain, last.mail["out"] = gain, self._send(out)
                last.mail["out_squares"] = self._latest[out]["x_squares"] = self._new_mail(out.width // 2)
            case Product():
                self._add_product(operation)
            case Route(scores, experts, _, normalize):
                if scores.width > _THREADS or experts.width > _MOST_CHOSEN:
                    raise Unsuitable(f"it chooses more than {_MOST_CHOSEN} experts, or among more than {_THREADS}")
                numbers = {"experts": scores.width, "slots": experts.width, "normalize": normalize}
                self.phases.append(Phase("route", operation, {"scores": self._latest[scores]["x"]}, numbers))
            case Attend(qkv, out):
                parts = self._new_mail(self._attention.parts_bytes)
                mail = {"qkv": self._latest[qkv]["x"], "parts": parts, "out": self._send(out)}
                self.phases.append(Phase("attend", operation, mail))
            case Gate():
                raise Unsuitable("its gate and up layers have biases")

    def _add_product(self, product: Product) -> None:
        *_, rows, columns = product.w.shape
        mail = self._latest[product.x] | ({} if product.adds else {"out": self._send(product.out)})
        if product.w.format is NVFP4:
            kind = "gated" if product.up else "residual" if product.adds else "plain"
            numbers = self._layer(kind, rows, columns, product.experts.width if product.experts else 0)
            self.phases.append(Phase("product", product, mail, numbers))
        elif product.out.name == "scores" and not product.w.is_packed:
            self.phases.append(Phase("scores", product, mail, {"rows": rows, "columns": columns}))
        else:
            raise Unsuitable(f"some of its layers are {product.w.format.name}, not NVFP4")

    def _layer(self, kind: str, rows: int, columns: int, chosen: int = 0) -> dict[str, int]:
        experts, tiles = max(chosen, 1), ceil_div(columns, TILE_COLUMNS)
        bands, terms, x_tiles = ceil_div(rows, BAND_ROWS), experts, experts * tiles
        if kind == "gated":
            bands, terms, x_tiles = experts * bands, 2, tiles
        bands_each, boxes = ceil_div(bands, self._chip.sm_count), ceil_div(tiles, BOX_TILES)
        if bands_each * BAND_ROWS > _THREADS:
            raise Unsuitable(f"a layer has {bands * BAND_ROWS:,} rows, which is more than {_THREADS} for each SM")
        sums = bands_each * terms * BOX_TILES * min(boxes, _GROUPS) * BAND_ROWS
        self.scratch_bytes = max(self.scratch_bytes, x_tiles * (2 * TILE_COLUMNS + 4) + 4 * sums)
        return {
            "kind": KINDS.index(kind),
            "rows": rows,
            "columns": columns,
            "has_experts": chosen > 0,
            "bands": bands,
            "bands_each": bands_each,
            "terms": terms,
            "tiles": tiles,
            "boxes": boxes,
        }
