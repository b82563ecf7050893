"""The kernels of `ops.step`. One program takes one operand, whose tensors it finds in a row of addresses."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fp8func.ops.kernels.launch import Launch, bind
from fp8func.ops.spec import dense
from fp8func.ops.tiles import Value, prediction, scale_of
from fp8func.ops.values import Source
from fp8func.recipe import Rule


@triton.jit
def _operand(table: Value) -> tuple:
    """Its history, its scale, its flag, and its probe's cotangent as bits."""
    row = table + 4 * tl.program_id(0)
    return (
        tl.load(row).to(tl.pointer_type(tl.float32)),
        tl.load(row + 1).to(tl.pointer_type(tl.float32)),
        tl.load(row + 2).to(tl.pointer_type(tl.uint8)),
        tl.load(row + 3).to(tl.pointer_type(tl.int32)),
    )


@triton.jit
def _sound(amax: Value) -> Value:
    return tl.where((amax > 0) & (amax < float("inf")), amax, 0.0)


@triton.jit
def _record(
    source: Source, amaxes: Value, LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> None:
    """`probe.decode`, then `scaling.record`. It clears the probe, and gives the step's amax."""
    history, scale, initialized, probe = _operand(source.x)
    buckets = tl.arange(0, 1024)
    bits, current, predicted, known = tl.load(probe + buckets), tl.load(history), tl.load(scale), tl.load(initialized)
    top = tl.max(tl.where(bits << 1 != 0, buckets, 0))
    content = tl.sum(tl.where(buckets == top, bits, 0))
    amax = tl.where(content >> 21 == top, content, tl.minimum((top + 1) << 21, 0x7F7FFFFF)).to(tl.float32, bitcast=True)
    current = tl.maximum(_sound(current), amax)
    tl.debug_barrier()
    tl.store(probe + buckets, 0)
    tl.store(history, current)
    tl.store(amaxes + tl.program_id(0), _sound(current))
    if amax > 0:
        tl.store(scale, tl.maximum(prediction(predicted, known), scale_of(amax, LARGEST, HEADROOM, POWER_OF_TWO)))
    tl.store(initialized, ((known != 0) | (amax > 0)).to(tl.uint8))


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["amaxes"])
def _advance(
    source: Source, amaxes: Value, length: Value,
    LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr,
) -> None:  # fmt: skip
    """`state.update.advance`."""
    history, scale, initialized, _ = _operand(source.x)
    amax, parts = tl.load(amaxes + tl.program_id(0)), tl.cdiv(length, 256)
    if amax > 0:
        largest = amax
        for part in range(parts):  # from the end, so that each slot is read before it is written
            slots = (parts - 1 - part) * 256 + tl.arange(0, 256)
            window = tl.where(slots == 0, amax, _sound(tl.load(history + slots, slots < length, 0.0)))
            largest = tl.maximum(largest, tl.max(window))
            tl.debug_barrier()
            tl.store(history + slots + 1, window, slots + 1 < length)
        tl.store(history, 0.0)
        tl.store(scale, scale_of(largest, LARGEST, HEADROOM, POWER_OF_TWO))
        tl.store(initialized, 1)


def bind_step(rule: Rule, table: Tensor, length: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    scalars = dict(LARGEST=rule.largest, HEADROOM=2.0**rule.margin, POWER_OF_TWO=rule.power_of_two)
    count, index = len(table), table.get_device()
    return (
        bind([Launch(_record, count, 4, **scalars)], ["x"], {"amaxes": dense((count,))}, [], index),
        bind([Launch(_advance, count, 4, length=length, **scalars)], ["x", "amaxes"], {}, [], index),
    )
