"""The values that operators take and give. Under vmap all their tensors have the same leading axes."""

from typing import NamedTuple, TypeVar

from torch import Tensor

from fp8func import tracing

T = TypeVar("T")
# Each group of a `Route` starts at a multiple of this, so no tile of a GEMM and no block of scales spans two groups.
GROUP_ROWS = 128


class Float8(NamedTuple):
    """`value = data * scale`. Data are padded with zeros to what cuBLAS takes."""

    data: Tensor
    scale: Tensor


class Scales(NamedTuple):
    """A delayed operand's state, or as much of it as a cast needs. A repeated cast needs only `scale`."""

    history: Tensor | None = None
    scale: Tensor | None = None
    initialized: Tensor | None = None

    @property
    def length(self) -> int:
        return 0 if self.history is None else self.history.shape[-1]


class Amaxes(NamedTuple):
    """The amaxes that a module's forward pass measured. grad_output's cast writes them to the probes with its own."""

    input: Tensor | None = None
    weight: Tensor | None = None
    probes: Tensor | None = None  # the probes' gradient so far, if the cast is to add all three to it in place


class Source(NamedTuple):
    """A matrix to cast, or what a producer computes one from."""

    x: Tensor
    gain: Tensor | None = None  # a norm's weight
    moments: Tensor | None = None  # what a norm measures of each row, once that is known
    up: Tensor | None = None  # what an activation is multiplied by
    grad: Tensor | None = None  # the gradient of an activation's or a norm's result
    hidden_scale: Tensor | None = None  # the scale that the activation got in the forward pass
    centre: Tensor | None = None  # a row to subtract
    # For each row of logits: its target's column, the log-sum-exp over all classes, and its share of the loss.
    target: Tensor | None = None
    lse: Tensor | None = None
    weight: Tensor | None = None  # for other producers, a factor for each row, such as an expert's routing weight
    sums: Tensor | None = None  # only inside a kernel: where a producer writes its sums along rows
    picks: Tensor | None = None  # for each row of the matrix, the index of its row in `x`; -1 for a row of zeros
    shift: Tensor | None = None  # a norm's bias

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape if self.picks is None else (*self.picks.shape, self.x.shape[-1])


@tracing.step(lambda copies, _: tracing.dense(copies.shape, copies.dtype))
def _tokens_of(copies: Tensor, copies_per_token: int) -> Tensor:
    return copies // max(copies_per_token, 1)


class Route(NamedTuple):
    """How tokens are sorted by group. `ops.routing` makes one.

    A token has one *copy* for each group that it goes to. A *slot* is a row of the sorted matrix.
    """

    copies: Tensor  # for each slot, the index of its copy in the flattened `slots`; -1 if it is empty
    slots: Tensor  # of shape (tokens, copies per token): each copy's slot, or -1
    groups: Tensor  # for each `GROUP_ROWS` slots, their group
    ends: Tensor  # for each group, the first slot after its padding

    def is_shared(self, x: Tensor) -> bool:
        """Whether `x` has one row for each token, which that token's copies share, and not one for each copy."""
        return bool(x.shape[0] != self.slots.numel())

    def picks(self, shared: bool) -> Tensor:
        """For each slot, its row in a matrix of tokens if `shared`, and otherwise in a matrix of copies."""
        return _tokens_of(self.copies, self.slots.shape[1]) if shared else self.copies

    def slots_for(self, shared: bool) -> Tensor:
        """The inverse of `picks`: the slots of each token if `shared`, and otherwise the one slot of each copy."""
        return self.slots if shared else self.slots.reshape(self.slots.numel(), 1)


class Operand(NamedTuple):
    """A matrix cast for the GEMMs, and what the cast measured. Whatever was not asked for, or not held, is None."""

    rows: Float8 | None = None  # the matrix, scaled along its rows
    columns: Float8 | None = None  # its transpose, scaled along the matrix's columns
    scale: Tensor | None = None  # the one scale of a tensorwise cast
    seen: Tensor | None = None  # the amax, as a scalar or encoded as a probe's gradient
    renewed: Scales | None = None  # the state after it has seen the amax
    source: Source | None = None
    byproduct: Tensor | None = None  # a producer's second result
    sums: Tensor | None = None  # a producer's partial sums along each row
    column_sums: Tensor | None = None  # summed before the cast
    byproduct_scale: Tensor | None = None  # the by-product's scales, if it is a rowwise or blockwise cast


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
    """Unwrap an optional value that the stage's options guarantee to be there."""
    if value is None:
        raise RuntimeError("a float8 stage lacks a value that it planned for; please report this as a bug in fp8func")
    return value
