"""What a producer is."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fp8func.ops.spec import CastSpec
from fp8func.ops.tiles import Tile
from fp8func.ops.values import Source
from fp8func.recipe import Block
from fp8func.tracing import Buffer

NormGradients = tuple[Tensor, Tensor | None, Tensor | None]  # the gradients of `x`, the gain and the shift


class RowSums(NamedTuple):
    """Partial sums along each row, which a producer's Triton function writes to `source.sums`."""

    reference: Callable[[Source, CastSpec], Tensor]
    layout: Callable[[tuple[int, ...]], Buffer]  # from the source's shape


class GradientProducers(NamedTuple):
    """The names of the producers that compute an activation's gradient."""

    plain: str = ""  # in an MLP
    weighted: str = ""  # in experts, where it also gives the sums for the routing weights' gradient
    # The same for `casts/weighted.py`, by the block of the cast's scales.
    weighted_by_block: Mapping[Block, str] = {}
    is_stored: bool = False  # the gradient is always written to memory, and cast from there


class Producer(NamedTuple):
    """Computes the matrix that a cast quantizes, rounding wherever unfused operators would store a value."""

    reference: Callable[[Source, CastSpec], tuple[Tensor, Tensor | None]]  # gives the matrix and the by-product
    # The same in Triton. It takes `(source, byproduct, r, c, m, F, B)`, where `F` and `B` are an activation's forward
    # and backward functions, and returns a tuple with one tile of each part of the matrix. Its loads should come before
    # its stores: the compiler cannot move a load above a store, and loads are quick only if they overlap.
    function: Any
    tile: Tile | None = None  # with None, the cast chooses
    reads: int = 1  # how many parts lie side by side in `x`
    writes: int = 1  # how many lie side by side in the matrix
    byproduct: Callable[[tuple[int, ...], CastSpec], Buffer | None] = lambda shape, spec: None
    sums: RowSums | None = None
    gradients: GradientProducers | None = None  # only an activation has these
    # The other fields are for norms, whose by-product is the moments of each row.
    moments: int = 0  # how many each row has
    again: str = ""  # the name of the producer that is given the moments, and so needs no tile of whole rows
    backward: Callable[[Tensor, Source, bool], NormGradients] | None = None  # takes `(grad, source, emulate)`
    unfused: Callable[[Source, float], Tensor] | None = None  # torch's own operator, which takes `(source, eps)`
    narrow_grad: bool = False  # under autocast, `backward` takes its `grad` in 16 bits, as `F.linear` computes it
