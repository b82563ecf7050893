"""The pure functions. `plan.py` has the mathematics; `autograd.py` runs it under any transform."""

from fp8func.functional.fused import rms_norm_linear, swiglu_mlp
from fp8func.functional.grad import value_and_grad
from fp8func.functional.linear import linear
from fp8func.functional.quantize import QuantizedTensor, QuantizedWeight, quantize, quantize_weight
from fp8func.functional.remat import remat

__all__ = [
    "QuantizedTensor",
    "QuantizedWeight",
    "linear",
    "quantize",
    "quantize_weight",
    "remat",
    "rms_norm_linear",
    "swiglu_mlp",
    "value_and_grad",
]
