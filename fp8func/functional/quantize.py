"""Tensors that are cast once and kept: any tensor for inspection, or a weight for many calls."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8func import compat, ops, scaling
from fp8func.ops import CastSpec, Float8, Operand, Scales, Source, required
from fp8func.ops.casts import grouped
from fp8func.ops.values import NO_SCALES
from fp8func.recipe import ROW, TENSOR, Dynamic, Recipe, Rule, Static, resolve
from fp8func.runtime import checks
from fp8func.state.types import LinearState, ScaleState, register


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Float8 `data` in the tensor's shape, and a float32 `scale` for each row or block of it."""

    data: Tensor
    scale: Tensor
    scaling: Dynamic | Static

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that the data stand for."""
        block = self.scaling._rule("e4m3").block
        if block in (TENSOR, ROW):
            return (self.data.float() * self.scale).to(dtype)
        data, scale = self.data, self.scale
        if scale.ndim != data.ndim or data.ndim < 2:  # the tensor was cast as one matrix of all its rows
            data, scale = _as_matrix(data), _as_matrix(scale)
        values = scaling.dequantize(data, scale, block)
        return values.reshape(self.data.shape).to(dtype)


register(QuantizedTensor, lambda _: ("data", "scale"), "scaling")


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1] if tensor.ndim else 1)


def quantize(tensor: Tensor, scaling: Dynamic | Static) -> QuantizedTensor:
    """Cast a tensor to float8 as a layer would. Rows run along the last axis. No gradient flows.

    The data have the tensor's shape. The scale is a scalar, or has one entry for each row or block.

    >>> quantize(torch.tensor([1.0, -448.0]), Dynamic()).dequantize()
    tensor([   1., -448.])
    """
    checks.floating("tensor", tensor)
    if hasattr(tensor, "placements"):
        raise NotImplementedError("a DTensor cannot be quantized; pass its .to_local() or its .full_tensor()")
    if not isinstance(scaling, Dynamic | Static):
        raise TypeError(f"quantize takes Dynamic() or Static(amax=...), got {scaling!r}; Delayed needs a state")
    rule, tensor = scaling._rule("e4m3"), tensor.detach()
    height, width = rule.block
    # A block that spans rows must stay within one matrix of a stack.
    matrices = tensor if height > 1 and tensor.ndim > 2 else _as_matrix(tensor)
    rows, columns = matrices.shape[-2:]
    literals = tuple([compat.concrete(each) if isinstance(each, float) else each for each in rule])
    # Off a GPU this asks for emulation, which avoids the warning about slow GEMMs: no GEMM runs here.
    data, scale = _cast_rows(matrices, literals, not tensor.is_cuda)
    if rule.block != TENSOR:
        scale = scale[..., : -(-rows // height), : -(-columns // width) if width else 1]
        scale = scale.reshape(*tensor.shape[:-1], scale.shape[1]) if height == 1 else scale
        scale = scale.reshape(()) if tensor.ndim == 0 else scale
    return QuantizedTensor(data[..., :rows, :columns].reshape(tensor.shape).contiguous(), scale.contiguous(), scaling)


def fake_quantize(tensor: Tensor, scaling: Dynamic | Static) -> Tensor:
    """`quantize(tensor, scaling).dequantize()` in the tensor's shape and dtype. Its derivative is the identity.

    >>> x = torch.tensor([17.5, 448.0], requires_grad=True)
    >>> y = fake_quantize(x, Dynamic())
    >>> y.tolist(), torch.autograd.grad(y.sum(), x)
    ([18.0, 448.0], (tensor([1., 1.]),))
    """
    values = quantize(tensor, scaling).dequantize(tensor.dtype)
    return values - (tensor.detach() - tensor)  # this subtracts exactly 0, and gives the derivative


@torch.compiler.allow_in_graph
def _cast_rows(matrix: Tensor, rule: tuple[Any, ...], emulate: bool) -> Float8:
    data, scale = required(ops.cast(CastSpec(Rule(*rule), rows=True, emulate=emulate), Source(matrix)).rows)
    return Float8(data, scaling.unpacked(scale))


@dataclass(frozen=True, repr=False, eq=False)
class QuantizedWeight:
    """A weight cast once, which `linear` takes in place of the weight. Its fields are not public."""

    source: Tensor  # where the gradient goes
    rows: Float8
    columns: Float8 | None  # if None, the backward pass derives them from the rows
    amax: Tensor | None  # the weight's amax, which a module reports through its probe
    recipe: Recipe

    def __repr__(self) -> str:
        return f"QuantizedWeight(shape={tuple(self.source.shape)}, {self.recipe.weight!r})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "data" in state:  # a pickle that holds the layouts as four tensors
            rows, columns = (Float8(state.pop("data" + end), state.pop("scale" + end)) for end in ("", "_t"))
            # A tensorwise cast has one scale for both layouts.
            columns = Float8(columns.data, rows.scale if columns.scale is None else columns.scale)
            state |= {"rows": rows, "columns": None if columns.data is None else columns}
        vars(self).update(state)

    def operand(self, recipe: Recipe) -> Operand:
        """The cast, for a layer with this recipe."""
        if self.recipe.key != recipe.key:
            fix = "pass the state that quantize_weight returned"
            if self.recipe.rules[1] != recipe.rules[1]:
                raise ValueError(
                    f"the weight was quantized with {self.recipe.weight!r}, but the state's recipe has "
                    f"{recipe.weight!r}; {fix}"
                )
            if "grad_input" in self.recipe.high_precision and "grad_input" not in recipe.high_precision:
                raise ValueError(
                    "the weight was quantized for a high-precision grad_input, but the state's recipe has a "
                    f"float8 one; {fix}"
                )
        return Operand(self.rows, self.columns, self.rows.scale, self.amax, None, Source(self.source))


_FIELDS = ("source", "rows", "columns", "amax")
register(QuantizedWeight, lambda w: [name for name in _FIELDS if getattr(w, name) is not None], "recipe")


def as_weight(w: Any, recipe: Recipe) -> Tensor | QuantizedWeight:
    """A weight that FSDP2 gathered in float8 becomes a `QuantizedWeight`. Any other is returned as it is.

    This is not a method of the gathered tensor, because Dynamo sees its inner tensors but not its methods.
    """
    if hasattr(w, "fp8_data"):
        if (
            w.fp8_data.dtype != recipe.rules[1].dtype
            or recipe.rules[1].block != TENSOR
            or recipe.high_precision not in ((), ("grad_weight",))
        ):
            raise ValueError(
                f"FSDP2 gathered this weight in float8, which {recipe} cannot use; pass its layer's recipe"
            )
        return QuantizedWeight(w, Float8(w.fp8_data, w.fp8_scale), None, w.fp8_amax, recipe)
    return w


def scales_of(state: ScaleState | None) -> Scales:
    return NO_SCALES if state is None else Scales(state.amax_history, state.scale, state.initialized)


@torch.compiler.allow_in_graph
def _cast_weight(key: str, w: Tensor, *scales: Tensor | None) -> Operand:
    recipe = resolve(key)
    report = "state" if recipe.weight.kind == "delayed" else ""
    needs_columns = "grad_input" not in recipe.high_precision
    spec = CastSpec(recipe.weight, True, needs_columns, report, recipe.emulate)
    cast = ops.cast if w.ndim == 2 else grouped.cast_stack
    return cast(spec, Source(w.detach()), Scales(*scales))._replace(source=None)


def quantize_weight(w: Tensor, state: LinearState) -> tuple[QuantizedWeight, LinearState]:
    """Cast a weight once for many calls, or a stack of them for experts, and record its amax in the state.

    The gradient still reaches `w`, through any number of backward passes. Cast again after `w` changes.
    `w` is `(out, in)` or `(groups, out, in)`.

    >>> cast, state = quantize_weight(torch.ones(2, 3), fp8func.init_state())
    >>> fp8func.linear(torch.ones(1, 3), cast, state)[0]
    tensor([[3., 3.]])
    """
    checks.state(state, "quantize_weight")
    (checks.stack if getattr(w, "ndim", 2) == 3 else checks.weight)(w)
    if hasattr(w, "placements"):
        raise NotImplementedError("quantize_weight takes no DTensor; pass the DTensor itself to linear")
    checks.placement(scales_of(state.weight), w.device)
    cast = _cast_weight(state.recipe.key, w, *scales_of(state.weight))
    recorded = None if cast.renewed is None else ScaleState(*cast.renewed)  # type: ignore[arg-type]
    quantized = QuantizedWeight(w, required(cast.rows), cast.columns, None, state.recipe)
    return quantized, LinearState(state.input, recorded, state.grad_output, state.recipe)
