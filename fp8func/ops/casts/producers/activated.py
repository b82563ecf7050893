"""Producers of `activation(x)`, times `up` if there is one, and of its gradient.

In the *merged* forms, `x` holds gate and up side by side, with the gate first. In the *flipped* forms the gate is last.

The pass that computes the gradient also computes the activation, so it can cast that again, transposed, as its
by-product. The gradient of a separate `up` needs no producer of its own: it is the activation times the cotangent.

An expert's activation has a routing `weight` for each row. The gradient's pass also gives the gradient of those
weights, as `sums` over each tile's columns.
"""

from typing import Any

import torch
from torch import Tensor

from fp8func import scaling, tracing
from fp8func.formats import FORMATS
from fp8func.ops import activations
from fp8func.ops.casts.producers.base import GradientProducers, Producer, RowSums
from fp8func.ops.spec import CastSpec, ceil_div, round_up
from fp8func.ops.tiles import Matrix, Tile, Value, jit, load, reciprocal, rounded, store, tl, to_float8
from fp8func.ops.values import Source, required
from fp8func.recipe import ROW, TENSOR, Rule
from fp8func.tracing import Buffer, dense

_WEIGHTED_TILE = Tile(64, 64, 8)


def split(source: Source, merged: bool, gate_last: bool = False) -> Source:
    """The source with the gate as `x`, and up as `up`."""
    if not merged:
        return source
    first, second = source.x.chunk(2, -1)
    return source._replace(x=second, up=first) if gate_last else source._replace(x=first, up=second)


def activate(source: Source, activation: str) -> Tensor:
    active = activations.named(activation).forward(source.x)
    return active if source.up is None else active * source.up


def gate_gradient(source: Source, activation: str) -> Tensor:
    grad = required(source.grad)
    return activations.named(activation).backward(grad if source.up is None else grad * source.up, source.x)


@tracing.step(lambda source, *_: (dense(source.x.shape, source.x.dtype),) * (1 if source.up is None else 2))
def gradients(source: Source, activation: str, merged: bool, gate_last: bool = False) -> tuple[Tensor, ...]:
    """The gradient of `x`, and that of `up` if it is a separate tensor."""
    if source.weight is not None:
        source = source._replace(grad=(required(source.grad) * source.weight[..., None]).to(source.x.dtype))
    parts = split(source, merged, gate_last)
    grads = [gate_gradient(parts, activation)]
    if parts.up is not None:
        grads.append(activate(Source(parts.x, up=source.grad), activation))
    return (torch.cat(grads[::-1] if gate_last else grads, -1),) if merged else tuple(grads)


def with_sums(backward: Producer, forward: Producer, tile: Tile = _WEIGHTED_TILE) -> Producer:
    """Extend a gradient's producer to give the gradient of each row's weight too, as one partial sum for each tile."""
    width = tile.columns * backward.reads // forward.reads  # how many of the activation's columns a tile covers

    def sums(source: Source, spec: CastSpec) -> Tensor:
        terms = required(source.grad).float() * forward.reference(source._replace(weight=None), spec)[0]
        terms = torch.nn.functional.pad(terms, (0, -terms.shape[-1] % width))
        return terms.unflatten(-1, (-1, width)).sum(-1)

    def layout(shape: tuple[int, ...]) -> Buffer:
        return dense((*shape[:-1], ceil_div(shape[-1], forward.reads * width)))

    return backward._replace(tile=tile, sums=RowSums(sums, layout))


