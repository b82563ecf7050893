"""RMSNorm's backward pass, for the fused layers."""

from torch import Tensor

from fp8func import _torch


def rms_norm_backward(g: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `weight`. The formula serves the compiler, which fuses it with its neighbours."""
    if x.is_cuda and _torch.is_plain(g):
        grad_x, grad_weight = _torch.fused_rms_norm_backward(g, x, rstd, weight.to(x.dtype))
    else:
        normed, scaled = x.float() * rstd, g.float() * weight.float()
        grad_x = rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        grad_weight = (g.float() * normed).sum(0)
    return grad_x.to(x.dtype), grad_weight.to(weight.dtype)
