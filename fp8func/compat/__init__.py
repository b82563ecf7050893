"""Every use of a private torch API, each with the reason that no public one will do.

A name that a later torch lacks breaks only what needs it, when it is used, and says so.
"""

import importlib
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor


class Missing:
    """Stands for a name that torch no longer has."""

    def __init__(self, path: str, feature: str) -> None:
        self.message = (
            f"{feature} needs torch.{path}, which torch {torch.__version__} does not have; "
            "upgrade fp8func, or install an earlier torch"
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(self.message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self


def private(path: str, feature: str, public: Any = None) -> Any:
    """`torch.<path>`, in which a colon ends a module to import. `public` does the same more slowly."""
    module, _, name = path.rpartition(":")
    try:
        found = importlib.import_module(f"torch.{module}") if module else torch
        return operator.attrgetter(name)(found) if name else found
    except (AttributeError, ImportError):
        return public or Missing(path.replace(":", "."), feature)


_LAYER, _FUNC = "a float8 layer", "a float8 layer under torch.func"

# torch.func and torch.compile see only containers registered here.
pytree = private("utils._pytree", "passing states through torch's transforms")

# Several microseconds cheaper than torch.nn.functional.scaled_mm, which builds lists of enums.
scaled_mm = private("_scaled_mm", "a rowwise GEMM, or a tensorwise one without cuBLASLt,")

# Whether any torch.func transform is running.
in_transform: Callable[[], bool] = private("_C._are_functorch_transforms_active", _LAYER)
_dispatch_modes: Callable[[], int] = private("_C._len_torch_dispatch_stack", _LAYER)
_has_storage: Callable[[Tensor], bool] = private("_C._has_storage", _LAYER)
_forward_ad = private("autograd.forward_ad", _LAYER)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# The public forms of these cost several times as much, and a cast makes up to seven allocations.
current_device: Callable[[], int] = private("_C._cuda_getDevice", _LAYER, torch.cuda.current_device)
raw_stream: Callable[[int], int] = private(
    "_C._cuda_getCurrentRawStream", _LAYER, lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_current_gpu: Callable[..., Tensor] = private(
    "_C._dynamo.guards._empty_strided_cuda",
    _LAYER,
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# A Function's output must not be a view, or nobody could write to it in place.
unsafe_view: Callable[..., Tensor] = private(
    "ops.aten._unsafe_view.default._op", _LAYER, lambda y, shape: y.view(shape).clone()
)


def is_intercepted() -> bool:
    """Whether anything traces, transforms or watches operators."""
    return torch.compiler.is_compiling() or in_transform() or _dispatch_modes() > 0


_is_fake_mode = private("_guards:detect_fake_mode", _LAYER, lambda: None)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Traced by torch 2.11's Dynamo, torch's own function is always true."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _in_subgraph() -> bool:
    """While Dynamo traces: whether this is the body of `cond`, `scan` or a checkpoint, which must mutate nothing."""
    translator = private("_dynamo.symbolic_convert:InstructionTranslator", "compiling a float8 layer")
    return translator.current_tx().output.current_tracer.parent is not None


def is_outermost() -> bool:
    """Whether this code runs, or is compiled, under no transform, export or higher-order operator."""
    return not (in_transform() or is_exporting() or (torch.compiler.is_dynamo_compiling() and _in_subgraph()))


def is_faked() -> bool:
    """Whether new tensors would be fake ones, as while a model is exported or its memory estimated."""
    return _dispatch_modes() > 0 and _is_fake_mode() is not None


_Functional = private("_subclasses.functional_tensor:FunctionalTensor", "")


def may_mutate(tensor: Tensor) -> bool:
    """Whether the compiler is tracing this tensor in the one way that accepts our operator that writes in place.

    `scan` traces its body's backward pass in another, which refuses that.
    """
    return type(tensor) is _Functional and not in_transform()


def has_memory_budget() -> bool:
    """Whether the compiler has been asked to recompute more than it usually does, everywhere or in this region."""
    general = getattr(private("_functorch.config:", "", object), "activation_memory_budget", 1)
    return torch.fx.traceback.get_current_meta().get("custom", {}).get("_region_activation_memory_budget", general) < 1


def is_traced() -> bool:
    """Whether the compiler, an export, a transform or forward mode is at work."""
    return torch.compiler.is_compiling() or in_transform() or is_faked() or _forward_ad._current_level >= 0


def has_memory(tensor: Any) -> bool:
    """Autograd's lazy zeros, and wrappers that outlived their transform, have a plain type but no memory."""
    return type(tensor) in PLAIN_TYPES and _has_storage(tensor) and tensor.data_ptr() != 0


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether tensors own real memory and nothing traces or transforms them, so the dispatcher can be skipped."""
    if is_intercepted():
        return False
    for tensor in tensors:  # noqa: SIM110 - a generator would double the cost
        if not (tensor is None or has_memory(tensor)):
            return False
    return True


def is_direct(*tensors: Tensor | None) -> bool:
    """Whether tensors are plain and carry no tangents."""
    return is_plain(*tensors) and _forward_ad._current_level < 0


def is_dense(tensor: Any) -> bool:
    """Whether a kernel can read this by its address alone: real memory, aligned and contiguous."""
    return has_memory(tensor) and not tensor.data_ptr() % 16 and tensor.is_contiguous()


_traits, _KINDS = operator.attrgetter("dtype", "shape"), frozenset((*PLAIN_TYPES, type(None)))


def signature(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a launch depends on but addresses; None unless each tensor is dense, or None. Each loop runs in C."""
    if not _KINDS.issuperset(kinds := tuple(map(type, tensors))):
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    try:
        addresses = [*map(Tensor.data_ptr, given)]
    except RuntimeError:  # see `has_memory`
        return None
    if not all(addresses) or math.gcd(*addresses) % 16 or not all(map(Tensor.is_contiguous, given)):
        return None
    devices = [*map(Tensor.get_device, given)]
    return kinds, -1 if devices[0] < 0 else current_device(), *devices, *map(_traits, given)


_Guards = private("_C._dynamo.guards.TensorGuards", "", lambda *_, **__: SimpleNamespace(check=lambda *_: False))


def guards(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """The compiler's test for these tensors' types, dtypes, devices and layouts, at a tenth of `signature`'s cost."""
    return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def eager_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply` for plain tensors, less the Python code that looks for transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def wrap_calls(operator: Any, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put Python code before an operator's trip through the dispatcher, which compiled code gives no way to skip."""
    if (dispatch := getattr(operator, "_op", None)) is not None:
        operator._op = wrapper(dispatch)


_interpreters = private("_C._functorch.get_interpreter_stack", _FUNC)
_is_wrapped = private("_C._functorch.is_functorch_wrapped_tensor", _FUNC)
_unwrapped = private("_C._functorch.get_unwrapped", _FUNC)


def count_transforms(kind: str) -> int:
    return sum(layer.key().name == kind for layer in _interpreters() or ())


def forward_mode_depth() -> int:
    """How many forward-mode derivatives are being taken. A Function's `jvp` is wrong under two."""
    dual = int(_forward_ad._current_level >= 0)  # compiled graphs do not set this
    return max(dual, count_transforms("Jvp")) if in_transform() else dual


def in_vmap() -> bool:
    """Whether a vmap is running, at any depth."""
    return in_transform() and count_transforms("Vmap") > 0


# The batching behind `is_grads_batched` and `jacobian(vectorize=True)`, which takes no custom operators.
is_legacy_batched: Callable[[Tensor], bool] = private("_C._functorch.is_legacy_batchedtensor", _FUNC, lambda _: False)


_has_global_hooks = private("nn.modules.module:_has_any_global_hook", "a fused module")


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling a module does more than its forward method."""
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks) > 0 or bool(_has_global_hooks())


def is_watched(tensor: Tensor) -> bool:
    """Whether anything waits for this tensor's gradient."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def versions(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    """Counters that writes in place advance."""
    return tuple([tensor._version for tensor in tensors])


def uncompiled(function: Any) -> Any:
    """The function that `torch.compile` was given. `__wrapped__` would also skip a user's decorator."""
    compiled = getattr(function, "_torchdynamo_wrapper_id", None) == id(function)
    return function._torchdynamo_orig_callable if compiled else function


REPLICATE = "_replicate_for_data_parallel"  # the method by which nn.DataParallel copies a module


def children(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with a child that has two names under both, and with those that are None."""
    return module._modules


def set_members(module: torch.nn.Module, modules: dict[str, Any], parameters: dict[str, Any]) -> None:
    """Replace a module's children and parameters, with no check and no hook."""
    vars(module).update(_modules=modules, _parameters=parameters)


def is_tracked(tensor: Tensor | None) -> bool:
    """`requires_grad` at any level of nested transforms; the attribute shows the innermost only."""
    if tensor is None:
        return False
    while not (tensor.requires_grad or has_memory(tensor)) and _is_wrapped(tensor):
        tensor = _unwrapped(tensor)
    return tensor.requires_grad


_top_hooks = private("_C._autograd._top_saved_tensors_default_hooks", "a float8 layer's backward pass")
# Whether the running backward pass retains the graph.
keeps_graph: Callable[[], bool] = private("_C._autograd._get_current_graph_task_keep_graph", _LAYER, lambda: True)
_will_execute = private("_C._will_engine_execute_node", _LAYER, lambda node: True)


def will_run(node: Any) -> bool:
    """Whether the running backward pass will use a gradient that is sent to this node."""
    try:
        return _will_execute(node)
    except RuntimeError:  # which it raises for a leaf that `autograd.grad` asked for, and outside a backward pass
        return True


def has_saved_tensor_hooks() -> bool:
    """Whether activation checkpointing or offloading is intercepting saved tensors."""
    return _top_hooks(True) is not None


def saved_tensor_hook() -> int | None:
    """An identity for the innermost such interception."""
    return None if (hooks := _top_hooks(True)) is None else id(hooks[0])


@contextmanager
def refuse_saved_tensor_hooks(message: str) -> Iterator[None]:
    """Make new saved-tensor hooks raise, unless some are active already: torch cannot forbid only new ones."""
    if has_saved_tensor_hooks():
        yield
    else:
        with torch.autograd.graph.disable_saved_tensors_hooks(message):
            yield


# The value of a number that the compiler made symbolic, which it then guards on.
concrete: Callable[[float], float] = private("fx.experimental.symbolic_shapes:guard_scalar", _LAYER, float)


# Raises at once on a CPU. On a GPU it fails on the device, as torch's own losses do, so the host need not wait.
assert_async = private("_assert_async", "linear_cross_entropy")


def jagged_like(x: Any, values: Tensor) -> Tensor:
    """Other values in the sequences of a jagged tensor. Attention waits for the GPU unless it knows their lengths."""
    lengths = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(values, x.offsets(), jagged_dim=x._ragged_idx, **lengths)


_foreach_copy = private("_foreach_copy_", "update_model")
_foreach_zero = private("_foreach_zero_", "update_model")


def copy_all_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy a list of tensors in one operator call."""
    if targets:
        _foreach_copy(targets, sources)


def zero_all_(tensors: list[Tensor]) -> None:
    """Zero a list of tensors in one operator call."""
    if tensors:
        _foreach_zero(tensors)


# Functional collectives. The public ones mutate their argument, which transforms refuse.
_all_reduce, _all_gather, _reduce_scatter, _wait = (
    private(f"ops._c10d_functional.{name}", "a float8 collective")
    for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor")
)
_resolve_group = private("_C._distributed_c10d._resolve_process_group", "a float8 collective")


@torch.compiler.assume_constant_result
def group_name(group: Any) -> str:
    """The name under which functional collectives know a process group, or all the ranks of a mesh.

    Only a flattened mesh has one group for all its axes, and flattening has no public name.
    """
    if isinstance(group, torch.distributed.device_mesh.DeviceMesh):
        return (group if group.ndim == 1 else group._flatten()).get_group().group_name
    if isinstance(group, torch.distributed.ProcessGroup):
        return group.group_name
    raise TypeError(f"group must be a ProcessGroup that this rank belongs to, or a DeviceMesh, got {group!r}")


def all_reduce_max(tensor: Tensor, name: str) -> Tensor:
    """A functional all-reduce, waited for."""
    return _wait(_all_reduce(tensor, "max", name))


# Under a transform even a generator's state would come back wrapped, and could not be set again.
outside_transforms = private("_C._DisableFuncTorch", "remat")


def triton_launcher(compiled: Any) -> tuple[Any, tuple[Any, ...]]:
    """A compiled Triton kernel's launcher, and its arguments between the stream and the kernel's own.

    This is how Inductor launches; `compiled[grid]` adds profiling hooks that double the cost.
    """
    run, rest = compiled.run, (compiled.packed_metadata, None, None, None)
    if sys.modules["triton"].__version__.startswith("3.6."):  # its wrapper only adds scratch memory, and we need none
        return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *rest)
    return run, (compiled.function, *rest)


_WRAPPERS = "float8_all_gather, or reading a weight after to_inference,"
# For tensor subclasses that hold other tensors. Without the first, every call would pass through Python twice.
no_torch_function: Any = private("_C._disabled_torch_function_impl", _WRAPPERS)
wrapper_subclass: Any = private("Tensor._make_wrapper_subclass", _WRAPPERS)


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, with the defaults that are not None. Only an operator's schema tells."""
    schema = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.default_value is not None}
    return defaults | dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """What a call writes to."""
    given = named_arguments(operator, args, kwargs)
    return [given.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's parameter and buffer dicts. Assigning an attribute refuses the plain tensors of transforms."""
    return module._parameters, module._buffers


def all_gather_rows(tensor: Tensor, name: str, size: int) -> Tensor:
    """A functional all-gather along the first axis, waited for."""
    return _wait(_all_gather(tensor.contiguous(), size, name))


def reduce_scatter_rows(tensor: Tensor, name: str, size: int) -> Tensor:
    """A functional reduce-scatter of the sum along the first axis, waited for."""
    return _wait(_reduce_scatter(tensor.contiguous(), "sum", size, name))


def group_ranks(name: Any) -> list[int]:
    """The global ranks in the group that `group_name` named. Nothing public looks a group up by its name."""
    return torch.distributed.get_process_group_ranks(_resolve_group(name))


# `wrap_traced(wrapper, fn)`: Dynamo makes a graph of `fn`, and calls `wrapper(graph)` on its tensors without tracing
# that. torch.utils.checkpoint, which it treats likewise, does nothing under torch.func.
wrap_traced = private("_higher_order_ops.wrap:dynamo_bypassing_wrapper", "remat in a compiled transform")
DispatchMode: Any = private("utils._python_dispatch:TorchDispatchMode", "", object)
without_dispatch_modes = private("utils._python_dispatch:_disable_current_modes", "fuse")
