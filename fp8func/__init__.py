"""Float8 linear layers as pure functions: `y, state = fp8func.linear(x, w, state)`."""

import typing as _typing

from fp8func import diagnostics, distributed, hf
from fp8func.functional import (
    QuantizedTensor,
    QuantizedWeight,
    fake_quantize,
    grouped_linear,
    linear,
    linear_cross_entropy,
    mlp,
    quantize,
    quantize_weight,
    remat,
    rms_norm_linear,
    swiglu_experts,
    swiglu_mlp,
    transform,
    value_and_grad,
)
from fp8func.fusion import fuse
from fp8func.nn import (
    GroupedLinear,
    Linear,
    RMSNormLinear,
    SwiGLUMLP,
    convert,
    functional_call,
    get_state,
    revert,
    set_state,
    to_inference,
    update_after_step,
    update_model,
)
from fp8func.ops import GEMM_OPS
from fp8func.preparation import prepare
from fp8func.recipe import Delayed, Dynamic, Recipe, Static
from fp8func.state import (
    ScaleState,
    init_state,
    load_state_dict,
    merge_state,
    state_dict,
    tree,
    update_state,
)

if _typing.TYPE_CHECKING:
    from fp8func.state import LinearState
else:

    def __getattr__(name: str) -> type:
        """Whoever names `LinearState` may build one by hand, and so needs the patch that `init_state` would make."""
        if name != "LinearState":
            raise AttributeError(f"module 'fp8func' has no attribute {name!r}")
        from fp8func.state.types import LinearState, admit_states

        admit_states()
        globals()[name] = LinearState
        return LinearState

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "GEMM_OPS",
    "Delayed",
    "Dynamic",
    "GroupedLinear",
    "Linear",
    "LinearState",
    "QuantizedTensor",
    "QuantizedWeight",
    "RMSNormLinear",
    "Recipe",
    "ScaleState",
    "Static",
    "SwiGLUMLP",
    "convert",
    "diagnostics",
    "distributed",
    "fake_quantize",
    "functional_call",
    "fuse",
    "get_state",
    "grouped_linear",
    "hf",
    "init_state",
    "linear",
    "linear_cross_entropy",
    "load_state_dict",
    "merge_state",
    "mlp",
    "prepare",
    "quantize",
    "quantize_weight",
    "remat",
    "revert",
    "rms_norm_linear",
    "set_state",
    "state_dict",
    "swiglu_experts",
    "swiglu_mlp",
    "to_inference",
    "transform",
    "tree",
    "update_after_step",
    "update_model",
    "update_state",
    "value_and_grad",
]
