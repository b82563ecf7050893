"""Run a model or a loss function once, in high precision, with a meter on every linear layer."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8func.diagnostics.meter import Meter
from fp8func.diagnostics.names import counted, label_of, named_states
from fp8func.diagnostics.report import Report
from fp8func.diagnostics.tap import tapped
from fp8func.functional import grouped_linear, linear, value_and_grad
from fp8func.functional.grad import graph_nodes
from fp8func.functional.linear import apply, layer_of
from fp8func.nn.candidates import candidates, is_grouped, is_linear
from fp8func.nn.experts import STACKS, bias_of, form_of, in_order, run_experts, weight_names
from fp8func.nn.linear import Float8Layer
from fp8func.nn.torchtitan import is_titan_experts
from fp8func.recipe import PRESETS, Recipe, as_recipe
from fp8func.stages.call import Call
from fp8func.state.foreign import flatten_any, flatten_states
from fp8func.state.types import LinearState, PyTree, is_state

Recipes = Iterable[Recipe | str] | Mapping[str, Recipe | str] | Recipe | None


def diagnose(model: nn.Module, run: Callable[[nn.Module], Tensor], *, recipes: Recipes = None) -> Report:
    """Compare recipes with high precision, layer by layer, on the loss that `run(model)` returns.

    `recipes` is a list of recipes and presets' names, or a dict of them by label; by default, the presets. The
    model may be converted or not. It is left as it was, and so are its gradients and the random generators.

    >>> model, x = torch.nn.Linear(16, 32), torch.randn(4, 16)
    >>> report = diagnose(model, lambda model: model(x).square().mean(), recipes=["delayed", "rowwise"])
    >>> [row["recipe"] for row in report.rows]
    ['delayed', 'rowwise']
    """
    labelled = _labelled(recipes)
    modules, skipped = _layers(model)
    if not callable(run):
        raise TypeError(f"run must be a function from the model to its loss, got {type(run).__name__}")
    layers = {name: _parts(name, module) for name, module in modules.items()}
    meters = {
        name: Meter(labelled, layer.fp8_state() if isinstance(layer, Float8Layer) else None)
        for parts in layers.values()
        for name, layer in parts.items()
    }
    with _isolated(model.parameters()), _preserved(model), contextlib.ExitStack() as stack:
        # A frozen encoder in evaluation would hand its layers nested tensors.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # Every layer's output depends on this scalar. So taking its gradient runs the backward pass through all layers,
        # frozen or not, without computing any parameter's gradient.
        anchor = torch.zeros((), device="cpu", requires_grad=True)
        for name, module in modules.items():
            states = [LinearState(None, None, None, tapped(meters[part], Recipe.dynamic())) for part in layers[name]]
            forward = _linear if is_linear(module) else _grouped if is_grouped(module) else _experts
            stack.enter_context(_redirected(module, partial(forward, module, states, anchor)))
        _backward(run(model), anchor)
    return _report(meters, labelled, skipped)


def diagnose_fn(fn: Callable[..., Any], params: PyTree, state: PyTree, *args: Any, recipes: Recipes = None) -> Report:
    """`diagnose` for `fn(params, state, *args) -> (loss, state)`. A layer's name is its path in `state`.

    >>> def loss_fn(w, state, x):
    ...     y, state = fp8func.linear(x, w, state)
    ...     return y.square().mean(), state
    >>> report = diagnose_fn(loss_fn, torch.randn(32, 16), fp8func.init_state(), torch.randn(4, 16), recipes="rowwise")
    >>> [row["recipe"] for row in report.rows]
    ['rowwise']
    """
    labelled = _labelled(recipes)
    states, structure = flatten_states(state, "diagnose_fn")
    meters = {name: Meter(labelled, each) for name, each in named_states(state, "diagnose_fn").items()}
    tensors = [leaf for leaf in flatten_any((params, args))[0] if isinstance(leaf, Tensor)]
    each = iter(meters.values())
    observed = [
        dataclasses.replace(s, recipe=tapped(next(each), s.recipe)) if is_state(s) else s.clone() for s in states
    ]
    with _isolated(tensors):
        leaves, like_params = flatten_any(params)
        detached = like_params.unflatten([leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves])
        # `value_and_grad` still takes gradients under `no_grad`, but builds no graph to differentiate them again.
        with torch.no_grad():
            value_and_grad(fn)(detached, structure.unflatten(observed), *args)
    return _report({name: meters[name] for name in sorted(meters, key=counted)}, labelled, {})


def _labelled(recipes: Recipes) -> dict[str, Recipe]:
    if isinstance(recipes, Mapping):
        labelled = {str(label): as_recipe(recipe) for label, recipe in recipes.items()}
    else:
        given = PRESETS if recipes is None else recipes
        if isinstance(given, Recipe | str):
            given = [given]
        labelled = {label_of(recipe): recipe for recipe in map(as_recipe, given)}
    if not labelled:
        raise ValueError("recipes is empty; name at least one, or leave it out to compare the presets")
    return labelled


def _layers(model: nn.Module) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """The layers to measure, and why `convert` would leave each of the others."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"diagnose takes a torch.nn.Module, got {type(model).__name__}; see diagnose_fn")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("DistributedDataParallel would wait for gradients that never come; pass model.module")
    if any(hasattr(parameter, "placements") or parameter.is_meta for parameter in model.parameters()):
        raise ValueError("diagnose needs whole weights; call it after loading the model and before sharding it")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("diagnose would initialize this model's lazy layers; run the model once first")
    found = [
        (name, module, "diagnose does not measure torchtitan's experts" if is_titan_experts(module) else reason)
        for name, module, reason in candidates(model, experts=True)
    ]
    skipped = {name: reason for name, _, reason in found if reason}
    if len(skipped) == len(found):
        cause = "".join(f"\n  {name or 'the model'}: {reason}" for name, reason in skipped.items())
        raise ValueError(f"diagnose found no layer to measure:{cause or ' the model has no nn.Linear or Conv1D'}")
    return {name: layer for name, layer, reason in found if not reason}, skipped


