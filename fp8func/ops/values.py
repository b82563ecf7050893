"""The values that operators take and give. Under vmap all their tensors have the same leading axes."""

from typing import NamedTuple, TypeVar

from torch import Tensor

from fp8func import tracing

T = TypeVar("T")
GROUP_ROWS = 128  # each group of a `Route` starts at a multiple of this: a GEMM's tile, and a block of scales


class Float8(NamedTuple):
    """`value = data * scale`. Data are padded with zeros to what cuBLAS takes."""

    data: Tensor
    scale: Tensor


class Scales(NamedTuple):
    """A delayed operand's state, or as much of it as a cast needs. A cast made again takes only `scale`."""

    history: Tensor | None = None
    scale: Tensor | None = None
    initialized: Tensor | None = None

    @property
    def length(self) -> int:
        return 0 if self.history is None else self.history.shape[-1]


class Amaxes(NamedTuple):
    """What a module's forward pass measured. It leaves through the probes, beside grad_output's amax."""

    input: Tensor | None = None
    weight: Tensor | None = None
    probes: Tensor | None = None  # the probes' gradient so far, if the cast is to add all three to it in place


class Source(NamedTuple):
    """A matrix to cast, or what a producer computes one from."""

    x: Tensor
    gain: Tensor | None = None  # a norm's weight
    moments: Tensor | None = None  # what a norm measures of each row, once that is known
    up: Tensor | None = None  # what an activation is multiplied by
    grad: Tensor | None = None  # an activation's cotangent
    hidden_scale: Tensor | None = None  # the scale that the activation got in the forward pass
    centre: Tensor | None = None  # a row to subtract
    # For each row of logits: its target's column, the log-sum-exp over all classes, and its share of the loss.
    target: Tensor | None = None
    lse: Tensor | None = None
    weight: Tensor | None = None  # also what multiplies each row of an expert's activation
    sums: Tensor | None = None  # only inside a kernel: where a producer writes its sums along rows
    picks: Tensor | None = None  # for each row of the matrix, the row of `x` that it is; -1 for zeros
    shift: Tensor | None = None  # a norm's bias

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape if self.picks is None else (*self.picks.shape, self.x.shape[-1])


@tracing.step(lambda copies, each: tracing.dense(copies.shape, copies.dtype))
def _tokens_of(copies: Tensor, each: int) -> Tensor:
    return copies // max(each, 1)


class Route(NamedTuple):
    """Which slots the copies of some tokens lie in, sorted by group. `ops.routing` makes one."""

    copies: Tensor  # for each slot, its copy, counted through all the tokens; -1 if it is empty
    slots: Tensor  # (tokens, copies of each): the copy's slot, or -1
    groups: Tensor  # for each `GROUP_ROWS` slots, their group
    ends: Tensor  # for each group, the slot after its padding

    def is_shared(self, x: Tensor) -> bool:
        """Whether a matrix has a row for each token, which several copies share, and not one for each copy."""
        return bool(x.shape[0] != self.slots.numel())

    def picks(self, shared: bool) -> Tensor:
        """For each slot, its row of such a matrix."""
        return _tokens_of(self.copies, self.slots.shape[1]) if shared else self.copies

    def slots_for(self, shared: bool) -> Tensor:
        """For each row of such a matrix, its slots."""
        return self.slots if shared else self.slots.reshape(self.slots.numel(), 1)


class Operand(NamedTuple):
    """A matrix cast for the GEMMs, and what the cast measured. Whatever was not asked for, or not held, is None."""

    rows: Float8 | None = None  # the matrix, scaled along its rows
    columns: Float8 | None = None  # its transpose, scaled along the matrix's columns
    scale: Tensor | None = None  # the one scale of a tensorwise cast
    seen: Tensor | None = None  # the amax, bare or in probes
    renewed: Scales | None = None  # the state after it has seen the amax
    source: Source | None = None
    byproduct: Tensor | None = None  # a producer's second result
    sums: Tensor | None = None  # and its sums along rows
    column_sums: Tensor | None = None  # of the matrix before it was cast
    byproduct_scale: Tensor | None = None  # if that result is a cast with scales for rows or blocks


class Extent(NamedTuple):
    """The sizes of `a @ b.T`, without padding."""

    rows: int
    columns: int
    depth: int


class Product(NamedTuple):
    """`a @ b.T + bias + addend`."""

    a: Float8
    b: Float8
    extent: Extent
    bias: Tensor | None = None
    addend: Tensor | None = None


NO_SCALES, NO_AMAXES = Scales(), Amaxes()


def required(value: T | None) -> T:
    """A value that a stage's options have made sure of."""
    if value is None:
        raise RuntimeError("a float8 stage lacks a value that it planned for; please report this as a bug in fp8func")
    return value
