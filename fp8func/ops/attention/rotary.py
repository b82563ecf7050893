"""A rotary position embedding of queries and keys in one launch, with the bits that torch's own operators give."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import compat, tracing
from fp8func.ops.attention import heads
from fp8func.ops.attention.heads import places, rows_of
from fp8func.ops.launch import launch
from fp8func.ops.spec import ceil_div, power_of_two_from
from fp8func.ops.tiles import Value, jit, rounded, tl
from fp8func.tracing import Buffer

Pair = tuple[Tensor, Tensor]


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is (batch, heads, length, width). The tables are (batch or 1, length, width)."""
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]


@jit
def _halves(at: Value, half: Value, mask: Value) -> tuple:
    return tl.load(at, mask).to(tl.float32), tl.load(at + half, mask).to(tl.float32)


@jit
def _rotate_tile(
    tile: Value, x: Value, x_strides: Value, out: Value, out_strides: Value,
    cos: Value, sin: Value, table_strides: Value, batches: Value, length: Value,
    HEADS: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, position = rows_of(tile, length, HEADS, ROWS)
    c = tl.arange(0, COLUMNS)
    mask = (batch < batches)[:, None] & (c < HALF)[None, :]
    table = places(table_strides, batch, head, position, c)
    first, second = _halves(x + places(x_strides, batch, head, position, c), HALF * x_strides[3], mask)
    cos_first, cos_second = _halves(cos + table, HALF, mask)
    sin_first, sin_second = _halves(sin + table, HALF, mask)
    if BACKWARD:
        sin_first, sin_second = -sin_second, -sin_first
    low = rounded(first * cos_first, out) - rounded(second * sin_first, out)
    high = rounded(second * cos_second, out) + rounded(first * sin_second, out)
    out += places(out_strides, batch, head, position, c)
    tl.store(out, low.to(out.dtype.element_ty), mask)
    tl.store(out + HALF * out_strides[3], high.to(out.dtype.element_ty), mask)


@jit(do_not_specialize=["batches", "length", "q_tiles"])
def _rotate(
    q: Value, q_strides: Value, q_out: Value, q_out_strides: Value,
    k: Value, k_strides: Value, k_out: Value, k_out_strides: Value,
    cos: Value, sin: Value, table_strides: Value, batches: Value, length: Value, q_tiles: Value,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    if tile < q_tiles:
        _rotate_tile(
            tile, q, q_strides, q_out, q_out_strides, cos, sin, table_strides, batches, length,
            Q_HEADS, HALF, BACKWARD, ROWS, COLUMNS,
        )  # fmt: skip
    else:
        _rotate_tile(
            tile - q_tiles, k, k_strides, k_out, k_out_strides, cos, sin, table_strides, batches, length,
            K_HEADS, HALF, BACKWARD, ROWS, COLUMNS,
        )  # fmt: skip


def _suits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not heads.suits_kernels(x) or cos.ndim != 3:
        return False
    batches, _, length, width = x.shape
    shapes_fit = cos.shape == sin.shape and cos.shape[1:] == (length, width) and cos.shape[0] in (1, batches)
    dtypes_fit = cos.dtype == sin.dtype and cos.dtype in (x.dtype, torch.float32)
    return shapes_fit and dtypes_fit and x.device == cos.device == sin.device and width % 2 == 0


def _launch_rotation(given: Pair, layouts: list[Buffer], cos: Tensor, sin: Tensor, backward: bool) -> Pair:
    q, k = given
    batches, length, width = q.shape[0], q.shape[2], int(q.shape[3])
    q_out, k_out = (tracing.empty("rotated", layout, q) for layout in layouts)
    columns = power_of_two_from(width // 2)
    q_tiles, k_tiles = (ceil_div(batches * int(x.shape[1]) * length, heads.ELEMENTS // columns) for x in given)
    table_strides = (length * width if cos.shape[0] > 1 else 0, 0, width, 1)
    launch(
        _rotate, q_tiles + k_tiles, 4, q=q, q_strides=q.stride(), q_out=q_out, q_out_strides=q_out.stride(),
        k=k, k_strides=k.stride(), k_out=k_out, k_out_strides=k_out.stride(),
        cos=cos.contiguous(), sin=sin.contiguous(), table_strides=table_strides,
        batches=batches, length=length, q_tiles=q_tiles, Q_HEADS=q.shape[1], K_HEADS=k.shape[1], HALF=width // 2,
        BACKWARD=backward, ROWS=heads.ELEMENTS // columns, COLUMNS=columns,
    )  # fmt: skip
    return q_out, k_out


class _Inputs(NamedTuple):
    """The dtypes and layouts of the queries and keys, which their gradients get too."""

    dtypes: tuple[torch.dtype, torch.dtype]
    by_token: tuple[bool, bool]


@tracing.planned
def _forward(_: None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Pair, _Inputs] | None:
    if not all(isinstance(table, tracing.Symbol) and not table.requires_grad for table in (cos, sin)):
        return None
    if not (_suits(q, cos, sin) and _suits(k, cos, sin) and q.shape[0] == k.shape[0]):
        return None
    inputs = _Inputs((q.dtype, k.dtype), (heads.is_by_token(q), heads.is_by_token(k)))
    layouts = [heads.layout(x.shape, cos.dtype, heads.is_by_token(x)) for x in (q, k)]
    return _launch_rotation((q, k), layouts, cos, sin, False), inputs


@tracing.planned
def _backward(inputs: _Inputs, grads: Pair, cos: Tensor, sin: Tensor) -> Pair:
    """Each gradient gets its input's layout, so that the preceding layer reads it without a copy."""
    layouts = [heads.layout(grads[i].shape, inputs.dtypes[i], inputs.by_token[i]) for i in range(2)]
    return _launch_rotation(grads, layouts, cos, sin, True)


class _Attach(torch.autograd.Function):
    """Connects the rotated tensors, which are computed already, to the queries and keys in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, outcome: tuple[Pair, _Inputs], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        rotated, ctx.inputs = outcome
        ctx.set_materialize_grads(False)
        # The tables bypass a checkpoint's or an offloader's hooks. All layers share them, so those could free nothing.
        ctx.tables = (cos, sin) if compat.has_saved_tensor_hooks() else None
        if ctx.tables is None:
            ctx.save_for_backward(cos, sin)
        if q.requires_grad != k.requires_grad:
            ctx.mark_non_differentiable(rotated[1 if q.requires_grad else 0])
        return rotated

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.tables or ctx.saved_tensors
        has_both = grads[0] is not None and grads[1] is not None
        if has_both and not torch.is_grad_enabled() and compat.is_direct(*grads):
            return None, *_backward(ctx.inputs, grads, cos, sin), None, None
        backward_sin = -sin.roll(sin.shape[-1] // 2, -1)
        q_grad, k_grad = (
            None if grad is None else reference(grad, cos, backward_sin).to(dtype)
            for grad, dtype in zip(grads, ctx.inputs.dtypes, strict=True)
        )
        return None, q_grad, k_grad, None, None


_attach = compat.eager_apply(_Attach)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair | None:
    """`reference` of the queries and of the keys; or None, if the kernel does not take such tensors."""
    outcome = _forward(None, q, k, cos, sin)
    return None if outcome is None else _attach(outcome, q, k, cos, sin)
