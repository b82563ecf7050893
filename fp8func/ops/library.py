"""Cast, transpose and matmul as torch operators, so that transforms and the compiler see them whole.

None has a derivative: they run only inside an autograd.Function's forward. Plain eager calls skip the
dispatcher, which would cost more than the launches.
"""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fp8func import compat
from fp8func.compat import patches
from fp8func.ops import gemm, reference, shortcut, support
from fp8func.ops.producers import buffers_for
from fp8func.ops.spec import Buffer, CastSpec, GemmSpec, allocate, make, pad, picker, reader, remember, round_up
from fp8func.ops.values import NO_AMAXES, NO_SCALES, Amaxes, Extent, Float8, Operand, Scales, Source
from fp8func.recipe import MX, TENSOR, Rule
from fp8func.state.stack import batch_first

_library = torch.library.Library("fp8func", "FRAGMENT")


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], axis: int | None = 0, unbatched: str = ""
) -> Any:
    """An operator whose tensors may all have the same leading axes, which gives it a vmap rule."""
    name = schema.partition("(")[0]
    _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp8func::{name}", fake, lib=_library)
    operator = getattr(torch.ops.fp8func, name).default

    def batched(info: Any, dims: Any, *args: Any) -> tuple[Any, Any]:
        if unbatched:
            raise NotImplementedError(unbatched)
        pairs = zip(args, dims, strict=True)
        out = operator(*(batch_first(a, dim, info.batch_size) if isinstance(a, Tensor) else a for a, dim in pairs))
        return out, [0] * len(out) if isinstance(out, list) else axis

    torch.library.register_vmap(operator, batched, lib=_library)
    return operator


def _literal(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_literal, value))
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


def as_text(spec: tuple[Any, ...]) -> str:
    """A spec as an operator's argument, with its dtypes by name. Inductor's C++ wrapper escapes no double quote."""
    return repr(_literal(spec)).replace('"', "`")


def from_text(text: str) -> tuple[Any, ...]:
    return ast.literal_eval(text.replace("`", '"'))


GEMM_OPS: list[Any] = []


def define_gemm(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], flops: Callable[..., int], unbatched: str = ""
) -> Any:
    """An operator that is worth saving rather than computing again. With `unbatched`, that is vmap's error."""
    operator = define(schema, real, fake, unbatched=unbatched)
    register_flop_formula(operator.overloadpacket)(flops)
    patches.mark_compute_intensive(operator.overloadpacket)
    GEMM_OPS.append(operator)
    return operator


def is_current(x: Tensor) -> bool:
    """Whether operators that are bound to the current device may run where this tensor is."""
    return not x.is_cuda or x.get_device() == compat.current_device()


def has_kernel(x: Tensor, spec: CastSpec) -> bool:
    # ptxas crashes on a kernel that writes rows of one element, as a layer with one output has.
    suits = x.numel() > 0 and not (spec.rows and x.shape[-1] == 1)
    block = TENSOR if spec.rule.block == MX else spec.rule.block  # MXFP8's casts run even where its GEMM does not
    return not spec.emulate and support.is_native(x.device, block) and suits


class CastCall(NamedTuple):
    """One cast's arguments. An operator takes them flat, and gives its buffers in the order of their names."""

    spec: CastSpec
    source: Source
    scales: Scales
    earlier: Amaxes

    @staticmethod
    def of(text: str, tensors: Sequence[Any]) -> "CastCall":
        source, scales, earlier = tensors[:_SCALES], tensors[_SCALES:_AMAXES], tensors[_AMAXES : len(CAST_TENSORS)]
        return CastCall(_cast_spec(text), Source(*source), Scales(*scales), Amaxes(*earlier))

    def flat(self) -> tuple[Any, ...]:
        return as_text(self.spec), *self.source, *self.scales, *self.earlier

    def buffers(self) -> dict[str, Buffer]:
        return dict(sorted(buffers_for(self.spec, self.source.shape, self.scales.length).items()))

    def run(self) -> dict[str, Tensor]:
        return (support.kernels() if has_kernel(self.source.x, self.spec) else reference).cast(*self)

    def blank(self) -> dict[str, Tensor]:
        return allocate(self.buffers(), self.source.x.device)

    def operand(self, made: dict[str, Tensor]) -> Operand:
        return reader(tuple(made), self.spec)((*made.values(), None), self.source, self.scales)


