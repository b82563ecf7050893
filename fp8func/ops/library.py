"""How our operators are registered with torch, so that transforms and the compiler see each of them whole.

They have no derivatives, since they run only inside an autograd.Function.
"""

import ast
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fp8func.compat import patches
from fp8func.ops.spec import dtype_name
from fp8func.state.stack import batch_first

_library = torch.library.Library("fp8func", "FRAGMENT")


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], axis: int | None = 0, unbatched: str = ""
) -> Any:
    """Register an operator, with its real and its fake implementation.

    The operator must accept the same extra leading axes on all its tensors, which gives it a vmap rule. `axis` is the
    batch axis of its result. If `unbatched` is given, vmap raises an error with that message instead.
    """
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
    return dtype_name(value) if isinstance(value, torch.dtype) else value


def as_text(spec: tuple[Any, ...]) -> str:
    """A spec as a string, which an operator can take.

    Double quotes become backticks, because Inductor's C++ wrapper does not escape them.
    """
    return repr(_literal(spec)).replace('"', "`")


def from_text(text: str) -> tuple[Any, ...]:
    return ast.literal_eval(text.replace("`", '"'))


GEMM_OPS: list[Any] = []


def define_gemm(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], flops: Callable[..., int], unbatched: str = ""
) -> Any:
    """`define` for an operator with FLOPs to count, whose result the compiler should save and not recompute."""
    operator = define(schema, real, fake, unbatched=unbatched)
    register_flop_formula(operator.overloadpacket)(flops)
    patches.mark_compute_intensive(operator.overloadpacket)
    GEMM_OPS.append(operator)
    return operator


def _raise(cause: Tensor, message: str) -> Tensor:
    raise RuntimeError(message)


# This raises when it runs, and not when it is traced, since the compiler traces derivatives that may never be used.
refuse = define(
    "refuse(Tensor cause, str message) -> Tensor", _raise, lambda cause, message: cause.new_empty(cause.shape)
)

# This gives 1. The compiler cannot see that, so whatever is multiplied by the result must wait for `cause`.
one_after = define(
    "one_after(Tensor cause) -> Tensor", lambda cause: cause.new_ones(()), lambda cause: cause.new_empty(()), None
)

# An exported graph has no autograd.Function, so its gradients would be lost in silence. This operator ties a result
# to its inputs, and raises in the backward pass.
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
