"""Independent models of the library, in NumPy and ml_dtypes. They read a recipe's fields and call nothing."""

import ml_dtypes
import numpy as np
import torch

from fp8func import Delayed, Dynamic, Static

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NUMPY = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}
LARGEST = {E4M3: 448.0, E5M2: 57344.0}
SLACK = {E4M3: 2**2, E5M2: 2**8}
OPERANDS = ("input", "weight", "grad_output")


def to_numpy(tensor):
    return tensor.detach().float().cpu().numpy()


def amax(values):
    return np.abs(values[np.isfinite(values)]).max(initial=np.float32(0))


def as_seen(values, operand):
    """A weight goes through bfloat16, and stays finite."""
    if operand != "weight":
        return values
    largest = np.float32(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
    rounded = np.clip(values, -largest, largest).astype(ml_dtypes.bfloat16).astype(np.float32)
    return np.where(np.isfinite(values), rounded, values)


def scale_of(amax, dtype=E4M3, margin=0, power_of_two=False):
    scale = float(np.float32(amax) / np.float32(LARGEST[dtype])) * 2.0**margin
    scale = min(max(scale, 2.0**-126), 2.0**126)
    return np.float32(2.0 ** np.ceil(np.log2(scale)) if power_of_two else scale)


def cast(values, scale, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.clip(values * (np.float32(1) / scale), -LARGEST[dtype], LARGEST[dtype])
        return np.where(np.isfinite(values), scaled, np.float32("nan")).astype(NUMPY[dtype])


def dtype_of(scaling, operand="input"):
    tensorwise = getattr(scaling, "granularity", "tensorwise") == "tensorwise"
    return scaling.dtype or (E5M2 if operand == "grad_output" and tensorwise else E4M3)


def quantize(values, scaling, operand="input"):
    """A matrix's float8 data, the scale of each block, and the float64 values that they stand for."""
    dtype, (rows, columns) = dtype_of(scaling, operand), values.shape
    values, granularity = as_seen(values, operand), getattr(scaling, "granularity", "tensorwise")
    height, width = {"tensorwise": (rows, columns), "rowwise": (1, columns)}.get(granularity, granularity)

    def scale(block):
        if isinstance(scaling, Static):
            return scale_of(scaling.amax, dtype)
        return scale_of(amax(block), dtype, getattr(scaling, "margin", 0), scaling.power_of_two)

    bands = [values[i : i + height] for i in range(0, rows, height)]
    scales = np.array([[scale(band[:, j : j + width]) for j in range(0, columns, width)] for band in bands])
    spread = scales.repeat(height, 0).repeat(width, 1)[:rows, :columns]
    data = cast(values, spread, dtype)
    return data, scales, data.astype(np.float64) * spread


class DelayedModel:
    """Delayed scaling of one operand."""

    def __init__(self, scaling: Delayed, operand="input"):
        self.scaling, self.dtype = scaling, dtype_of(scaling, operand)
        self.history, self.scale, self.initialized = [0.0] * scaling.history_len, 0.0, False

    def scale_of(self, amax):
        return float(scale_of(amax, self.dtype, self.scaling.margin, self.scaling.power_of_two))

    def misses(self, amax):
        clips = amax > np.float32(self.scale * LARGEST[self.dtype])
        return clips or self.scale > SLACK[self.dtype] * self.scale_of(amax)

    def dequantized(self, values):
        trusted = self.initialized and not (self.scaling.guard and self.misses(amax(values)))
        scale = np.float32(self.scale if trusted else self.scale_of(amax(values)))
        return cast(values, scale, self.dtype).astype(np.float64) * scale

    def record(self, amax):
        if amax > 0:
            self.history[0] = max(self.history[0], float(amax))
            self.scale, self.initialized = max(self.scale, self.scale_of(amax)), True

    def update(self):
        if self.history[0] > 0:
            self.scale, self.history = self.scale_of(max(self.history)), [0.0, *self.history[:-1]]

    def assert_matches(self, operand):
        assert operand.amax_history.tolist() == self.history
        assert (operand.scale.item(), operand.initialized.item()) == (self.scale, self.initialized)


def float8_layer(x, w, g, recipe, bias=None, models=None):
    """Output, grad_input and grad_weight in float64, from float8 operands. `models` hold any state."""
    exact_operands = [t.detach().double().cpu().reshape(-1, t.shape[-1]).numpy() for t in (x, w, g)]
    X, W, G = exact_operands

    def rounded(values, operand):
        if models and operand in models:
            return models[operand].dequantized(as_seen(values.astype(np.float32), operand))
        return quantize(values.astype(np.float32), getattr(recipe, operand), operand)[2]

    def gemm(name, a, a_operand, b, b_operand):
        if name not in recipe.high_precision:
            a, b = rounded(a, a_operand), rounded(b, b_operand)
        return (torch.from_numpy(a) @ torch.from_numpy(b).T).to(x.device)

    y = gemm("output", X, "input", W, "weight").reshape(g.shape)
    grad_x = gemm("grad_input", G, "grad_output", W.T, "weight").reshape(x.shape)
    grad_w = gemm("grad_weight", G.T, "grad_output", X.T, "input")
    return y if bias is None else y + bias.detach().double(), grad_x, grad_w


def exact_layer(x, w, g, bias=None):
    """Output, grad_input and grad_weight of `F.linear` in float64."""
    x, w = (t.detach().double().requires_grad_() for t in (x, w))
    y = torch.nn.functional.linear(x, w, None if bias is None else bias.detach().double())
    return y.detach(), *torch.autograd.grad(y, (x, w), g.double())


def torchao_cast(tensor, scaling: Dynamic):
    """torchao's float8 data and dequantizing scales."""
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    rowwise = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    out = hp_tensor_to_float8_dynamic(
        tensor,
        dtype_of(scaling),
        LinearMMConfig(),
        round_scales_to_power_of_2=scaling.power_of_two,
        **(rowwise if scaling.granularity == "rowwise" else {}),
    )
    return out._data, 1 / out._scale


def torchao_layer(x, w, g, recipe_name):
    """Output, grad_input and grad_weight of torchao's emulated float8 layer."""
    import dataclasses

    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter(w.clone())
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe_name), emulate=True)
    layer, x = convert_to_float8_training(layer, config=config), x.clone().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, layer.weight), g)
