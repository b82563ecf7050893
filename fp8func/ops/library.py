"""Cast, transpose and matmul as torch operators, so that transforms and the compiler see them whole.

None has a derivative: they run only inside an autograd.Function's forward. Plain eager calls skip the
dispatcher, which would cost more than the launches.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import _torch
from fp8func.ops import gemm, reference, support
from fp8func.ops.spec import (
    NO_LEAVES,
    Cast,
    CastArgs,
    CastSpec,
    GemmSpec,
    Leaves,
    allocate,
    layout_for,
    pad,
    round_up,
)
from fp8func.recipe import TENSOR, Rule
from fp8func.state.stack import batch_first

_library = torch.library.Library("fp8func", "FRAGMENT")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator whose tensors may all have the same leading axes, which gives it a vmap rule."""
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8func::{name}", fake, lib=_library)
    operator = getattr(torch.ops.fp8func, name).default

    def batched(info: Any, dims: Any, *args: Any) -> tuple[Any, Any]:
        pairs = zip(args, dims, strict=True)
        out = operator(*(batch_first(a, dim, info.batch_size) if isinstance(a, Tensor) else a for a, dim in pairs))
        return out, [0] * len(out) if isinstance(out, list) else 0

    torch.library.register_vmap(operator, batched, lib=_library)
    return operator


@functools.cache
def _kernels() -> Any:
    from fp8func.ops import kernels  # imports Triton, which the reference path does not need

    return kernels


def _has_kernel(x: Tensor, spec: CastSpec) -> bool:
    # ptxas crashes on a kernel that writes rows of one element, as a layer with one output has.
    return not spec.emulate and support.is_native(x.device, spec.rule.block) and not (spec.rows and x.shape[-1] == 1)


def _run_cast(args: CastArgs, spec: CastSpec) -> Cast:
    if not (_has_kernel(args.x, spec) and args.x.numel()):
        return reference.cast(args, spec)
    return _kernels().cast(args, spec)


@functools.cache
def _cast_spec(text: str) -> CastSpec:
    rule, *rest = ast.literal_eval(text)
    return CastSpec(Rule(*rule), *rest)


def _present(out: Cast) -> list[Tensor]:
    return [tensor for tensor in out if tensor is not None]


_cast = _define(
    f"cast(str spec, Tensor x, {', '.join(f'Tensor? {name}' for name in CastArgs._fields[1:])}, Tensor? after)"
    " -> Tensor[]",
    lambda spec, *args: _present(_run_cast(CastArgs(*args[:-1]), _cast_spec(spec))),
    lambda spec, *args: _present(allocate(layout_for(CastArgs(*args[:-1]), _cast_spec(spec)), args[0].device)),
)


def cast(
    x: Tensor,
    spec: CastSpec,
    leaves: Leaves = NO_LEAVES,
    amaxes: tuple[Tensor | None, Tensor | None] = (None, None),
    extra: tuple[Tensor | None, Tensor | None] = (None, None),
    after: Tensor | None = None,
) -> Cast:
    """Cast a matrix as `spec` says; see `CastArgs` for the tensors.

    `after` is never read. It keeps the compiler from running the cast before that tensor exists, and so from
    moving a cast that is meant for the backward pass into the forward pass.
    """
    args = CastArgs(x, *leaves, *amaxes, *extra)
    if _torch.is_plain(x):
        return _run_cast(args, spec)
    results = iter(_cast(repr((tuple(spec.rule), *spec[1:])), *args, after))
    return Cast._make([None if buffer is None else next(results) for buffer in layout_for(args, spec)])


def bind_cast(spec: CastSpec) -> Callable[..., Sequence[Any]]:
    """`cast` without its checks, for plain, dense, aligned matrices that all look like the first call's.

    It takes the leading fields of `CastArgs`, and returns those of `Cast`.
    """
    bound: Any = None

    def run(
        x: Tensor, history: Any, scale: Any, initialized: Any = None, x_amax: Any = None, w_amax: Any = None
    ) -> Any:
        nonlocal bound
        args = (x, history, scale, initialized, x_amax, w_amax, None, None)
        if bound is not None:
            return bound(args)
        if _has_kernel(x, spec):
            bound = _kernels().bind_cast(CastArgs(*args), spec, x.shape[1])
        return _run_cast(CastArgs(*args), spec)

    return run


def _transposed_shape(data: Tensor) -> tuple[int, ...]:
    return (*data.shape[:-2], round_up(data.shape[-1], 16), round_up(data.shape[-2], 16))


def _run_transpose(data: Tensor, emulate: bool, after: Tensor | None = None) -> Tensor:
    shape = _transposed_shape(data)
    if emulate or not support.is_native(data.device, TENSOR) or data.ndim > 2 or not data.numel():
        return pad(data.mT, *shape[-2:]).clone(memory_format=torch.contiguous_format)
    return _kernels().transpose(data, data.new_empty(shape))


_transpose = _define(
    "transpose(Tensor data, bool emulate, Tensor? after) -> Tensor",
    _run_transpose,
    lambda data, emulate, after: data.new_empty(_transposed_shape(data)),
)


def transpose(data: Tensor, emulate: bool, after: Tensor | None = None) -> Tensor:
    """The other layout of tensorwise float8 data, padded."""
    return (_run_transpose if _torch.is_plain(data) else _transpose)(data, emulate, after)


@functools.cache
def _gemm_spec(text: str) -> GemmSpec:
    return GemmSpec(*ast.literal_eval(text))


_matmul = _define(
    "matmul(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, SymInt rows, SymInt columns,"
    " str spec) -> Tensor",
    lambda *args: gemm.matmul(*args[:-1], _gemm_spec(args[-1])),  # type: ignore[call-arg]
    lambda a, *args: a.new_empty(*a.shape[:-2], *args[-3:-1], dtype=getattr(torch, _gemm_spec(args[-1]).dtype)),
)


def matmul(
    a: Any, a_scale: Any, b: Any, b_scale: Any, bias: Tensor | None, rows: int, columns: int, spec: GemmSpec
) -> Tensor:
    """`a @ b.T + bias` for float8 data and their scales, `rows` by `columns`."""
    if _torch.is_plain(a) and (bias is None or _torch.is_plain(bias)):
        return gemm.matmul(a, a_scale, b, b_scale, bias, rows, columns, spec)
    return _matmul(a, a_scale, b, b_scale, bias, rows, columns, repr(tuple(spec)))


def _raise(cause: Tensor, message: str) -> Tensor:
    raise RuntimeError(message)


# Raises when it runs, not when it is traced: the compiler traces derivatives that nobody then asks for.
refuse = _define(
    "refuse(Tensor cause, str message) -> Tensor", _raise, lambda cause, message: cause.new_empty(cause.shape)
)
