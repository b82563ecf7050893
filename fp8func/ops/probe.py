"""How the backward pass reports an amax: as the cotangent of a zero tensor, the probe.

Cotangents add, and amaxes must not. So a probe is a histogram with four buckets per octave, and an amax is
written into the bucket that it falls in. One use reads back exactly. After a sum or a mean of several, the
highest bucket in use still bounds the largest within 1.25x.
"""

import torch
from torch import Tensor

from fp8func.compat.bitcast import bitcast

BUCKETS = 1024
SHIFT = 21  # a float32's bits above this are its exponent and two mantissa bits: its bucket
_LARGEST_BITS = 0x7F7FFFFF


def _indices(like: Tensor) -> Tensor:
    return torch.arange(BUCKETS, dtype=torch.int32, device=like.device)


def _bucket(amax: Tensor) -> Tensor:
    return bitcast(amax, torch.int32) >> SHIFT


def encode(amax: Tensor) -> Tensor:
    """Amaxes `[...]` as probes `[..., BUCKETS]`."""
    amax = amax.unsqueeze(-1)
    return torch.where(_indices(amax) == _bucket(amax), amax, 0.0)


def decode(probes: Tensor) -> Tensor:
    """The largest amax added into each probe, or its bucket's upper edge; 0 for an untouched probe."""
    top = torch.where(probes != 0, _indices(probes), 0).amax(-1, keepdim=True)
    content = probes.gather(-1, top.long())
    edge = bitcast(((top + 1) * 2**SHIFT).clamp(max=_LARGEST_BITS), torch.float32)
    return torch.where(_bucket(content) == top, content, edge).squeeze(-1)


def encode_all(like: Tensor, *amaxes: Tensor | None) -> Tensor:
    """The gradient of a module's probes, `[..., len(amaxes), BUCKETS]`. An amax that is None reports nothing."""
    return encode(torch.stack([torch.zeros_like(like) if amax is None else amax for amax in amaxes], -1))
