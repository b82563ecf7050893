"""What traces or transforms the running code: the compiler, export, torch.func or a dispatch mode."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8func.compat.lookup import FUNC, LAYER, private

# torch.func and torch.compile see only containers registered here.
pytree = private("utils._pytree", "passing states through torch's transforms")

# Whether any torch.func transform is running.
in_transform: Callable[[], bool] = private("_C._are_functorch_transforms_active", LAYER)
_dispatch_modes: Callable[[], int] = private("_C._len_torch_dispatch_stack", LAYER)
_is_wrapped = private("_C._functorch.is_functorch_wrapped_tensor", FUNC)
_unwrapped = private("_C._functorch.get_unwrapped", FUNC)
_level = private("_C._functorch.maybe_get_level", FUNC)
_batch_axis = private("_C._functorch.maybe_get_bdim", FUNC)
forward_ad = private("autograd.forward_ad", LAYER)


def is_intercepted() -> bool:
    """Whether anything traces, transforms or watches operators."""
    return torch.compiler.is_compiling() or in_transform() or _dispatch_modes() > 0


def is_eager() -> bool:
    """Whether operators just run, and no tensor carries a tangent."""
    return not (torch.compiler.is_compiling() or in_transform() or _dispatch_modes() or forward_ad._current_level >= 0)


_is_fake_mode = private("_guards:detect_fake_mode", LAYER, lambda: None)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether torch.export is running. When torch 2.11's Dynamo traces torch's own test, that is always true."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _traced_depth() -> int:
    translator = private("_dynamo.symbolic_convert:InstructionTranslator", "compiling a float8 layer")
    depth, tracer = 0, translator.current_tx().output.current_tracer
    while (tracer := tracer.parent) is not None:
        depth += 1
    return depth


def subgraph_depth() -> int:
    """How many bodies of `cond`, `scan` or a checkpoint Dynamo is inside. A body may mutate nothing outside it."""
    return _traced_depth() if torch.compiler.is_dynamo_compiling() else 0


_comptime = private("_dynamo.comptime:comptime", "a compiled loop over a stack of weights")
_constant = private("_dynamo.variables:ConstantVariable", "a compiled loop over a stack of weights")


def _find_origin(context: Any) -> None:
    """Runs while Dynamo traces `iterated_from`. It follows the graph's `getitem` nodes back to a known tensor."""
    tensor, origin = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker() for name in ("tensor", "origin")
    )
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    known = {each.as_proxy().node: each for each in effects.id_to_variable.values() if type(each) is type(tensor)}
    node = tensor.as_proxy().node
    indices: list[Any] = []
    while node not in known and node.target is operator.getitem:
        node, index = node.args
        indices.insert(0, _constant.create(index))
    if node in known:
        origin.items.extend([known[node], *indices])


def iterated_from(tensor: Tensor) -> list[Any]:
    """For an item that Dynamo got by iterating over a tensor subclass: `[tensor, *indices]`, or [] if unknown."""
    origin: list[Any] = []
    _comptime(_find_origin)
    return origin


def is_outermost() -> bool:
    """Whether this code runs, or is compiled, under no transform, export or higher-order operator."""
    return not (in_transform() or is_exporting() or subgraph_depth())


def is_faked() -> bool:
    """Whether new tensors would be fake ones, as while a model is exported or its memory estimated."""
    return _dispatch_modes() > 0 and _is_fake_mode() is not None


_Functional = private("_subclasses.functional_tensor:FunctionalTensor", "")


def may_mutate(tensor: Tensor) -> bool:
    """Whether the compiler traces this tensor under functionalization, which accepts our in-place operator.

    `scan` traces its body's backward pass in another way, which refuses that operator.
    """
    return type(tensor) is _Functional and not in_transform()


def is_functionalized(tensor: Tensor) -> bool:
    """Whether the compiler is recording this tensor's operators, under any transforms."""
    while _is_wrapped(tensor):
        tensor = _unwrapped(tensor)
    return type(tensor) is _Functional


def has_memory_budget() -> bool:
    """Whether the compiler has been asked to recompute more than it usually does, everywhere or in this region."""
    general = getattr(private("_functorch.config:", "", object), "activation_memory_budget", 1)
    return torch.fx.traceback.get_current_meta().get("custom", {}).get("_region_activation_memory_budget", general) < 1


def is_traced() -> bool:
    """Whether the compiler, an export, a transform or forward mode is at work."""
    return torch.compiler.is_compiling() or in_transform() or is_faked() or forward_ad._current_level >= 0


_interpreters = private("_C._functorch.get_interpreter_stack", FUNC)


def count_transforms(kind: str) -> int:
    return sum(layer.key().name == kind for layer in _interpreters() or ())


def forward_mode_depth() -> int:
    """How many forward-mode derivatives are being taken. A Function's `jvp` is wrong under two."""
    dual = int(forward_ad._current_level >= 0)  # compiled graphs do not set this
    return max(dual, count_transforms("Jvp")) if in_transform() else dual


def in_vmap() -> bool:
    """Whether a vmap is running, at any depth."""
    return in_transform() and count_transforms("Vmap") > 0


def largest_over_ended_vmaps(tensor: Tensor) -> Tensor:
    """Unwrap a tensor that escaped from transforms which have ended, taking the maximum over each batch."""
    running = max([layer.level() for layer in _interpreters() or ()], default=0)
    axes: list[int] = []
    while _is_wrapped(tensor) and not 0 < _level(tensor) <= running:
        if (axis := _batch_axis(tensor)) >= 0:
            axes = [axis, *[each + (each >= axis) for each in axes]]
        tensor = _unwrapped(tensor)
    return tensor.amax(axes) if axes else tensor


def fake_tensor_maker() -> Callable[[Tensor], Tensor]:
    """Makes tensors whose operators give only shapes. Unlike meta tensors, they keep their device and autocast."""
    mode = private("_subclasses.fake_tensor:FakeTensorMode", "transform")
    return mode(allow_non_fake_inputs=True, static_shapes=True).from_tensor


# The batching behind `is_grads_batched` and `jacobian(vectorize=True)`, which takes no custom operators.
is_legacy_batched: Callable[[Tensor], bool] = private("_C._functorch.is_legacy_batchedtensor", FUNC, lambda _: False)


def uncompiled(function: Any) -> Any:
    """The function that `torch.compile` was given. `__wrapped__` would also skip a user's decorator."""
    compiled = getattr(function, "_torchdynamo_wrapper_id", None) == id(function)
    return function._torchdynamo_orig_callable if compiled else function


# The value of a number that the compiler made symbolic, which it then guards on.
concrete: Callable[[float], float] = private("fx.experimental.symbolic_shapes:guard_scalar", LAYER, float)


# A context that suspends torch.func. Under a transform, a generator's state comes back wrapped and cannot be set again.
outside_transforms = private("_C._DisableFuncTorch", "remat")


# `wrap_traced(wrapper, fn)`: Dynamo makes a graph of `fn`, and calls `wrapper(graph)` on its tensors without tracing
# the wrapper. Dynamo treats torch.utils.checkpoint in the same way, but that does nothing under torch.func.
wrap_traced = private("_higher_order_ops.wrap:dynamo_bypassing_wrapper", "remat in a compiled transform")
DispatchMode: Any = private("utils._python_dispatch:TorchDispatchMode", "", object)
without_dispatch_modes = private("utils._python_dispatch:_disable_current_modes", "fuse")
