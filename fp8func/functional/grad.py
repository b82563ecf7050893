"""`value_and_grad`: gradients, and the amaxes of grad_output that only the backward pass sees."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8func import compat, scaling
from fp8func.functional.quantize import QuantizedWeight
from fp8func.ops import probe
from fp8func.state.foreign import Structure, flatten_any, flatten_states
from fp8func.state.stack import Group, group_operands, stack, ungroup
from fp8func.state.types import LinearState, ProbedState, PyTree, ScaleState, is_state, was_used

Value = TypeVar("Value")

_HOOKS = (
    "torch.utils.checkpoint and other saved-tensor hooks do not work inside fp8func.value_and_grad, as they "
    "do not inside torch.func.grad; use fp8func.remat"
)

_BOOLS = (
    "torch's scan and cond cannot differentiate a body that returns a bool, as a state's `initialized` is; return "
    "fp8func.tree.map(torch.Tensor.float, state) from the body, and restore the dtypes outside it"
)


def record_probes(group: Group, probes: Tensor) -> Group:
    """A group of operands after it has seen the amaxes in its stacked probe cotangents."""
    return Group(group.rule, group.places, scaling.record(probe.decode(probes), group.rule, *group.leaves))


def _grad_output(leaf: LinearState | Tensor) -> ScaleState | None:
    return leaf.grad_output if isinstance(leaf, LinearState) else None


def _zero_probe(g: ScaleState) -> Tensor:
    return g.scale.new_zeros(()).expand(*g.scale.shape, probe.BUCKETS)


def _with_probe(state: Any, zeros: Tensor | None) -> Any:
    if zeros is None or (g := state.grad_output) is None:
        return state
    return LinearState(
        state.input, state.weight, ProbedState(g.amax_history, g.scale, g.initialized, zeros), state.recipe
    )


def _without_probe(node: Any) -> Any:
    return ScaleState(node.amax_history, node.scale, node.initialized) if isinstance(node, ProbedState) else node


def _has_aux_first(result: Any) -> bool:
    """Whether this is `((loss, aux), state)`, as from a transformed function."""
    return isinstance(result[0], tuple | list) and len(result[0]) == 2


def _split_result(
    result: Any, structure: Structure, given: list[LinearState], has_aux: bool
) -> tuple[Tensor, list[Any], Any]:
    form = "(loss, (state, aux))" if has_aux else "(loss, state)"
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"the loss function must return {form}, got {type(result).__name__}; return its new state too")
    loss, state, aux = result[0], result[1], None
    if _has_aux_first(result):
        if not has_aux:
            raise TypeError("the loss function returned a pair in place of its loss; pass has_aux=True for (loss, aux)")
        loss, aux = loss
    elif has_aux:
        if not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"with has_aux=True the loss function must return {form} or ((loss, aux), state)")
        state, aux = state
    if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.is_floating_point()):
        got = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"the loss function must return {form} with a floating-point scalar loss, got {got}")
    states, returned = flatten_any(state, is_state)
    kinds = [LinearState if is_state(old) else Tensor for old in given]
    if returned.paths() != structure.paths() or not all(isinstance(*pair) for pair in zip(states, kinds, strict=True)):
        raise TypeError(
            f"the loss function must return {form} with a state of the structure that it got, {structure}, "
            f"but returned {returned}; return every layer's state, and pass has_aux=True for anything else"
        )
    for old, new in (pair for pair in zip(given, states, strict=True) if is_state(pair[0])):
        if old.recipe.key != new.recipe.key:
            raise ValueError(f"the loss function got a state of {old.recipe} but returned one of {new.recipe}")
        if old.grad_output is not None and old.grad_output.scale.shape != new.grad_output.scale.shape:
            raise ValueError("the loss function returned a state stacked by vmap; use merge_state(state, dim=0)")
    return loss, states, aux


@torch.compiler.allow_in_graph
def _warn_if_used(zeros: Tensor, name: str) -> Tensor:
    if was_used(zeros):
        warnings.warn(
            f"a layer ran with the state{f' {name!r}' if name else ''}, but the loss function returned that state "
            "unchanged, so the layer's scales will never be predicted; return the new state that the layer gave",
            stacklevel=1,
        )
    return zeros


def _check_renewed(given: list[Any], returned: list[Any], probes: dict[int, Tensor], structure: Structure) -> None:
    """Warn of states that a layer ran with, but that came back unchanged.

    A layer that casts its input in the forward pass always returns a new tensor as the input's history.
    """
    stale = [
        i
        for i in probes
        if given[i].input is not None
        and returned[i].input.amax_history is given[i].input.amax_history
        and "output" not in given[i].recipe.high_precision
    ]
    names = structure.names() if stale else []
    for i in stale:
        _warn_if_used(probes[i], names[i])


def graph_nodes(outputs: Sequence[Tensor], stop: Sequence[Any] = ()) -> Iterator[Any]:
    """Each autograd node that `outputs` depend on. The search does not enter the nodes in `stop`."""
    seen = {None, *stop}
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(out).node for out in outputs if out.requires_grad]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending.extend(child for child, _ in node.next_functions)


def _eager_grad(fn: Callable[..., Any], primals: list[Tensor]) -> tuple[Any, Any]:
    """`torch.func.grad_and_value` by plain autograd, which needs far less host time, and frees as it goes.

    As there, the results stay differentiable if anything that they depend on requires grad.
    """
    outer = torch.is_grad_enabled()
    with torch.enable_grad():
        leaves = [p.view_as(p) if outer and p.requires_grad else p.detach().requires_grad_() for p in primals]
        with compat.refuse_saved_tensor_hooks(_HOOKS):
            loss, rest = fn(leaves)
        own = {id(leaf) for leaf in leaves}
        sources = (node.variable for node in graph_nodes([loss, *rest[1]]) if hasattr(node, "variable"))
        nested = outer and any(source.requires_grad and id(source) not in own for source in sources)
        grads: Sequence[Tensor | None] = [None] * len(leaves)
        if loss.requires_grad:
            grads = torch.autograd.grad(loss, leaves, create_graph=nested, allow_unused=True)
    for leaf in leaves:
        if leaf.is_leaf:  # otherwise an enclosing call would take it for a user's tensor that requires grad
            leaf.requires_grad_(False)
    filled = [torch.zeros_like(leaf) if grad is None else grad for grad, leaf in zip(grads, leaves, strict=True)]
    return filled, (loss, rest) if nested else compat.pytree.tree_map_only(Tensor, Tensor.detach, (loss, rest))


def _differentiate(fn: Callable[..., Any], primals: list[Tensor]) -> tuple[Any, Any]:
    if not torch.compiler.is_compiling():
        if torch.is_inference_mode_enabled():
            raise RuntimeError("value_and_grad cannot differentiate under torch.inference_mode(); use torch.no_grad()")
        if primals and not (compat.in_transform() or compat.forward_mode_depth()):
            try:
                return _eager_grad(fn, primals)
            except (AssertionError, RuntimeError) as error:
                if "outs_to_grad length" in str(error):
                    raise RuntimeError(_BOOLS) from error
                raise
    return torch.func.grad_and_value(fn, has_aux=True)(primals)


def _is_weight(node: object) -> bool:
    return isinstance(node, QuantizedWeight)


def _sources(weights: list[Any]) -> list[Tensor]:
    sources = [w.source if _is_weight(w) else w for w in weights]
    for source in sources:
        if not (isinstance(source, Tensor) and source.is_floating_point()):
            got = source.dtype if isinstance(source, Tensor) else type(source).__name__
            raise TypeError(f"params must hold floating-point tensors only, got {got}; pass the rest as arguments")
    return sources


def _record_cotangents(given: list[LinearState], states: list[LinearState], cotangents: dict[int, Tensor]) -> list[Any]:
    """The returned states with grad_output's amaxes recorded, and this call's probes taken off."""
    groups = [
        record_probes(group, stack([cotangents[layer].detach() for layer, _ in group.places]))
        for group in group_operands(states, (2,))
    ]
    # Inside another value_and_grad, as in MAML, a state keeps that one's probe.
    outer = [g.probe if isinstance(g, ProbedState) else None for g in [_grad_output(leaf) for leaf in given]]
    return [_with_probe(new, zeros) for new, zeros in zip(ungroup(states, groups), outer, strict=True)]


class _Aux:
    """Carries the parts of `aux` that are not tensors past torch.func.grad, which can return only tensors."""

    is_first: bool  # the function returned `((loss, aux), state)`, and not `(loss, (state, aux))`

    def strip(self, aux: Any) -> list[Tensor]:
        aux = compat.pytree.tree_map(_without_probe, aux, is_leaf=lambda node: isinstance(node, ProbedState))
        leaves, self.structure = compat.pytree.tree_flatten(aux)
        self.others = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def restore(self, tensors: list[Tensor]) -> Any:
        leaves = list(tensors)
        for i, leaf in self.others.items():
            leaves.insert(i, leaf)
        return compat.pytree.tree_unflatten(leaves, self.structure)


def _evaluate(fn: Callable[..., Any], has_aux: bool, params: Any, state: Any, args: Any, kwargs: Any) -> Any:
    weights, like_params = flatten_any(params, _is_weight)
    given, structure = flatten_states(state, "value_and_grad, as its second argument,")
    probes = {i: _zero_probe(g) for i, g in enumerate([_grad_output(leaf) for leaf in given]) if g is not None}
    count, carrier = len(weights), _Aux()

    def inner(primals: list[Tensor]) -> tuple[Tensor, Any]:
        zeros = dict(zip(probes, primals[count:], strict=True))
        pairs = zip(weights, primals[:count], strict=True)
        live = [dataclasses.replace(w, source=p) if _is_weight(w) else p for w, p in pairs]
        states = [_with_probe(layer, zeros.get(i)) for i, layer in enumerate(given)]
        result = fn(like_params.unflatten(live), structure.unflatten(states), *args, **kwargs)
        loss, states, aux = _split_result(result, structure, given, has_aux)
        _check_renewed(given, states, zeros, structure)
        carrier.is_first = _has_aux_first(result)
        return loss, (states, carrier.strip(aux))

    grads, (loss, (states, aux)) = _differentiate(inner, [*_sources(weights), *probes.values()])
    state = structure.unflatten(_record_cotangents(given, states, dict(zip(probes, grads[count:], strict=True))))
    param_grads = like_params.unflatten(grads[:count])
    if carrier.is_first:
        return ((loss, carrier.restore(aux)), state), param_grads
    return (loss, (state, carrier.restore(aux)) if has_aux else state), param_grads


def value_and_grad(fn: Callable[..., Value], *, has_aux: bool = False) -> Callable[..., tuple[Value, PyTree]]:
    """Turn `fn(params, state, ...) -> (loss, state)` into a function that returns `((loss, state), grads)`.

    With `has_aux`, `fn` returns `(loss, (state, aux))`, or `((loss, aux), state)` as a transformed function does. The
    same form then replaces `(loss, state)` in the result. The returned state also records each grad_output's amax.
    `loss` is a scalar, and `grads` has the structure and shapes of `params`.

    >>> def loss_fn(w, state, x):
    ...     y, state = fp8func.linear(x, w, state)
    ...     return 3 * y.sum(), state
    >>> (loss, state), grad = value_and_grad(loss_fn)(torch.ones(1, 2), fp8func.init_state(), torch.ones(4, 2))
    >>> loss, grad, state.grad_output.amax_history[0]
    (tensor(24.), tensor([[12., 12.]]), tensor(3.))
    """
    if not callable(fn):
        raise TypeError(f"value_and_grad takes a loss function, got {type(fn).__name__}")

    def wrapped(params: Any, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _evaluate(fn, has_aux, params, state, args, kwargs)

    return wrapped
