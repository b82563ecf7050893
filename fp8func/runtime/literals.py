"""Trees of named tuples as plain ones, which the compiler can keep as constants, and an operator can take as text."""

from typing import Any

import torch

from fp8func import compat
from fp8func.ops import Float8, Operand, Route, Scales, Source
from fp8func.runtime.packing import Place
from fp8func.stages.adapters import SavedAdapter
from fp8func.stages.call import Adapter, Call, Layer, LayerOptions, Loss, Options, Predictions, Ranks, WeightShape
from fp8func.stages.experts import SavedExperts
from fp8func.stages.linear import SavedLayer, SavedLinear
from fp8func.stages.mlp import SavedMLP

_NAMED: tuple[Any, ...] = (
    Call, Layer, Adapter, Loss, Predictions, WeightShape, Options, LayerOptions, Place, Ranks,
    Scales, Operand, Float8, Source, Route, SavedLayer, SavedAdapter, SavedLinear, SavedMLP, SavedExperts,
)  # fmt: skip
_MAKERS: dict[str, Any] = {"tuple": tuple, "list": list, "dtype": lambda name: getattr(torch, *name)}
_MAKERS |= {kind.__name__: kind._make for kind in _NAMED}


def untyped(node: Any) -> Any:
    """The tree as plain tuples, each of which starts with its type's name.

    A named tuple would become a node of the compiler's graph, and DDP cannot split a graph at such a node.
    """
    if isinstance(node, tuple | list):
        name = "tuple" if type(node) is tuple else "list" if type(node) is list else type(node).__name__
        return (name, *[untyped(child) for child in node])
    if isinstance(node, torch.dtype):
        return "dtype", str(node).removeprefix("torch.")
    is_number = isinstance(node, int | float | torch.SymInt)
    return compat.concrete(node) if is_number else node  # no cache key may hold a symbolic value


def typed(node: Any) -> Any:
    return _MAKERS[node[0]](map(typed, node[1:])) if isinstance(node, tuple) else node
