"""Float8 linear layers as pure functions: `y, state = fp8func.linear(x, w, state)`."""

from fp8func.functional import (
    QuantizedTensor,
    QuantizedWeight,
    linear,
    quantize,
    quantize_weight,
    remat,
    value_and_grad,
)
from fp8func.recipe import Delayed, Dynamic, Recipe, Static
from fp8func.state import (
    LinearState,
    ScaleState,
    init_state,
    load_state_dict,
    merge_state,
    state_dict,
    tree,
    update_state,
)

__version__ = "0.1.0"

__all__ = [
    "Delayed",
    "Dynamic",
    "LinearState",
    "QuantizedTensor",
    "QuantizedWeight",
    "Recipe",
    "ScaleState",
    "Static",
    "init_state",
    "linear",
    "load_state_dict",
    "merge_state",
    "quantize",
    "quantize_weight",
    "remat",
    "state_dict",
    "tree",
    "update_state",
    "value_and_grad",
]
