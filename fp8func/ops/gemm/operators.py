"""The GEMM as stages call it: on symbols, on plain tensors, or through torch's dispatcher."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fp8func import compat, tracing
from fp8func.formats import FORMATS
from fp8func.ops import library
from fp8func.ops.gemm import checks, cublaslt, scaled, together
from fp8func.ops.spec import GemmSpec
from fp8func.ops.values import Extent, Float8, Product, required
from fp8func.recipe import TENSOR


def _as_float8(spec: GemmSpec, b: Float8) -> Float8:
    return Float8(b.data.view(FORMATS[spec.b_format].dtype), b.scale) if b.data.dtype == torch.uint8 else b


@tracing.planned
def multiply(
    spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None, out: Tensor | None, adds: bool
) -> Tensor:
    """`a @ b.T + bias` without its padding, on symbols or plain tensors.

    If `out` is given, the result is written to it, or added to it if `adds`.
    """
    b = _as_float8(spec, b)
    if is_native := scaled.is_native(spec, a.data.device):
        checks.check_matmul(_into_new_tensor, spec, a, b, bias)
    if is_native and spec.a_block == TENSOR and a.data.ndim == 2:
        layout = scaled.product_layout(spec, a, b, extent, bias)
        target = tracing.empty("product", layout, a.data) if out is None else out
        if target.dtype == layout.dtype and cublaslt.takes(a, b, bias, target):
            cublaslt.multiply(spec.fast_accum, a, b, bias, target, adds)
            return target
    product = scaled.product(spec, a, b, extent, bias)
    if out is None:
        return product
    tracing.call(Tensor.add_ if adds else Tensor.copy_, out, product)
    return out


def _into_new_tensor(spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None) -> Tensor:
    return multiply(spec, a, b, extent, bias, None, False)


@functools.cache
def spec_from(text: str) -> GemmSpec:
    return GemmSpec(*library.from_text(text))


def _run(text: str, rows: int, columns: int, depth: int, *tensors: Any) -> Tensor:
    a_data, a_scale, b_data, b_scale, bias, total = tensors
    a, b = Float8(a_data, a_scale), Float8(b_data, b_scale)
    return multiply(spec_from(text), a, b, Extent(rows, columns, depth), bias, total, total is not None)


def _run_out_of_place(*args: Any) -> Tensor:
    *others, addend = args
    return _run(*others, None if addend is None else addend.clone(memory_format=torch.contiguous_format))


def _run_in_place(*args: Any) -> None:
    _run(*args)


_ARGUMENTS = (
    "str spec, SymInt rows, SymInt columns, SymInt depth, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale,"
    " Tensor? bias"
)
_matmul = library.define_gemm(
    f"matmul({_ARGUMENTS}, Tensor? addend) -> Tensor",
    _run_out_of_place,
    lambda spec, rows, columns, depth, a, *_: a.new_empty(
        *a.shape[:-2], rows, columns, dtype=spec_from(spec).out_dtype
    ),
    lambda spec, rows, columns, depth, *_, out_shape: 2 * math.prod(out_shape) * depth,
)
_add_matmul = library.define(f"add_matmul_({_ARGUMENTS}, Tensor(a!) total) -> ()", _run_in_place, lambda *_: None)
register_flop_formula(_add_matmul.overloadpacket)(
    lambda spec, rows, columns, depth, *_, **__: 2 * rows * columns * depth
)


def matmul(
    spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    """`a @ b.T + bias + addend`. The addend may be overwritten, since cuBLAS adds in place at almost no cost."""
    if tracing.is_direct(*a, *b, bias, addend):
        return multiply(spec, a, b, extent, bias, addend, addend is not None)
    if addend is None or not compat.may_mutate(addend):
        return _matmul(library.as_text(spec), *extent, *a, *b, bias, addend)
    _add_matmul(library.as_text(spec), *extent, *a, *b, bias, addend)
    return addend


def matmul_together(spec: GemmSpec, products: Sequence[Product], is_summed: bool) -> list[Tensor] | None:
    """Several products, or just their sum, from one launch; or None, if they must run one by one."""
    if spec.a_block != TENSOR or any(each.a.data.ndim != 2 or each.b.data.ndim != 2 for each in products):
        return None
    if not all(tracing.is_direct(*each.a, *each.b, each.bias, each.addend) for each in products):
        return None
    if not scaled.is_native(spec, products[0].a.data.device):
        return None
    products = [each._replace(b=_as_float8(spec, each.b)) for each in products]
    outs = [_output_of(spec, each) for each in products[: 1 if is_summed else None]]
    if any(out.dtype != spec.out_dtype for out in outs):
        return None
    if not together.takes(spec, products, outs * len(products) if is_summed else outs):
        return None
    first = products[0]
    what = "summed GEMMs" if is_summed else "GEMMs"
    checks.check_matmul(functools.partial(_product_twice, is_summed), spec, first.a, first.b, first.bias, what)
    together.multiply_together(spec, products, outs)
    return outs


def _output_of(spec: GemmSpec, product: Product) -> Tensor:
    if product.addend is not None:
        return product.addend
    return tracing.empty("product", scaled.product_layout(spec, *product[:4]), product.a.data)


def _product_twice(is_summed: bool, spec: GemmSpec, *product: Any) -> Tensor:
    """For the first-use check: run a product twice in one launch, and return the second result or the sum.

    With `spec.emulate` it gives the expected value, by the reference.
    """
    if spec.emulate:
        return _into_new_tensor(spec, *product) * (1 + is_summed)
    return required(matmul_together(spec, [Product(*product)] * 2, is_summed))[-1]
