"""What a cast or a GEMM is asked to do, and the memory layout of a cast's results."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8func.ops.probe import BUCKETS
from fp8func.recipe import FORMATS, ROW, TENSOR, Block, Rule

# A delayed operand's amax_history, scale and initialized; those that a call does not need may be None.
Leaves = tuple[Tensor | None, Tensor | None, Tensor | None]
NO_LEAVES: Leaves = (None, None, None)


LONGEST_ROW = 32768  # that one tile of a kernel can hold


class CastSpec(NamedTuple):
    """One cast of a matrix. Every field is a literal, so that the spec can pass through the dispatcher."""

    rule: Rule
    rows: bool = False  # write the matrix, scaled along its rows
    columns: bool = False  # write its transpose, scaled along the matrix's columns
    # How a delayed operand's amax leaves: in a new "state", as a bare "amax", as a "probe", or as the last
    # row of a module's three "probes".
    report: str = ""
    emulate: bool = False
    # What is computed from the arguments on the way; see `reference.produce`.
    producer: str = ""
    eps: float = 0.0
    hidden: str = ""  # "swiglu_grad" also casts the activation again, transposed, to this format


class GemmSpec(NamedTuple):
    """One product `a @ b.T` of float8 matrices."""

    a_block: Block
    b_block: Block
    dtype: str
    fast_accum: bool
    emulate: bool


class CastArgs(NamedTuple):
    """A cast's tensors. Under vmap all have the same leading axes."""

    x: Tensor
    history: Tensor | None = None
    scale: Tensor | None = None
    initialized: Tensor | None = None
    input_amax: Tensor | None = None  # the first two rows of "probes"
    weight_amax: Tensor | None = None
    first: Tensor | None = None  # a producer's other arguments
    second: Tensor | None = None


class Cast(NamedTuple):
    """A cast's results; None where the spec did not ask. Data are padded with zeros to what cuBLAS takes."""

    data: Tensor | None = None
    scale: Tensor | None = None
    data_t: Tensor | None = None
    scale_t: Tensor | None = None  # None if tensorwise: `scale` serves both layouts
    report: Tensor | None = None  # the new history, the amax, or the probes
    next_scale: Tensor | None = None
    initialized: Tensor | None = None
    byproduct: Tensor | None = None  # a producer's second result


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def alignment(block: Block) -> int:
    """The multiple to which both axes of float8 data are padded."""
    return block[1] or 16


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _dense(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Buffer:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * torch.sym_max(size, 1)  # type: ignore[assignment]
    return Buffer(shape, tuple(reversed(strides)), dtype)


def _scales(batch: tuple[int, ...], rows: int, columns: int, block: Block) -> Buffer:
    """Scales as cuBLAS reads them. It accepts other layouts and returns garbage."""
    if block == ROW:
        return _dense((*batch, rows, 1))
    if block[0] == 1:
        *outer, major, minor = _dense((*batch, columns // 128, rows)).strides
        return Buffer((*batch, rows, columns // 128), (*outer, minor, major), torch.float32)
    return _dense((*batch, rows // 128, round_up(columns // 128, 4)))


def layout(shape: tuple[int, ...], history_len: int, spec: CastSpec) -> list[Buffer | None]:
    """The buffer behind each field of `Cast`, for an argument of `shape`."""
    rule, batch = spec.rule, tuple(shape[:-2])
    width = shape[-1] // 2 if spec.producer == "swiglu" else shape[-1]
    rows, columns = round_up(shape[-2], alignment(rule.block)), round_up(width, alignment(rule.block))
    buffers: dict[str, Buffer] = {}
    if spec.rows:
        buffers["data"] = _dense((*batch, rows, columns), rule.dtype)
    if spec.columns:
        buffers["data_t"] = _dense((*batch, columns, rows), rule.dtype)
    if rule.block != TENSOR:
        if spec.rows:
            buffers["scale"] = _scales(batch, rows, columns, rule.block)
        if spec.columns:
            buffers["scale_t"] = _scales(batch, columns, rows, rule.block)
    elif rule.kind != "given":
        buffers["scale"] = _dense(batch)
    if spec.report:
        tails = {"state": (history_len,), "amax": (), "probe": (BUCKETS,), "probes": (3, BUCKETS)}
        buffers["report"] = _dense((*batch, *tails[spec.report]))
    if spec.report == "state":
        buffers["next_scale"], buffers["initialized"] = _dense(batch), _dense(batch, torch.bool)
    if spec.producer == "rms_norm":
        buffers["byproduct"] = _dense((*batch, shape[-2], 1))
    if spec.hidden:
        buffers["byproduct"] = _dense((*batch, columns // 2, rows), FORMATS[spec.hidden])
    return [buffers.get(name) for name in Cast._fields]


def allocate(buffers: list[Buffer | None], device: torch.device) -> Cast:
    empty = torch.empty_strided
    return Cast._make([b and empty(b[0], b[1], dtype=b[2], device=device) for b in buffers])  # type: ignore[misc]


def layout_for(args: CastArgs, spec: CastSpec) -> list[Buffer | None]:
    return layout(args.x.shape, 0 if args.history is None else args.history.shape[-1], spec)


def pad(data: Tensor, rows: int, columns: int) -> Tensor:
    """Float8 data extended with zeros to `rows` by `columns`."""
    if data.shape[-2] == rows and data.shape[-1] == columns:
        return data
    padding = (0, columns - data.shape[-1], 0, rows - data.shape[-2])
    return torch.nn.functional.pad(data.view(torch.uint8), padding).view(data.dtype)
