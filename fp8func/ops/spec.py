"""What a cast or a GEMM is asked to do, and the memory layout of a cast's results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.ops.probe import BUCKETS
from fp8func.recipe import MX, ROW, TENSOR, Block, Rule
from fp8func.tracing import Buffer, dense

LONGEST_ROW = 32768  # the most values that a kernel's tile can hold in one row


class CastSpec(NamedTuple):
    """One cast of a matrix. Every field is a literal, so that the spec can pass through the dispatcher."""

    rule: Rule
    rows: bool = False
    columns: bool = False
    # How the amax is returned: not at all (""), in a new "state", as a scalar "amax", as the gradient of one "probe",
    # or as that of a module's three "probes". With "added" it is added in place to the gradient of those probes.
    report: str = ""
    emulate: bool = False
    producer: str = "plain"  # what is computed from the source on the way; see `casts.producers`
    activation: str = ""
    eps: float = 0.0  # a norm's epsilon, or label smoothing's share for each class
    cap: float | None = None  # the soft cap of logits, or the limit of a clamped activation's gate and up
    hidden: str = ""  # if set, the cast of an activation's gradient also casts the activation, to this format
    column_sums: str = ""  # if set, the cast also sums each column into this dtype, for a bias's gradient


class GemmSpec(NamedTuple):
    """One product `a @ b.T` of float8 matrices."""

    a_block: Block
    b_block: Block
    dtype: str
    fast_accum: bool
    emulate: bool
    autocast: bool = False  # if set, a float32 result may be rounded to bfloat16, as it would be in `F.linear`
    b_format: str = "e4m3"  # the format of `b`, if its data are given as uint8

    @property
    def out_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    """A dtype as a spec holds it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def ceil_div(size: int, divisor: int) -> int:
    return (size + (divisor - 1)) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def alignment(block: Block) -> int:
    """The multiple to which both axes of float8 data are padded."""
    return 128 if block[1] else 16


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
    """The buffers for the cast of a matrix of `shape`, by the kernels' names for them. A producer may add more."""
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
    if spec.column_sums:
        buffers["column_sums"] = dense((*batch, shape[-1]), getattr(torch, spec.column_sums))
    if spec.report == "state":
        buffers["next_history"] = dense((*batch, history_len))
        buffers["next_scale"], buffers["next_initialized"] = dense(batch), dense(batch, torch.bool)
    elif spec.report not in ("", "added"):
        buffers["seen"] = dense((*batch, *{"amax": (), "probe": (BUCKETS,), "probes": (3, BUCKETS)}[spec.report]))
    return buffers


def allocate(buffers: dict[str, Buffer], like: Any) -> dict[str, Tensor]:
    return {name: tracing.empty(name, buffer, like) for name, buffer in buffers.items()}


def pad(data: Tensor, rows: int, columns: int) -> Tensor:
    """Float8 data extended with zeros to `rows` by `columns`."""
    if data.shape[-2] == rows and data.shape[-1] == columns:
        return data
    padding = (0, columns - data.shape[-1], 0, rows - data.shape[-2])
    return torch.nn.functional.pad(data.view(torch.uint8), padding).view(data.dtype)


def power_of_two_from(size: int) -> int:
    """The smallest power of two that is not below `size`."""
    return 1 << (int(size) - 1).bit_length()
