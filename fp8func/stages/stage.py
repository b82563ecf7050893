"""What every stage is, and the operators that it is written against."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from fp8func import ops
from fp8func.ops import Operand
from fp8func.ops.exact import linear, sum_tokens
from fp8func.stages.call import Call, Gradients, Options, Renewed, Trainable

Saved = TypeVar("Saved")
Grads = Sequence[Tensor | None]


class Operators(NamedTuple):
    """The operators that experts replace with grouped ones."""

    cast: Callable[..., Operand] = ops.cast
    matmul: Callable[..., Tensor] = ops.matmul
    exact: Callable[..., Tensor] = linear
    sum_tokens: Callable[..., Tensor] = sum_tokens


PLAIN = Operators()


class Stage(Generic[Saved]):
    """Both passes of a call, on matrices of tokens. `Saved` is a tree of tuples, with what the backward pass needs.

    A stage's tensors may be symbols, so it may only pass them to operators and take views of them.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.differentiable = options.differentiable

    def forward(self, call: Call) -> tuple[list[Tensor], list[Renewed], Saved]:
        raise NotImplementedError

    def backward(self, grads: Grads, saved: Saved, totals: Sequence[Trainable] | None = None) -> Gradients:
        """The backward pass has three parts. The compiler can fuse the first and the last with other code.

        `totals` are gradients so far, to which a stage may add in place. It then returns None for those gradients.
        """
        saved = self.recast_input(saved)
        return self.through_prologue(self.products(grads, saved, totals or no_totals(self.options)), saved)

    def recast_input(self, saved: Saved) -> Saved:
        """Add the input's transposed cast to `saved`, if torch's operators make it so that it can be fused."""
        return saved

    def products(self, grads: Grads, saved: Saved, totals: Sequence[Trainable]) -> Gradients:
        """The casts and GEMMs. In place of the input's gradient, they give that of the prologue's result."""
        raise NotImplementedError

    def through_prologue(self, gradients: Gradients, saved: Saved) -> Gradients:
        """Turn the gradient of the prologue's result into those of the input, the gain and the shift."""
        return gradients

    def backward_flops(self, tokens: int, saved: Saved) -> int:
        """The FLOPs of `products`. In `saved`, each tensor has been replaced by its shape."""
        raise NotImplementedError


def no_totals(options: Options) -> list[Any]:
    return [Trainable()] * len(options.layers)