@functools.cache
def _cast_spec(text: str) -> CastSpec:
    rule, *rest = from_text(text)
    return CastSpec(Rule(*rule), *rest)


def by_name(made: dict[str, Tensor]) -> list[Tensor]:
    return [made[name] for name in sorted(made)]


def bind_cast(spec: CastSpec, source: Source, scales: Scales, earlier: Amaxes) -> tuple[Any, tuple[str, ...]] | None:
    x = source.x
    suits = x.ndim == 2 and x.dtype != torch.float64 and is_current(x) and has_kernel(x, spec)
    return support.kernels().bind_cast(spec, source, scales, earlier) if suits else None


def _cast_shortcut(text: str, *tensors: Any) -> shortcut.Run | None:
    call = CastCall.of(text, tensors)
    if not (compat.signature(tensors) and (bound := bind_cast(*call))):
        return None
    run, pick = bound[0], picker(bound[1], list(call.buffers()))
    return lambda args: list(pick(run(args[1:])))


_SCALES, _AMAXES = len(Source._fields), len(Source._fields + Scales._fields)
CAST_TENSORS = (*Source._fields, *Scales._fields, *(f"{name}_amax" for name in Amaxes._fields))
_bound: dict[Any, Any] = {}
_cast = define(
    f"cast(str spec, {', '.join(f'Tensor? {name}' for name in CAST_TENSORS)}, Tensor? after) -> Tensor[]",
    lambda text, *tensors: by_name(CastCall.of(text, tensors).run()),
    lambda text, *tensors: by_name(CastCall.of(text, tensors).blank()),
)
shortcut.add(_cast, 1, _cast_shortcut)


def cast(
    spec: CastSpec, source: Source, scales: Scales = NO_SCALES, earlier: Amaxes = NO_AMAXES, after: Tensor | None = None
) -> Operand:
    """Cast a matrix as `spec` says.

    `after` is never read. It keeps the compiler from running the cast before that tensor exists, and so from
    moving a cast that is meant for the backward pass into the forward pass.
    """
    if not compat.is_intercepted() and (key := compat.signature(tensors := source + scales + earlier)):
        if (found := _bound.get((spec, key))) is None and (bound := bind_cast(spec, source, scales, earlier)):
            found = remember(_bound, (spec, key), (bound[0], reader(bound[1], spec)))
        if found is not None:
            return found[1](found[0](tensors), source, scales)
    call = CastCall(spec, source, scales, earlier)
    if compat.is_plain(*source, *scales):
        return call.operand(call.run())
    return call.operand(dict(zip(call.buffers(), _cast(*call.flat(), after), strict=True)))


def _transposed_shape(data: Tensor) -> tuple[int, ...]:
    return (*data.shape[:-2], round_up(data.shape[-1], 16), round_up(data.shape[-2], 16))


def _run_transpose(data: Tensor, emulate: bool, after: Tensor | None = None) -> Tensor:
    shape = _transposed_shape(data)
    if emulate or not support.is_native(data.device, TENSOR) or not data.numel():
        return pad(data.mT, *shape[-2:]).clone(memory_format=torch.contiguous_format)
    return support.kernels().transpose(data)


_transpose = define(
    "transpose(Tensor data, bool emulate, Tensor? after) -> Tensor",
    _run_transpose,
    lambda data, emulate, after: data.new_empty(_transposed_shape(data)),
)


def transpose(x: Float8, emulate: bool, after: Tensor | None = None) -> Float8:
    """The other layout of a tensorwise cast."""
    return Float8((_run_transpose if compat.is_plain(x.data) else _transpose)(x.data, emulate, after), x.scale)


@functools.cache
def gemm_spec(text: str) -> GemmSpec:
    return GemmSpec(*from_text(text))


