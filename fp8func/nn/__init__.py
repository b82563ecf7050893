"""A thin layer of modules over `fp8func.functional`."""

from fp8func.nn.convert import convert, revert, to_inference
from fp8func.nn.functional_call import functional_call
from fp8func.nn.fused import RMSNormLinear, SwiGLUMLP
from fp8func.nn.grouped import GroupedLinear
from fp8func.nn.linear import Linear
from fp8func.nn.state import get_state, set_state
from fp8func.nn.update import update_after_step, update_model

__all__ = [
    "GroupedLinear",
    "Linear",
    "RMSNormLinear",
    "SwiGLUMLP",
    "convert",
    "functional_call",
    "get_state",
    "revert",
    "set_state",
    "to_inference",
    "update_after_step",
    "update_model",
]
