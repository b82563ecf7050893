"""`activation(gate) * up`, where `x` holds gate and up side by side; and its gradient with respect to `x`.

The gradient's pass has the activation at hand, so it can cast that again, transposed, as its by-product.
"""

import torch
from torch import Tensor

from fp8func import scaling
from fp8func.formats import FORMATS
from fp8func.ops import activations
from fp8func.ops.producers.base import Producer
from fp8func.ops.spec import Buffer, CastSpec, dense, round_up
from fp8func.ops.tiles import Matrix, Tile, Value, jit, load, reciprocal, rounded, store, tl, to_float8
from fp8func.ops.values import Source, need
from fp8func.recipe import Rule


def activate(x: Tensor, activation: str) -> Tensor:
    gate, up = x.chunk(2, -1)
    return activations.named(activation).forward(gate) * up


def _gradient(source: Source, spec: CastSpec) -> tuple[Tensor, Tensor | None]:
    activation, (gate, up), grad = activations.named(spec.activation), source.x.chunk(2, -1), need(source.grad)
    active, hidden = activation.forward(gate), None
    if source.hidden_scale is not None:
        hidden = scaling.to_float8(active * up, source.hidden_scale[..., None, None], Rule("given", spec.hidden)).mT
    return torch.cat([activation.backward(grad * up, gate), grad * active], -1), hidden


def _hidden(shape: tuple[int, ...], spec: CastSpec) -> Buffer | None:
    return (
        dense((*shape[:-2], shape[-1] // 2, round_up(shape[-2], 16)), FORMATS[spec.hidden].dtype)
        if spec.hidden
        else None
    )


@jit
def _forward_tile(
    source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, FORWARD: tl.constexpr, BACKWARD: tl.constexpr
) -> tuple:
    gate, up = load(source.x, r, c, m, m.stride), load(source.x + m.columns, r, c, m, m.stride)
    return (rounded(rounded(FORWARD(gate), source.x) * up, source.x),)


@jit
def _backward_tile(
    source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, FORWARD: tl.constexpr, BACKWARD: tl.constexpr
) -> tuple:
    x = source.x
    gate, grad = load(x, r, c, m, m.stride), load(source.grad, r, c, m, m.columns)
    up, active = load(x + m.columns, r, c, m, m.stride), rounded(FORWARD(gate), x)
    if byproduct is not None:
        hidden = to_float8(rounded(active * up, x), reciprocal(tl.load(source.hidden_scale)), byproduct)
        store(byproduct, tl.trans(hidden), c, r, m.columns, m.padded_rows)
    return rounded(BACKWARD(rounded(grad * up, x), gate), x), rounded(grad * active, x)


FORWARD = Producer(lambda source, spec: (activate(source.x, spec.activation), None), _forward_tile, Tile(8, 512, 4), 2)
BACKWARD = Producer(_gradient, _backward_tile, Tile(64, 64, 4), reads=2, writes=2, byproduct=_hidden)
