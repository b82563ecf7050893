"""The pure functions. `stages/` has their mathematics, and `runtime/` runs it."""

from fp8func.functional.experts import grouped_linear, swiglu_experts
from fp8func.functional.grad import value_and_grad
from fp8func.functional.linear import linear, linear_cross_entropy, mlp, rms_norm_linear, swiglu_mlp
from fp8func.functional.quantize import QuantizedTensor, QuantizedWeight, fake_quantize, quantize, quantize_weight
from fp8func.functional.remat import remat
from fp8func.functional.transform import transform