@contextlib.contextmanager
def _isolated(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Run eagerly and with gradients, and restore the random generators of the tensors' devices afterwards."""
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    with (
        torch.random.fork_rng(gpus),
        torch.compiler.set_stance("force_eager"),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@contextlib.contextmanager
def _preserved(model: nn.Module) -> Iterator[None]:
    """Let the model work on copies of its buffers, and restore its modes and gradients."""
    modes = [(module, module.training) for module in model.modules()]
    grads = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    copies = {buffer: buffer.detach().clone() for buffer in model.buffers()}
    try:
        for parameter, _ in grads:
            parameter.grad = None
        for module, name, buffer in buffers:
            setattr(module, name, copies[buffer])
        yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter, grad in grads:
            parameter.grad = grad
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


def _parts(name: str, module: nn.Module) -> dict[str, nn.Module | None]:
    """A module's layers under the names that they have once it is converted."""
    if is_linear(module) or is_grouped(module):
        return {name: module}
    return {f"{name}.{child}".lstrip("."): getattr(module, child, None) for child in STACKS}


def _linear(layer: Any, states: list[LinearState], anchor: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = (*args, *kwargs.values())  # nn.Linear and Conv1D name their argument differently
    w = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
    bias = w.new_zeros(len(w)) if layer.bias is None else layer.bias
    return linear(x, w, states[0], bias=bias + anchor.to(bias))[0]


def _grouped(layer: Any, states: list[LinearState], anchor: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return grouped_linear(x + anchor.to(x), layer.weight, offsets, states[0], bias=layer.bias)[0]


def _experts(module: Any, states: list[LinearState], anchor: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    pairs = [(getattr(module, name), bias_of(module, name)) for name in weight_names(module)]
    layers = [layer_of(w.mT if form_of(module).is_transposed else w, bias, states[0], True) for w, bias in pairs]

    def run(which: slice, call: Call) -> Sequence[Tensor]:
        return apply(call._replace(layers=tuple(layers[which])), states[which])[0]

    x, *routing = in_order(module, args, kwargs)
    return run_experts(module, layers[0].weight, run, x + anchor.to(x), *routing)


@contextlib.contextmanager
def _redirected(layer: Any, forward: Callable[..., Tensor]) -> Iterator[None]:
    replaced = vars(layer).get("forward")
    layer.forward = forward
    try:
        # A fused module skips the calls of its children unless one of them has a hook.
        with layer.register_forward_pre_hook(lambda *_: None):
            yield
    finally:
        del layer.forward
        if replaced is not None:
            layer.forward = replaced


def _backward(loss: Any, anchor: Tensor) -> None:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
        got = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else None
        raise TypeError(
            f"run must return a floating-point scalar loss, got {got or type(loss).__name__}; "
            "return, for example, model(**batch).loss"
        )
    if any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes([loss])):
        raise ValueError("reentrant checkpointing hides its layers' gradients; pass use_reentrant=False")
    if not loss.requires_grad or torch.autograd.grad(loss, anchor, allow_unused=True)[0] is None:
        raise ValueError(
            "the loss that run returned has no gradient for any linear layer; "
            "compute it from the model that run is given, without torch.no_grad() or .detach()"
        )


def _report(meters: dict[str, Meter], recipes: dict[str, Recipe], skipped: dict[str, str]) -> Report:
    seen = {name: meter for name, meter in meters.items() if meter.amax}
    if not seen:
        raise ValueError("the loss used no linear layer; pass the states that it is given to fp8func.linear")
    idle = {name: "the loss did not use it on this batch" for name in meters if name not in seen}
    # All layers use one token count: an expert sees few tokens, but its gradient is that of the mean over all.
    samples = max(meter.differentiated for meter in seen.values())
    rows = [meter.row(name, label, samples) for name, meter in seen.items() for label in recipes]
    return Report(rows, recipes, skipped | idle)
