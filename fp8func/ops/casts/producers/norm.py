"""What the norms share. Each is `(x - mean) * rstd * gain + shift`, and may lack the mean, the gain or the shift.

A norm's first cast measures each row's *moments* as its by-product: `rstd`, and then the mean if it has one. The
backward pass is given them, both to cast the result again and for the gradients.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp8func import tracing
from fp8func.ops import support
from fp8func.ops.casts.column_sums import add_parts, empty_parts
from fp8func.ops.casts.producers.base import NormGradients, Producer
from fp8func.ops.launch import aligned, launch
from fp8func.ops.spec import CastSpec, ceil_div, power_of_two_from
from fp8func.ops.tiles import Tile, Value, follow, inside, jit, offsets, store, tl
from fp8func.ops.values import Source, required
from fp8func.tracing import Buffer, dense

# The size of a tile in the backward pass. A norm with a mean takes half as many, to leave registers for two programs.
_ELEMENTS = 8192
_PROGRAMS_PER_CORE = 2


def _normalized(x: Tensor, moments: Tensor) -> Tensor:
    return x.float() * moments if moments.shape[-1] == 1 else (x.float() - moments[..., 1:]) * moments[..., :1]


@jit(do_not_specialize=["rows"])
def _norm_rows(
    source: Source, grad_x: Value, gain_parts: Value, shift_parts: Value, rows: Value, columns: Value,
    MOMENTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each program writes some rows of the input's gradient, and its part of the gain's and the shift's gradients."""
    follow(OVERLAP)
    c = tl.arange(0, COLUMNS)
    gain_part, shift_part = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    if source.gain is not None:
        gain = tl.load(source.gain + c, c < columns, 0.0).to(tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        r = first + tl.arange(0, ROWS)
        at, mask = offsets(r, c, columns), inside(r, c, rows, columns)
        x, g = tl.load(source.x + at, mask, 0.0).to(tl.float32), tl.load(source.grad + at, mask, 0.0).to(tl.float32)
        rstd = tl.load(source.moments + r * MOMENTS, r < rows, 0.0)[:, None]
        if MOMENTS == 2:
            x -= tl.load(source.moments + r * MOMENTS + 1, r < rows, 0.0)[:, None]
        normed, scaled = x * rstd, g
        if source.gain is not None:
            scaled = g * gain[None, :]
            gain_part += tl.sum(g * normed, 0)
        if source.shift is not None:
            shift_part += tl.sum(g, 0)
        grad = scaled - normed * (tl.sum(scaled * normed, 1)[:, None] / columns)
        if MOMENTS == 2:
            grad -= tl.sum(scaled, 1)[:, None] / columns
        store(grad_x, (rstd * grad).to(grad_x.dtype.element_ty), r, c, rows, columns)
    if source.gain is not None:
        tl.store(gain_parts + tl.program_id(0) * columns + c, gain_part, c < columns)
    if source.shift is not None:
        tl.store(shift_parts + tl.program_id(0) * columns + c, shift_part, c < columns)


def _gradient_layouts(source: Source) -> tuple[Buffer | None, ...]:
    inputs = source.x, source.gain, source.shift
    return tuple([None if tensor is None else dense(tensor.shape, tensor.dtype) for tensor in inputs])


@tracing.planned
def gradients_by_kernel(_: None, source: Source) -> NormGradients:
    """One pass gives all the gradients. torch's own kernels read everything twice."""
    x = source.x
    rows, columns = x.shape[0], int(x.shape[1])
    gpu, width = support.properties(x.get_device()), power_of_two_from(columns)
    moments = int(required(source.moments).shape[1])
    height, warps = max(1, min(16, _ELEMENTS // moments // width)), min(32, max(8, width // 512))
    count = tracing.smaller(ceil_div(rows, height), _PROGRAMS_PER_CORE * gpu.multi_processor_count)
    layouts = zip(("grad_x", "grad_gain", "grad_shift"), _gradient_layouts(source), strict=True)
    grad_x, grad_gain, grad_shift = (
        None if layout is None else tracing.empty(name, layout, x) for name, layout in layouts
    )
    gain_parts, shift_parts = empty_parts(grad_gain, count), empty_parts(grad_shift, count)
    launch(
        _norm_rows, count, warps, source=Source._make(map(aligned, source)), grad_x=grad_x,
        gain_parts=gain_parts, shift_parts=shift_parts, rows=rows, columns=columns,
        MOMENTS=moments, ROWS=height, COLUMNS=width, OVERLAP=gpu.major >= 9,
    )  # fmt: skip
    add_parts(gain_parts, grad_gain)
    add_parts(shift_parts, grad_shift)
    return required(grad_x), grad_gain, grad_shift


@tracing.step(_gradient_layouts)
def gradients_by_formula(source: Source) -> NormGradients:
    x, gain, shift = source.x, source.gain, source.shift
    moments, grad = required(source.moments), required(source.grad).float()
    normed = _normalized(x, moments)
    scaled = grad if gain is None else grad * gain.float()
    grad_x = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
    if moments.shape[-1] == 2:
        grad_x = grad_x - scaled.mean(-1, keepdim=True)
    return (
        (moments[..., :1] * grad_x).to(x.dtype).contiguous(),
        None if gain is None else (grad * normed).sum(0).to(gain.dtype),
        None if shift is None else grad.sum(0).to(shift.dtype),
    )


def _backward(grad: Tensor, source: Source, emulate: bool) -> NormGradients:
    """Under the compiler this uses the formula, which the compiler can fuse with the operators around it."""
    source = source._replace(grad=grad)
    if not emulate and support.can_launch(*source):
        return gradients_by_kernel(None, source)
    return gradients_by_formula(source)


def producers(
    name: str,
    count: int,
    measure: Callable[[Tensor, float], Tensor],
    function: Any,
    unfused: Callable[[Source, float], Tensor],
    narrow_grad: bool = False,
) -> dict[str, Producer]:
    """A norm's two producers, by name. `measure(x, eps)` gives `count` moments for each row of a float32 matrix."""

    def reference(source: Source, spec: CastSpec) -> tuple[Tensor, Tensor]:
        moments = measure(source.x.float(), spec.eps) if source.moments is None else source.moments
        value = _normalized(source.x, moments)
        if source.gain is not None:
            value = value * source.gain.float().unsqueeze(-2)
        if source.shift is not None:
            value = value + source.shift.float().unsqueeze(-2)
        return value.to(source.x.dtype), moments

    again = Producer(reference, function, Tile(64, 128, 4), moments=count)
    first = again._replace(
        tile=Tile(0, 0, 0),
        byproduct=lambda shape, spec: dense((*shape[:-1], count)),
        again=f"{name}_again",
        backward=_backward,
        unfused=unfused,
        narrow_grad=narrow_grad,
    )
    return {name: first, first.again: again}
