"""End a step in place, for states that live in modules' buffers. It takes two launches; torch's operators take fifty.

Each program updates one operand, whose tensors it finds in one row of a table of addresses.
"""

import torch
from torch import Tensor

from fp8func import compat, tracing
from fp8func.ops import support
from fp8func.ops.launch import launch
from fp8func.ops.tiles import Value, jit, prediction, scale_of, tl
from fp8func.recipe import Rule


@jit
def _operand(table: Value) -> tuple:
    """Pointers to this program's history, scale, `initialized` flag, and probe's gradient, the last as integers."""
    row = table + 4 * tl.program_id(0)
    return (
        tl.load(row).to(tl.pointer_type(tl.float32)),
        tl.load(row + 1).to(tl.pointer_type(tl.float32)),
        tl.load(row + 2).to(tl.pointer_type(tl.uint8)),
        tl.load(row + 3).to(tl.pointer_type(tl.int32)),
    )


@jit
def _sound(amax: Value) -> Value:
    """`scaling.sound_amaxes`: 0 for whatever cannot be an amax."""
    return tl.where((amax > 0) & (amax < float("inf")), amax, 0.0)


@jit
def _record(
    table: Value, amaxes: Value, LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> None:
    """`probe.decode`, then `scaling.record`. It clears the probe's gradient, and writes the step's amax."""
    history, scale, initialized, probe = _operand(table)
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


@jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["amaxes"])
def _advance(
    table: Value, amaxes: Value, length: Value,
    LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr,
) -> None:  # fmt: skip
    """`state.update.advance` in place: shift the history, and predict the next scale."""
    history, scale, initialized, _ = _operand(table)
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


@jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["amaxes"])
def _foresee(
    table: Value, amaxes: Value, scales: Value, length: Value,
    LARGEST: tl.constexpr, HEADROOM: tl.constexpr, POWER_OF_TWO: tl.constexpr,
) -> None:  # fmt: skip
    """Write the scale that the state would predict after `_advance`."""
    history, scale, initialized, _ = _operand(table)
    amax = tl.load(amaxes + tl.program_id(0))
    largest = amax
    for start in range(1, length, 256):
        slots = start + tl.arange(0, 256)
        largest = tl.maximum(largest, tl.max(_sound(tl.load(history + slots, slots < length, 0.0))))
    idle = prediction(tl.load(scale), tl.load(initialized))
    tl.store(scales + tl.program_id(0), tl.where(amax > 0, scale_of(largest, LARGEST, HEADROOM, POWER_OF_TWO), idle))


def _constants(rule: Rule) -> dict[str, float]:
    return dict(LARGEST=rule.largest, HEADROOM=2.0**rule.margin, POWER_OF_TWO=rule.power_of_two)


@tracing.planned
def _launch_record(rule: Rule, table: Tensor) -> Tensor:
    amaxes = tracing.empty("amaxes", tracing.dense(table.shape[:1]), table)
    launch(_record, table.shape[0], 4, table=table, amaxes=amaxes, **_constants(rule))
    return amaxes


@tracing.planned
def _launch_advance(rule: Rule, table: Tensor, amaxes: Tensor, length: int) -> None:
    launch(_advance, table.shape[0], 4, table=table, amaxes=amaxes, length=length, **_constants(rule))


@tracing.planned
def _launch_foresee(rule: Rule, table: Tensor, amaxes: Tensor, length: int) -> Tensor:
    scales = tracing.empty("scales", tracing.dense(table.shape[:1]), table)
    launch(_foresee, table.shape[0], 4, table=table, amaxes=amaxes, scales=scales, length=length, **_constants(rule))
    return scales


def has_kernels(like: Tensor) -> bool:
    """Whether `InPlace` can update tensors on this tensor's device, which must be the current one."""
    return like.is_cuda and support.has_triton(like.device) and like.get_device() == compat.current_device()


def is_capturing() -> bool:
    """No `InPlace` can be made during a graph capture, since its table comes from the host."""
    return torch.cuda.is_current_stream_capturing()


class InPlace:
    """Updates operands that share a rule and a device. Their tensors must be contiguous, and must not move."""

    def __init__(self, rule: Rule, leaves: list[list[Tensor]], probes: list[Tensor]) -> None:
        """`leaves` has three lists: the histories, the scales and the flags. `probes` has the probes' gradients."""
        rows = [[tensor.data_ptr() for tensor in own] for own in zip(*leaves, probes, strict=True)]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=probes[0].is_cuda)
        self.table = table.to(probes[0].device, non_blocking=True)
        self.rule, self.length = rule, leaves[0][0].shape[-1]

    def record(self) -> Tensor:
        """Move what the probes report into the states, and give the amax that each has seen in this step."""
        return _launch_record(self.rule, self.table)

    def foresee(self, amaxes: Tensor) -> Tensor:
        """The scales that the operands would predict after `advance`, or 0 for none. It writes no state."""
        return _launch_foresee(self.rule, self.table, amaxes, self.length)

    def advance(self, amaxes: Tensor) -> None:
        _launch_advance(self.rule, self.table, amaxes, self.length)
