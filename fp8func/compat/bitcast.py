"""A tensor's bits as another dtype, under torch.func's transforms too."""

import torch
from torch import Tensor

from fp8func.compat.tracing import in_transform

_library = torch.library.Library("fp8func", "FRAGMENT")
_library.define("bitcast(Tensor tensor, ScalarType dtype) -> Tensor")
_library.impl("bitcast", lambda tensor, dtype: tensor.view(dtype).clone(), "CompositeExplicitAutograd")
torch.library.register_vmap(
    "fp8func::bitcast", lambda info, dims, tensor, dtype: (bitcast(tensor, dtype), dims[0]), lib=_library
)


def bitcast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.view(dtype)`, for which torch 2.11 has no vmap rule."""
    return torch.ops.fp8func.bitcast(tensor.detach(), dtype) if in_transform() else tensor.view(dtype)
