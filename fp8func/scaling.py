"""From an amax to a scale, the guard's rule, and the cast itself, in plain torch.

The Triton kernels repeat these rules bit for bit. Divisions go through float64 because float32 division on a
GPU is not correctly rounded, and differs between eager and compiled code.
"""

import torch
from torch import Tensor

from fp8func.compat.bitcast import bitcast
from fp8func.recipe import TENSOR, Block, Rule


def finite_abs(x: Tensor) -> Tensor:
    """Magnitudes in float32, with 0 for NaN and infinity: an amax is over finite elements only."""
    return x.float().abs().nan_to_num(0.0, 0.0)


def as_bfloat16(x: Tensor) -> Tensor:
    """The nearest bfloat16 values, in float32. Finite values stay finite.

    Weights go through this before their cast. One bfloat16 value in 16 lies halfway between two e4m3 values, so a
    wider copy of a bfloat16 checkpoint would otherwise jump by a whole float8 step on the smallest update.
    The arithmetic is on the bits because the compiler drops a conversion there and back.
    """
    x, largest = x.float(), torch.finfo(torch.bfloat16).max
    bits = bitcast(x.clamp(-largest, largest), torch.int32)
    rounded = bitcast((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000, torch.float32)
    return torch.where(x.abs() < torch.inf, rounded, x)


def as_seen(x: Tensor, rule: Rule) -> Tensor:
    """The values that a cast measures and quantizes."""
    return as_bfloat16(x) if rule.via_bfloat16 and x.dtype != torch.bfloat16 else x


def sound_amaxes(history: Tensor) -> Tensor:
    """A history with 0 for whatever cannot be an amax. Other libraries may overwrite a buffer with anything."""
    return torch.where((history > 0) & (history < torch.inf), history, 0.0)


def prediction(scale: Tensor, initialized: Tensor) -> Tensor:
    """The scale that a state predicts; or 0 if it has none, or holds a value that `scale_of` never gives."""
    return torch.where(torch.logical_and(initialized, (scale >= 2.0**-126) & (scale <= 2.0**126)), scale, 0.0)


def power_of_two_above(x: Tensor) -> Tensor:
    """The smallest power of two that is not below `x`, which must be positive, normal and float32."""
    return bitcast((bitcast(x, torch.int32) + 0x007FFFFF) & 0x7F800000, torch.float32)


def scale_of(amax: Tensor, rule: Rule) -> Tensor:
    """The dequantizing scale for an amax. The clamp keeps both it and its reciprocal normal."""
    scale = (amax.double() / rule.largest).float() * 2.0**rule.margin
    scale = scale.clamp(2.0**-126, 2.0**126)
    return power_of_two_above(scale) if rule.power_of_two else scale


def missed(amax: Tensor, scale: Tensor, rule: Rule) -> Tensor:
    """Whether a predicted scale would clip, or would flush small values to zero."""
    return (amax > scale * rule.largest) | (scale > rule.slack * scale_of(amax, rule))


def choose_scale(amax: Tensor, rule: Rule, scale: Tensor | None, initialized: Tensor | None) -> Tensor:
    """The scale that a cast ends up with, given the true amax and a delayed operand's prediction."""
    if rule.kind == "static":
        return scale_of(torch.full_like(amax, rule.amax), rule)
    if scale is None or initialized is None:
        return scale_of(amax, rule)
    trusted = prediction(scale, initialized) > 0
    trusted = trusted & ~missed(amax, scale, rule) if rule.guard else trusted
    return torch.where(trusted, scale, scale_of(amax, rule))


def record(
    amax: Tensor, rule: Rule, history: Tensor, scale: Tensor, initialized: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A delayed operand's leaves after it has seen `amax`. They can only grow, and an amax of 0 changes none."""
    seen = amax > 0
    current = torch.maximum(sound_amaxes(history[..., :1]), amax.unsqueeze(-1))
    return (
        torch.cat([current, history[..., 1:]], -1),
        torch.where(seen, torch.maximum(prediction(scale, initialized), scale_of(amax, rule)), scale),
        torch.logical_or(initialized, seen),
    )


def to_float8(x: Tensor, scale: Tensor, rule: Rule) -> Tensor:
    """Finite values saturate; the others become NaN. torch's own cast does neither on every version."""
    x, largest = x.float(), rule.largest
    scaled = (x * scale.double().reciprocal().float()).clamp(-largest, largest)
    return torch.where(x.abs() < torch.inf, scaled, torch.nan).to(rule.dtype)


def block_amax(x: Tensor, block: Block) -> Tensor:
    """The amax of each block of the last two axes, ragged blocks included; a scalar per matrix if tensorwise."""
    magnitudes = finite_abs(x)
    for axis, extent in zip((-2, -1), block, strict=True):
        size = magnitudes.shape[axis]
        if extent == 1:
            continue
        extent = extent or max(size, 1)
        count = -(-size // extent) if block[axis] else 1
        if count * extent != size:
            padding = (0, 0) * (-1 - axis) + (0, count * extent - size)
            magnitudes = torch.nn.functional.pad(magnitudes, padding)
        magnitudes = magnitudes.unflatten(axis, (count, extent)).amax(axis)
    return magnitudes[..., 0, 0] if block == TENSOR else magnitudes


def spread(scale: Tensor, block: Block, shape: torch.Size) -> Tensor:
    """Scales repeated over their blocks, so that they broadcast against a tensor of `shape`."""
    if block == TENSOR:
        return scale[..., None, None]
    for axis, extent in zip((-2, -1), block, strict=True):
        if extent > 1:
            scale = scale.repeat_interleave(extent, axis)
        if extent:
            scale = scale.narrow(axis, 0, shape[axis])
    return scale


def packed(scales: Tensor) -> Tensor:
    """MXFP8's scales as Blackwell reads them: one exponent byte each, in groups of 512 for 128 x 128 values.

    Within a group, the axes from slowest to fastest are the row modulo 32, the row divided by 32, and the block along
    the row.
    """
    exponents = (bitcast(scales, torch.int32) >> 23).to(torch.uint8)
    return exponents.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32)).transpose(-4, -2).flatten(-4)


def unpacked(scale: Tensor) -> Tensor:
    """Any cast's scales in float32, in the order of their blocks."""
    if scale.dtype != torch.uint8:
        return scale
    exponents = scale.unflatten(-1, (-1, 32, 4, 4)).transpose(-4, -2).flatten(-5, -3).flatten(-2)
    return bitcast(exponents.int().clamp(min=1) << 23, torch.float32)


def dequantize(data: Tensor, scale: Tensor, block: Block) -> Tensor:
    """The float32 values that float8 data stand for."""
    return data.float() * spread(unpacked(scale), block, data.shape)
