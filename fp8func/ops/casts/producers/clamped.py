"""The activation of gpt-oss's experts, `activation(gate) * (up + 1)`, and its gradient.

The columns of `x` alternate between gate and up. Both are clamped first, by the spec's `cap`: `gate <= cap`, and `-cap
<= up <= cap`. The rest is as in `activated.py`.
"""

import torch
from torch import Tensor

from fp8func.ops.casts.producers import activated
from fp8func.ops.casts.producers.activated import differentiate_tiles
from fp8func.ops.casts.producers.base import GradientProducers, Producer
from fp8func.ops.spec import CastSpec
from fp8func.ops.tiles import Matrix, Tile, Value, inside, jit, load, offsets, rounded, tl
from fp8func.ops.values import Source, required


def split(source: Source, limit: float) -> Source:
    """The source with the clamped gate as `x`, and with the clamped up plus 1 as `up`."""
    gate, up = source.x[..., ::2], source.x[..., 1::2]
    return source._replace(x=gate.clamp(max=limit), up=up.clamp(-limit, limit) + 1)


def _forward(source: Source, spec: CastSpec) -> tuple[Tensor, Tensor | None]:
    return activated.FORWARD.reference(split(source, required(spec.cap)), spec)


def _backward(source: Source, spec: CastSpec) -> tuple[Tensor, None]:
    limit = required(spec.cap)
    gate, up = activated.gradients(split(source, limit), spec.activation, False)
    gate = torch.where(source.x[..., ::2] > limit, 0.0, gate)
    up = torch.where(source.x[..., 1::2].abs() > limit, 0.0, up)
    return torch.stack([gate, up], -1).flatten(-2), None


@jit
def _load_from(x: Value, r: Value, first: Value, rows: Value, columns: Value, WIDTH: tl.constexpr) -> Value:
    """A tile of a contiguous matrix. Its loads are wide only if the compiler knows that `first` is aligned."""
    c = first // WIDTH * WIDTH + tl.arange(0, WIDTH)
    return tl.load(x + offsets(r, c, columns), inside(r, c, rows, columns), 0.0).to(tl.float32)


@jit
def _split(pairs: Value, x: Value, cap: Value) -> tuple:
    """`split` in Triton. It also returns where the gate was clamped, and where up was."""
    gate, up = tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))
    limit = rounded(tl.full((), cap, tl.float32), x)
    is_high, is_far = gate > limit, tl.abs(up) > limit
    up = tl.where(is_far, tl.where(up < 0, -limit, limit), up)  # `tl.clamp` would drop a NaN
    return tl.where(is_high, limit, gate), rounded(up + 1, x), is_high, is_far


@jit
def _tile(source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr) -> tuple:
    if source.weight is not None:
        weight = tl.load(source.weight + r, r < m.rows, 0.0)
    pairs = _load_from(source.x, r, 2 * tl.min(c), m.rows, m.stride, 2 * c.shape[0])
    gate, up, _, _ = _split(pairs, source.x, m.cap)
    value = rounded(rounded(F(gate), source.x) * up, source.x)
    return (value if source.weight is None else value * weight[:, None],)


@jit
def _gradient_tile(
    source: Source, byproduct: Value, r: Value, c: Value, m: Matrix, F: tl.constexpr, B: tl.constexpr
) -> tuple:
    """The gradients of gate and up alternate by column as in `x`, so they are one part of the matrix."""
    pairs = load(source.x, r, c, m, m.stride)
    grad = _load_from(source.grad, r, tl.min(c) // 2, m.rows, m.columns // 2, c.shape[0] // 2)
    gate, up, is_high, is_far = _split(pairs, source.x, m.cap)
    grad_gate, grad_up, _ = differentiate_tiles(source, gate, up, grad, None, r, c, m, F, B)
    return (tl.reshape(tl.join(tl.where(is_high, 0.0, grad_gate), tl.where(is_far, 0.0, grad_up)), pairs.shape),)


_GRADIENTS = GradientProducers(weighted="clamped_grad", is_stored=True)
FORWARD = Producer(_forward, _tile, activated.MERGED.tile, reads=2, gradients=_GRADIENTS)
BACKWARD = activated.with_sums(Producer(_backward, _gradient_tile), FORWARD, Tile(32, 128, 8))
PRODUCERS = {"clamped": FORWARD, "clamped_grad": BACKWARD}
