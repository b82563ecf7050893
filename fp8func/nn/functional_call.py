"""Run a converted model as a pure function of its parameters and its float8 state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.functional.grad import graph_nodes
from fp8func.nn.inference import InferenceLayer
from fp8func.nn.state import match_layers
from fp8func.state.types import LinearState

_CHECKPOINTING = (
    "torch.utils.checkpoint inside functional_call would recompute with the model's own parameters and state, "
    "not the given ones; switch the model's checkpointing off, and wrap the call in fp8func.remat instead"
)

_SHARDED = (
    "FSDP computes with the parameters that it gathers, so those given to functional_call would get no gradient; "
    "call the model itself and use .backward(), or leave it unsharded and use fp8func.distributed.gather_weight"
)


def _call_refusing_checkpoints(model: nn.Module, params: Any, args: Any, kwargs: Any) -> Any:
    with compat.refuse_saved_tensor_hooks(_CHECKPOINTING):
        output = torch.func.functional_call(model, params, args, kwargs)
    if not compat.in_transform():  # a reentrant checkpoint uses no hooks; under a transform, torch refuses it

        def tensors(value: Any) -> list[Tensor]:
            return [leaf for leaf in compat.pytree.tree_leaves(value) if isinstance(leaf, Tensor)]

        earlier = [tensor.grad_fn for tensor in tensors((params, args, kwargs))]
        if any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(tensors(output), earlier)):
            raise RuntimeError(_CHECKPOINTING)
    return output


def _shared_entries(model: nn.Module, params: Mapping[str, Tensor]) -> list[tuple[Any, str, Any]]:
    """The parameters and buffers of modules that have two names, each as `(dict, key, tensor)`.

    `torch.func.functional_call` swaps such a module's tensors twice, and so fails to put the originals back.
    """
    first_names = {name for name, _ in model.named_modules()}
    named = list(model.named_modules(remove_duplicate=False))
    shared = {module for name, module in named if name not in first_names}
    entries = []
    for name, module in named:
        if module in shared:
            parameters, buffers = compat.own_tensors(module)
            entries += [(parameters, key, value) for key, value in parameters.items()]
            entries += [(buffers, key, value) for key, value in buffers.items() if f"{name}.{key}" in params]
    return entries


def _foreign_names(model: nn.Module, params: Mapping[str, Tensor]) -> list[str]:
    """The parameters for which `params` has another tensor than the model's own."""
    named = model.named_parameters(remove_duplicate=False)
    return [name for name, own in named if name in params and params[name] is not own]


def _refuse_sharded(model: nn.Module, names: list[str]) -> None:
    for prefix, module in model.named_modules():
        is_sharded = any([kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__])
        if is_sharded and any([not prefix or name.startswith(prefix + ".") for name in names]):
            raise NotImplementedError(_SHARDED)


def _refuse_replaced(given: dict[str, Tensor], params: Mapping[str, Tensor]) -> None:
    """Raise if the model replaced a given parameter. torch has then written the replacement into `params`."""
    if replaced := [name for name, tensor in given.items() if params[name] is not tensor]:
        params.update(given)  # type: ignore[attr-defined]
        raise NotImplementedError(
            f"the model replaced its parameter {replaced[0]!r} during functional_call, as offloading and sharding "
            "hooks do, so the given tensor would get no gradient; remove those hooks, or call the model itself"
        )


def functional_call(
    model: nn.Module,
    params: Mapping[str, Tensor],
    state: Mapping[str, LinearState],
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
) -> tuple[Any, dict[str, LinearState]]:
    """`torch.func.functional_call` with the float8 state passed in and returned, as `get_state` lays it out.

    The model's own parameters and float8 state are left untouched.

    >>> model = fp8func.convert(torch.nn.Sequential(torch.nn.Linear(16, 32)))
    >>> params, state = dict(model.named_parameters()), fp8func.get_state(model)
    >>> y, state = functional_call(model, params, state, (torch.full((4, 16), 3.0),))
    >>> y.shape, state["0"].input.amax_history[0]
    (torch.Size([4, 32]), tensor(3.))
    """
    layers = match_layers(model, state, "functional_call")
    is_compiling = torch.compiler.is_compiling()
    given = {} if is_compiling else {name: params[name] for name in _foreign_names(model, params)}
    _refuse_sharded(model, list(params) if is_compiling else list(given))
    slots = {name: [state[name]] for name in state}
    outer = [layer.fp8_slot for layer in layers.values()]  # not None if this call is inside another
    shared = _shared_entries(model, params)
    frozen = [module for module in model.modules() if isinstance(module, InferenceLayer) and not module.fp8_is_lent]
    try:
        for module in frozen:
            module.fp8_is_lent = True
        for name, layer in layers.items():
            layer.fp8_slot = slots[name]
        if is_compiling or not torch.is_grad_enabled():
            output = torch.func.functional_call(model, params, args, kwargs)  # type: ignore[arg-type]
        else:
            output = _call_refusing_checkpoints(model, params, args, kwargs)
    finally:
        for module in frozen:
            module.fp8_is_lent = False
        for store, key, value in shared:
            store[key] = value
        for layer, slot in zip(layers.values(), outer, strict=True):
            layer.fp8_slot = slot
    _refuse_replaced(given, params)
    return output, {name: slot[0] for name, slot in slots.items()}
