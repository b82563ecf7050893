"""A run of casts and GEMMs, recorded once and then launched again on other tensors, with no Python between them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.ops import gemm, library
from fp8func.ops.binding import DISPATCHED, Cast, Matmul, Operators
from fp8func.ops.spec import Buffer, CastSpec, GemmSpec, Routine, picker, reader, round_up
from fp8func.ops.values import NO_AMAXES, NO_SCALES, Amaxes, Extent, Float8, Operand, Scales, Source

Tensors = Sequence[Tensor | None]
# It takes tensors just like those that the recorder was given, and returns new results.
Tape = Callable[[Tensors], list[Tensor]]

# A tape holds all its temporaries at once. With more than this, the GPU is busy for long enough to hide the host.
_MOST_BYTES = 256 * 2**20
_ALIGNMENT = 512  # as torch's allocator gives


def _bytes(buffer: Buffer) -> int:
    return round_up(math.prod(buffer.shape) * buffer.dtype.itemsize, _ALIGNMENT)


class Recorder:
    """Its operators run as usual, and note where each tensor that they read came from.

    A tensor's *slot* is its place among those that were given, followed by all the routines' buffers.
    """

    def __init__(self, given: Tensors) -> None:
        self.present = [tensor is not None for tensor in given]
        self.slots: list[Tensor | None] = [*itertools.compress(given, self.present)]  # held, so that ids stay unique
        self.buffers: dict[int, Buffer] = {}
        self.steps: list[tuple[Routine, list[int | None]]] = []
        self.is_complete = True

    def operators(self) -> Operators:
        """As an attribute they would make a cycle, and the tensors would wait for the garbage collector."""
        return DISPATCHED._replace(cast=self._cast, matmul=self._matmul)

    def _find(self, tensors: Tensors) -> list[int | None]:
        slots = {id(tensor): slot for slot, tensor in enumerate(self.slots)}
        return [slots.get(id(tensor)) for tensor in tensors if tensor is not None]

    def _note(self, routine: Any, read: Tensors, made: Tensors) -> None:
        """`made` are the routine's buffers, with None for any that it keeps to itself."""
        slots = self._find(read)
        self.is_complete &= isinstance(routine, Routine) and None not in slots
        if self.is_complete:
            own = dict(enumerate(routine.buffers, len(self.slots)))
            self.slots += made[: len(own)]
            self.buffers |= own
            self.steps.append((routine, [*slots, *own, None]))

    def _cast(self, spec: CastSpec) -> Cast:
        def cast(source: Source, scales: Scales = NO_SCALES, earlier: Amaxes = NO_AMAXES, after: Any = None) -> Operand:
            read = source + scales + earlier
            if not (bound := compat.signature(read) and library.bind_cast(spec, source, scales, earlier)):
                self.is_complete = False
                return library.cast(spec, source, scales, earlier)
            self._note(bound[0], read, made := bound[0](read))
            return reader(bound[1], spec)(made, source, scales)

        return cast

    def _matmul(self, spec: GemmSpec) -> Matmul:
        def matmul(a: Float8, b: Float8, extent: Extent, bias: Any = None, addend: Any = None) -> Tensor:
            if addend is not None or not compat.is_plain(*a, *b, bias):
                self.is_complete = False
                return library.matmul(spec, a, b, extent, bias, addend)
            routine = gemm.bind(spec, a, b, extent, bias)
            self._note(routine, (*a, *b, bias), (out := routine(a, b, bias), None))
            return out

        return matmul

    def tape(self, results: Tensors) -> Tape | None:
        """None unless routines alone made these tensors from the given ones."""
        wanted: list[Any] = self._find(results)
        if not (self.is_complete and self.steps and all(slot in self.buffers for slot in wanted)):
            return None
        temporaries = [slot for slot in self.buffers if slot not in wanted]
        *offsets, size = itertools.accumulate([_bytes(self.buffers[slot]) for slot in temporaries], initial=0)
        if size > _MOST_BYTES:
            return None
        order: list[Any] = [*range(sum(self.present)), *wanted, *temporaries]
        steps = [(routine.issue, picker(order, slots)) for routine, slots in self.steps]  # type: ignore[arg-type]
        return _tape(self.present, [self.buffers[slot] for slot in wanted], offsets, size, steps)


def _tape(present: list[bool], results: list[Buffer], offsets: list[int], size: int, steps: list[Any]) -> Tape:
    """Each result has memory of its own, so that it can be freed alone. The temporaries share one allocation."""
    empty, address, index = compat.empty_on_current_gpu, Tensor.data_ptr, compat.current_device()

    def replay(given: Any) -> list[Tensor]:
        made, scratch = [*itertools.starmap(empty, results)], empty((size,), (1,), torch.uint8)
        inside = map(address(scratch).__add__, offsets)
        at = [*map(address, itertools.compress(given, present)), *map(address, made), *inside, None]
        stream = compat.raw_stream(index)
        for issue, pick in steps:
            issue(pick(at), stream)
        return made

    return replay
