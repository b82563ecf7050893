"""What a producer is."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fp8func.ops.spec import CastSpec
from fp8func.ops.tiles import Tile
from fp8func.ops.values import Source
from fp8func.tracing import Buffer

NormGradients = tuple[Tensor, Tensor | None, Tensor | None]  # of `x`, the gain and the shift


class Producer(NamedTuple):
    """Computes the matrix that a cast quantizes, rounding wherever unfused operators would store a value."""

    reference: Callable[[Source, CastSpec], tuple[Tensor, Tensor | None]]  # the matrix, and the by-product
    # In Triton: `(source, byproduct, r, c, m, FORWARD, BACKWARD)` gives a tuple with one tile of each part of the
    # matrix. All its loads must come first: the compiler cannot move one above a store, and they must overlap.
    function: Any
    tile: Tile | None = None  # None leaves it to the cast
    reads: int = 1  # how many parts lie side by side in `x`
    writes: int = 1  # and in the matrix
    byproduct: Callable[[tuple[int, ...], CastSpec], Buffer | None] = lambda shape, spec: None
    # The reference and the buffer of sums along rows, which the Triton function writes to `source.sums`.
    sums: tuple[Callable[[Source, CastSpec], Tensor], Callable[[tuple[int, ...]], Buffer]] | None = None
    # The rest is for norms, whose by-product is some moments of each row.
    moments: int = 0  # how many
    again: str = ""  # the producer that is given them, and so needs no tile of whole rows
    backward: Callable[[Tensor, Source, bool], NormGradients] | None = None  # `(grad, source, emulate)`
    unfused: Callable[[Source, float], Tensor] | None = None  # `(source, eps)`: the matrix, by torch's own operator
    narrow_grad: bool = False  # under autocast, `backward` takes its `grad` in 16 bits, as `F.linear` computes it