def _producers(functions: tuple[Any, Any], merged: bool, gate_last: bool = False) -> tuple[Producer, Producer]:
    """The producers of an activation and of its gradient, from their two Triton functions."""

    def forward(source: Source, spec: CastSpec) -> tuple[Tensor, None]:
        active = activate(split(source, merged, gate_last), spec.activation)
        return active if source.weight is None else active.float() * source.weight[..., None], None

    def backward(source: Source, spec: CastSpec) -> tuple[Tensor, Tensor | None]:
        if merged or source.weight is not None:
            (grad,) = gradients(source, spec.activation, merged, gate_last)
        else:
            grad = gate_gradient(source, spec.activation)
        if spec.hidden and spec.rule.block != TENSOR:  # the cast will measure its scales
            return grad, forward(source, spec)[0]
        if source.hidden_scale is None:
            return grad, None
        scale = source.hidden_scale[..., None, None]
        return grad, scaling.to_float8(forward(source, spec)[0], scale, Rule("given", spec.hidden)).mT

    def hidden(shape: tuple[int, ...], spec: CastSpec) -> Buffer | None:
        sizes = (*shape[:-2], round_up(shape[-1] // (1 + merged), 16), round_up(shape[-2], 16))
        return dense(sizes, FORMATS[spec.hidden].dtype) if spec.hidden else None

    parts = 1 + merged
    tile = Tile(64, 64, 4) if merged else Tile(32, 128, 4)
    return (
        Producer(forward, functions[0], Tile(8, 512, 4), reads=parts),
        Producer(backward, functions[1], tile, reads=parts, writes=parts, byproduct=hidden),
    )


@jit
def _activate(source: Source, x: Value, up: Value, r: Value, c: Value, m: Matrix, FORWARD: tl.constexpr) -> Value:
    if source.weight is not None:
        weight = tl.load(source.weight + r, r < m.rows, 0.0)
    gate = load(x, r, c, m, m.stride)
    if up is not None:
        factor = load(up, r, c, m, m.stride)
    value = rounded(FORWARD(gate), x)
    if up is not None:
        value = rounded(value * factor, x)
    return value if source.weight is None else value * weight[:, None]


@jit
def differentiate_tiles(
    source: Source, gate: Value, up: Value, grad: Value, byproduct: Value, r: Value, c: Value, m: Matrix,
    FORWARD: tl.constexpr, BACKWARD: tl.constexpr,
) -> tuple:  # fmt: skip
    """The gradients of the gate and of up, and the activation itself."""
    x = source.x
    if source.weight is not None:
        weight = tl.load(source.weight + r, r < m.rows, 0.0)
    active = rounded(FORWARD(gate), x)
    value = active if up is None else rounded(active * up, x)
    if source.sums is not None:
        across = tl.cdiv(m.columns, c.shape[0])
        tl.store(source.sums + r * across + tl.min(c) // c.shape[0], tl.sum(grad * value, 1), r < m.rows)
    if source.weight is not None:
        grad, value = rounded(grad * weight[:, None], x), value * weight[:, None]
    inner = grad if up is None else rounded(grad * up, x)
    if byproduct is not None:
        hidden = to_float8(value, reciprocal(tl.load(source.hidden_scale)), byproduct)
        store(byproduct, tl.trans(hidden), c, r, m.padded_columns, m.padded_rows)
    return rounded(BACKWARD(inner, gate), x), rounded(grad * active, x), value


@jit
def differentiate(
    source: Source, x: Value, up: Value, byproduct: Value, r: Value, c: Value, m: Matrix,
    FORWARD: tl.constexpr, BACKWARD: tl.constexpr,
) -> tuple:  # fmt: skip
    gate, grad = load(x, r, c, m, m.stride), load(source.grad, r, c, m, m.columns)
    factor = None if up is None else load(up, r, c, m, m.stride)
    grad_gate, grad_up, _ = differentiate_tiles(source, gate, factor, grad, byproduct, r, c, m, FORWARD, BACKWARD)
    return grad_gate, grad_up


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    return (_activate(source, source.x, source.up, r, c, m, F),)


@jit
def _gradient_tile(
    source: Source, hidden: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr
) -> tuple:
    return (differentiate(source, source.x, source.up, hidden, r, c, m, F, B)[0],)


@jit
def _merged_tile(
    source: Source, hidden: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr
) -> tuple:
    return (_activate(source, source.x, source.x + m.columns, r, c, m, F),)


@jit
def _merged_gradient_tile(
    source: Source, hidden: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr
) -> tuple:
    return differentiate(source, source.x, source.x + m.columns, hidden, r, c, m, F, B)


@jit
def _flipped_tile(
    source: Source, hidden: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr
) -> tuple:
    return (_activate(source, source.x + m.columns, source.x, r, c, m, F),)


@jit
def _flipped_gradient_tile(
    source: Source, hidden: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr
) -> tuple:
    gate, up = differentiate(source, source.x + m.columns, source.x, hidden, r, c, m, F, B)
    return up, gate


FORWARD, BACKWARD = _producers((_tile, _gradient_tile), merged=False)
MERGED, MERGED_BACKWARD = _producers((_merged_tile, _merged_gradient_tile), merged=True)
FLIPPED, FLIPPED_BACKWARD = _producers((_flipped_tile, _flipped_gradient_tile), merged=True, gate_last=True)
_WEIGHTED_BY_BLOCK = {ROW: "weighted_grad", (1, 128): "weighted_blocks_grad"}

PRODUCERS = {
    "activated": FORWARD._replace(gradients=GradientProducers("activated_grad", "ungated_grad")),
    "activated_grad": BACKWARD,
    "ungated_grad": with_sums(BACKWARD, FORWARD),
    "merged": MERGED._replace(gradients=GradientProducers("merged_grad", "weighted_grad", _WEIGHTED_BY_BLOCK)),
    "merged_grad": MERGED_BACKWARD,
    "weighted_grad": with_sums(MERGED_BACKWARD, MERGED),
    "weighted_blocks_grad": with_sums(MERGED_BACKWARD, MERGED, Tile(128, 128, 4, 4)),
    "flipped": FLIPPED._replace(gradients=GradientProducers("flipped_grad")),
    "flipped_grad": FLIPPED_BACKWARD,
}
