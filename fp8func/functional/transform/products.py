"""torch's ways to multiply an activation by a weight, each written as one linear layer.

Each function takes the `Operands` of a call, and then that call's other arguments under torch's names for them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Layer = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # with the arguments of `F.linear`
Result = Tensor | str  # the product, or a text that says why it stays in high precision


class Operands(NamedTuple):
    x: Tensor
    w: Tensor
    is_weight_first: bool
    layer: Layer


def _matmul(operands: Operands, addend: Tensor | None = None) -> Result:
    x, w, is_weight_first, layer = operands
    if w.ndim != 2:
        return f"it has {w.ndim} axes in a product; index or reshape it to a matrix"
    if not is_weight_first:
        is_bias = addend is not None and addend.shape == w.shape[1:]
        y = layer(x, w.mT, addend if is_bias else None)
        return y if addend is None or is_bias else y + addend.to(y.dtype)
    y = layer(x, w, None) if x.ndim == 1 else layer(x.mT, w, None).mT.contiguous()
    return y if addend is None else y + addend.to(y.dtype)


def linear(operands: Operands, bias: Tensor | None = None) -> Result:
    if operands.is_weight_first:
        return "it is the input of F.linear, and not the weight"
    return _matmul(operands._replace(w=operands.w.mT) if operands.w.ndim == 2 else operands, bias)


def matmul(operands: Operands) -> Result:
    return _matmul(operands)


def mm(operands: Operands) -> Result:
    return _matmul(operands) if operands.x.ndim == 2 else "mm takes only matrices"


def addmm(operands: Operands, input: Tensor, beta: float = 1, alpha: float = 1) -> Result:
    if operands.x.ndim == 2 and beta == 1 and alpha == 1:
        return _matmul(operands, input)
    y = mm(operands)
    if isinstance(y, str):
        return y
    return alpha * y if beta == 0 else alpha * y + beta * input.to(y.dtype)


def _labels(term: str, ndim: int) -> list[str]:
    """A label for each axis. The axes of an ellipsis are numbered from its end, since that is how they broadcast."""
    before, ellipsis, after = term.partition("...")
    count = ndim - len(before) - len(after) if ellipsis else 0
    return [*before, *[str(i) for i in range(count, 0, -1)], *after]


def _parse(equation: str, first: Tensor, second: Tensor) -> tuple[list[str], list[str], list[str]]:
    """The labels of both operands' axes, and of the result's."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    left, _, right = inputs.partition(",")
    a, b = _labels(left, first.ndim), _labels(right, second.ndim)
    unnamed = max(len([label for label in labels if label.isdigit()]) for labels in (a, b))
    if not arrow:
        output = "..." + "".join(sorted([each for each in a + b if each.isalpha() and (a + b).count(each) == 1]))
    return a, b, _labels(output, unnamed + len(output.replace("...", "")))


def _as_axes(tensor: Tensor, labels: list[str], order: list[str]) -> Tensor:
    """Permute the axes into `order`. If none moves, the same tensor comes back, so products can share its cast."""
    return tensor if labels == order else tensor.permute([labels.index(label) for label in order])


def einsum(operands: Operands, equation: str) -> Result:
    x, w, is_weight_first, layer = operands
    first, second, result = _parse(equation, w, x) if is_weight_first else _parse(equation, x, w)
    of_x, of_w = (second, first) if is_weight_first else (first, second)
    summed = [label for label in of_x if label in of_w]
    tokens = [label for label in of_x if label not in summed]
    features = [label for label in of_w if label not in summed]
    if any(label in result for label in summed):
        return f"the einsum {equation!r} has a batch axis; index the weight, and multiply by each matrix"
    is_sound = len(set(of_x)) == len(of_x) == x.ndim and len(set(of_w)) == len(of_w) == w.ndim
    if not (is_sound and summed and features and sorted(result) == sorted(tokens + features)):
        return f"the einsum {equation!r} is not a matrix product"
    x, w = _as_axes(x, of_x, tokens + summed), _as_axes(w, of_w, features + summed)
    outputs, inputs = w.shape[: len(features)], w.shape[len(features) :]
    if x.shape[len(tokens) :] != inputs:
        return f"the einsum {equation!r} broadcasts an axis that it sums"
    y = layer(x.flatten(len(tokens)) if summed[1:] else x, w.reshape(math.prod(outputs), math.prod(inputs)), None)
    return _as_axes(y.unflatten(-1, outputs), tokens + features, result)


class Product(NamedTuple):
    function: Callable[..., Result]
    parameters: tuple[str, ...]  # the positional ones
    factors: tuple[str, str]  # left and right
    keywords: tuple[str, ...] = ()


# By the name of torch's function or method.
PRODUCTS = {
    "linear": Product(linear, ("input", "weight", "bias"), ("input", "weight")),
    "matmul": Product(matmul, ("input", "other"), ("input", "other")),
    "linalg_matmul": Product(matmul, ("input", "other"), ("input", "other")),
    "__matmul__": Product(matmul, ("input", "other"), ("input", "other")),
    "__rmatmul__": Product(matmul, ("input", "other"), ("other", "input")),
    "mm": Product(mm, ("input", "mat2"), ("input", "mat2")),
    "addmm": Product(addmm, ("input", "mat1", "mat2"), ("mat1", "mat2"), ("beta", "alpha")),
    "einsum": Product(einsum, ("equation", "first", "second"), ("first", "second")),
}


def arguments_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """A product's arguments by name; None if it has others than those that its function here takes."""
    product = PRODUCTS[name]
    if name == "einsum" and len(args) == 2 and isinstance(args[1], tuple | list):
        args = args[0], *args[1]
    named = {product.parameters[i]: value for i, value in enumerate(args[: len(product.parameters)])}
    named.update({key: value for key, value in kwargs.items() if not (key == "out" and value is None)})
    is_known = all([key in product.parameters or key in product.keywords for key in named])
    is_whole = all([isinstance(named.get(factor), Tensor) for factor in product.factors])
    return named if is_known and is_whole and len(args) <= len(product.parameters) else None
