"""What a cast or a GEMM is asked to do, and the memory layout of a cast's results."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func.ops.probe import BUCKETS
from fp8func.ops.values import Float8, Operand, Scales, Source
from fp8func.recipe import MX, ROW, TENSOR, Block, Rule

LONGEST_ROW = 32768  # that one tile of a kernel can hold
make: Any = tuple.__new__  # a named tuple from all its fields, at a third of its constructor's cost


class CastSpec(NamedTuple):
    """One cast of a matrix. Every field is a literal, so that the spec can pass through the dispatcher."""

    rule: Rule
    rows: bool = False
    columns: bool = False
    # How the amax leaves: in a new "state", as a bare "amax", as a "probe", or in a module's three "probes".
    report: str = ""
    emulate: bool = False
    producer: str = "plain"  # what is computed from the source on the way; see `ops.producers`
    activation: str = ""
    eps: float = 0.0
    cap: float | None = None  # of logits
    hidden: str = ""  # the format in which an activation's gradient also casts the activation again


class GemmSpec(NamedTuple):
    """One product `a @ b.T` of float8 matrices."""

    a_block: Block
    b_block: Block
    dtype: str
    fast_accum: bool
    emulate: bool
    autocast: bool = False  # so a float32 result may pass through bfloat16, as it would in `F.linear`
    b_format: str = "e4m3"  # for data that come as bytes


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


Addresses = Sequence[int | None]


@dataclass(frozen=True, slots=True)
class Routine:
    """Launches that are bound to all but their tensors. Calling it allocates its buffers and launches."""

    run: Callable[..., Any]
    buffers: list[Buffer]
    # The launches alone, given a stream and the addresses: the tensor arguments', the buffers', and then a None.
    issue: Callable[[Addresses, int], None]

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)


def picker(names: Sequence[str], wanted: Sequence[str]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Picks the `wanted` from values with these `names`. A None follows them, and stands for any that is absent."""
    places = [names.index(name) if name in names else len(names) for name in wanted]
    return operator.itemgetter(*places) if places[1:] else operator.itemgetter(slice(places[0], places[0] + 1))


@functools.cache
def reader(names: tuple[str, ...], spec: CastSpec) -> Callable[[Sequence[Any], Source, Scales], Operand]:
    """Makes the `Operand` of a cast's buffers, which have these names, and are followed by a None."""
    tensorwise, given = spec.rule.block == TENSOR, spec.rule.kind == "given"
    scale_names = ("scale",) * 3 if tensorwise else ("", "scale", "scale_t")
    pick, renewed = picker(names, ("data", "data_t", *scale_names, "seen", "byproduct", "sums")), None
    if spec.report == "state":
        renewed = picker(names, ("next_history", "next_scale", "next_initialized"))

    def read(made: Sequence[Any], source: Source, scales: Scales) -> Operand:
        data, data_t, shared, scale, scale_t, seen, byproduct, sums = pick(made)
        if given:
            shared = scale = scale_t = scales.scale
        rows = None if data is None else make(Float8, (data, scale))
        columns = None if data_t is None else make(Float8, (data_t, scale_t))
        state = renewed and make(Scales, renewed(made))
        return make(Operand, (rows, columns, shared, seen, state, source, byproduct, sums))

    return read


# Checks of `verify` that wait for the end of a graph capture. Binding an operator again is what runs them.
postponed: dict[Any, Callable[[], None]] = {}


def remember(bound: dict[Any, Any], key: Any, operator: Any) -> Any:
    """Add to a cache of bound operators, which token counts that keep changing must not fill."""
    if postponed:
        return operator
    if len(bound) >= 4096:
        bound.clear()
    return bound.setdefault(key, operator)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def alignment(block: Block) -> int:
    """The multiple to which both axes of float8 data are padded."""
    return 128 if block[1] else 16


def dense(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Buffer:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * torch.sym_max(size, 1)  # type: ignore[assignment]
    return Buffer(shape, tuple(reversed(strides)), dtype)


def _scales(batch: tuple[int, ...], rows: int, columns: int, block: Block) -> Buffer:
    """Scales as cuBLAS reads them. It accepts other layouts and returns garbage."""
    if block == ROW:
        return dense((*batch, rows, 1))
    if block == MX:  # see `scaling.packed`
        return dense((*batch, rows // 128, columns * 4), torch.uint8)
    if block[0] == 1:
        *outer, major, minor = dense((*batch, columns // 128, rows)).strides
        return Buffer((*batch, rows, columns // 128), (*outer, minor, major), torch.float32)
    return dense((*batch, rows // 128, round_up(columns // 128, 4)))


def layout(shape: tuple[int, ...], history_len: int, spec: CastSpec) -> dict[str, Buffer]:
    """The buffers for the cast of a matrix of `shape`, less its producer's, by the names that kernels give them."""
    rule, batch = spec.rule, tuple(shape[:-2])
    rows, columns = (round_up(size, alignment(rule.block)) for size in shape[-2:])
    buffers: dict[str, Buffer] = {}
    for wanted, suffix, sizes in ((spec.rows, "", (rows, columns)), (spec.columns, "_t", (columns, rows))):
        if wanted:
            buffers["data" + suffix] = dense((*batch, *sizes), rule.dtype)
        if wanted and rule.block != TENSOR:
            buffers["scale" + suffix] = _scales(batch, *sizes, rule.block)
    if rule.block == TENSOR and rule.kind != "given":
        buffers["scale"] = dense(batch)
    if spec.report == "state":
        buffers["next_history"] = dense((*batch, history_len))
        buffers["next_scale"], buffers["next_initialized"] = dense(batch), dense(batch, torch.bool)
    elif spec.report:
        buffers["seen"] = dense((*batch, *{"amax": (), "probe": (BUCKETS,), "probes": (3, BUCKETS)}[spec.report]))
    return buffers


def allocate(buffers: dict[str, Buffer], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.empty_strided(b.shape, b.strides, dtype=b.dtype, device=device) for name, b in buffers.items()}


def pad(data: Tensor, rows: int, columns: int) -> Tensor:
    """Float8 data extended with zeros to `rows` by `columns`."""
    if data.shape[-2] == rows and data.shape[-1] == columns:
        return data
    padding = (0, columns - data.shape[-1], 0, rows - data.shape[-2])
    return torch.nn.functional.pad(data.view(torch.uint8), padding).view(data.dtype)