_GemmArguments = tuple[GemmSpec, Float8, Float8, Extent, Tensor | None]


def _gemm_arguments(text: str, rows: int, columns: int, depth: int, *tensors: Any) -> _GemmArguments:
    """An operator's arguments as `gemm.matmul` takes them, up to the bias."""
    return gemm_spec(text), Float8(*tensors[:2]), Float8(*tensors[2:4]), Extent(rows, columns, depth), tensors[4]


def _real_matmul(*args: Any) -> Tensor:
    total = None if args[-1] is None else args[-1].clone(memory_format=torch.contiguous_format)
    return gemm.matmul(*_gemm_arguments(*args), total)


def _real_add_matmul(*args: Any) -> None:
    gemm.matmul(*_gemm_arguments(*args), args[-1])


_GEMM = (
    "str spec, SymInt rows, SymInt columns, SymInt depth, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale,"
    " Tensor? bias"
)
_matmul = define_gemm(
    f"matmul({_GEMM}, Tensor? addend) -> Tensor",
    _real_matmul,
    lambda spec, rows, columns, depth, a, *_: a.new_empty(
        *a.shape[:-2], rows, columns, dtype=getattr(torch, gemm_spec(spec).dtype)
    ),
    lambda spec, rows, columns, depth, *_, out_shape: 2 * math.prod(out_shape) * depth,
)
_add_matmul = define(f"add_matmul_({_GEMM}, Tensor(a!) total) -> ()", _real_add_matmul, lambda *_: None)
register_flop_formula(_add_matmul.overloadpacket)(
    lambda spec, rows, columns, depth, *_, **__: 2 * rows * columns * depth
)


def _matmul_shortcut(in_place: bool, *first: Any) -> shortcut.Run | None:
    overwrites_input = not in_place and first[-1] is not None  # `_real_matmul` copies that addend first
    if overwrites_input or not compat.signature(first[4:]):
        return None
    bound = gemm.bind(*_gemm_arguments(*first))

    def run(args: shortcut.Args) -> Tensor | None:
        out = bound(make(Float8, args[4:6]), make(Float8, args[6:8]), args[8], args[9])
        return None if in_place else out

    return run


shortcut.add(_matmul, 4, functools.partial(_matmul_shortcut, False))
shortcut.add(_add_matmul, 4, functools.partial(_matmul_shortcut, True))


def matmul(
    spec: GemmSpec, a: Float8, b: Float8, extent: Extent, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    """`a @ b.T + bias + addend`, which may overwrite the addend: cuBLAS adds in place at almost no cost."""
    if compat.is_plain(a.data, b.data, bias, addend):
        return gemm.matmul(spec, a, b, extent, bias, addend)
    if addend is None or not compat.may_mutate(addend):
        return _matmul(as_text(spec), *extent, *a, *b, bias, addend)
    _add_matmul(as_text(spec), *extent, *a, *b, bias, addend)
    return addend


def _raise(cause: Tensor, message: str) -> Tensor:
    raise RuntimeError(message)


# Raises when it runs, not when it is traced: the compiler traces derivatives that nobody then asks for.
refuse = define(
    "refuse(Tensor cause, str message) -> Tensor", _raise, lambda cause, message: cause.new_empty(cause.shape)
)

# 1, but the compiler cannot know that before `cause` exists.
one_after = define(
    "one_after(Tensor cause) -> Tensor", lambda cause: cause.new_ones(()), lambda cause: cause.new_empty(()), None
)

# An exported graph has no Function. This ties a result to its inputs, so that no gradient is lost in silence.
forward_only = define(
    "forward_only(Tensor y, Tensor[] inputs) -> Tensor", lambda y, _: y.clone(), lambda y, _: torch.empty_like(y)
)
_EXPORTED = "an exported float8 layer has no backward pass; train the model itself, and export it afterwards"
torch.library.register_autograd(
    forward_only,
    lambda ctx, g: (None, [refuse(g.sum(), _EXPORTED).to(dtype).expand(shape) for shape, dtype in ctx.inputs]),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", [(t.shape, t.dtype) for t in inputs[1]]),
    lib=_library,
)
