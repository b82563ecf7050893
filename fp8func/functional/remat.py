"""Activation checkpointing that works under torch.func, where torch.utils.checkpoint does not."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from fp8func import compat, ops
from fp8func.functional.transform.stand_in import call_through
from fp8func.ops import Float8, required
from fp8func.state.foreign import flatten_any
from fp8func.state.types import ProbedState, ScaleState, note_use, was_used

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)  # a graph with dynamic shapes may return these too
_RESULTS = (Tensor, type(None), int, float, complex, str, bytes, torch.dtype, torch.device, *_SYMBOLIC)


class _SameRandomValues(compat.DispatchMode):
    """Records the results of random operators in the first run, and replays them in the second.

    This is for compiled code, since a graph cannot set a generator back.
    """

    def __init__(self, drawn: list[Any]) -> None:
        super().__init__()
        self.drawn, self.again = drawn, iter(drawn) if drawn else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = compat.named_arguments(func, args, kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags or named.get("dropout_p", 1) == 0:
            return func(*args, **kwargs or {})
        written = [each for each in compat.written_arguments(func, args, kwargs or {}) if each is not None]
        if self.again is not None:
            out, values = next(self.again)
            for target, value in zip(written, values, strict=True):
                target.copy_(value)
            return written[0] if out is None else compat.pytree.tree_map_only(Tensor, torch.clone, out)
        # The first run needs no gradient, so attention would skip the log-sum-exp that the second run's backward reads.
        if "compute_log_sumexp" in named:
            out = func(**named | {"compute_log_sumexp": True})
        else:
            out = func(*args, **kwargs or {})
        drawn = None if written and out is written[0] else out, written
        self.drawn.append(compat.pytree.tree_map_only(Tensor, torch.clone, drawn))
        return out


class _Replay:
    """A call that can be repeated with the same random numbers and the same autocast."""

    results: list[int]  # which leaves of the result get a gradient

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any, traced: bool) -> None:
        self.fn, self.traced = fn, traced
        self.drawn: list[Any] = []  # the results of random operators, if it is traced
        self.leaves, self.structure = flatten_any((args, kwargs))
        tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.places = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)]
        self.tracked = [i for i, tensor in enumerate(tensors) if compat.is_tracked(tensor)]
        self.gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
        self.generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in self.gpus)]
        self.generators += [g for g in self.leaves if isinstance(g, torch.Generator) and g not in self.generators]
        self.generators = [] if traced else self.generators
        self.random = self._swap_random(None)
        kinds = ("cpu", "cuda") if self.gpus else ("cpu",)
        self.autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]

    def _swap_random(self, states: list[Tensor] | None) -> list[Tensor]:
        """Return the generators' states, and set them to `states` if those are given."""
        with compat.outside_transforms():
            previous = [generator.get_state() for generator in self.generators]
            for generator, state in zip(self.generators, states or (), strict=False):
                generator.set_state(state)
        return previous

    def take_tensors(self) -> list[Tensor]:
        """Hand over the tensor arguments. Autograd then holds them, and frees them after the backward pass."""
        tensors = [self.leaves[i] for i in self.places]
        self.leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return tensors

    def __call__(self, tensors: list[Tensor]) -> Any:
        args, kwargs = self.structure.unflatten(_replaced(self.leaves, self.places, tensors))
        with _SameRandomValues(self.drawn) if self.traced else contextlib.nullcontext():
            return self.fn(*args, **kwargs)

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._swap_random, self._swap_random(self.random))
            for kind, dtype, enabled in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield


def _replaced(items: Any, places: list[int], values: Any) -> list[Any]:
    items = list(items)
    for place, value in zip(places, values, strict=True):
        items[place] = value
    return items


def _can_have_gradient(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _can_multiply(tensor: Tensor) -> bool:
    """torch has no arithmetic on float8."""
    return _can_have_gradient(tensor) and tensor.element_size() > 1


def _differentiable_places(result: Any) -> list[int]:
    """The positions of a result's leaves that can have a gradient.

    In a state, only the probe can. Our own casts cannot: a cast weight's gradient goes to its source.
    """
    flags: list[bool] = []
    for node in compat.pytree.tree_leaves(result, is_leaf=lambda node: isinstance(node, ScaleState | Float8)):
        if isinstance(node, ScaleState):
            flags += [False] * 3 + [True] * isinstance(node, ProbedState)
        elif isinstance(node, Float8):
            flags += [False] * len(node)
        else:
            flags.append(_can_have_gradient(node))
    return [i for i, flag in enumerate(flags) if flag]


class _Attach(torch.autograd.Function):
    """Connects results that were computed without a graph to their arguments. Its backward pass recomputes them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(replay: _Replay, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in tensors[len(replay.places) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.replay = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1 : 1 + len(ctx.replay.places)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        replay, tensors = ctx.replay, ctx.saved_tensors
        used = [i for i, cotangent in enumerate(cotangents) if cotangent is not None]

        def again(*tracked: Tensor) -> list[Tensor]:
            leaves = compat.pytree.tree_leaves(replay(_replaced(tensors, replay.tracked, tracked)))
            return [leaves[replay.results[i]] for i in used]

        grads: list[Tensor | None] = [None] * len(tensors)
        if used and replay.traced:
            # The compiler would merge the two runs, or move this one into the forward pass. So the arguments are
            # multiplied by a 1 that depends on a cotangent.
            one = ops.one_after(required(cotangents[used[0]]).detach().real)
            tensors = [tensor * one.to(tensor) if _can_multiply(tensor) else tensor for tensor in tensors]
        if used:
            with replay.as_it_was():
                pullback = torch.func.vjp(again, *(tensors[i] for i in replay.tracked))[1]
            grads = _replaced(grads, replay.tracked, pullback([cotangents[i] for i in used], retain_graph=None))
        return (None, *grads, *[None] * len(cotangents))


def _run_without_graph(fn: Callable[..., Any], args: Any, kwargs: Any, traced: bool = False) -> Any:
    if not torch.is_grad_enabled() or compat.forward_mode_depth():
        return fn(*args, **kwargs)
    replay = _Replay(fn, args, kwargs, traced)
    tensors = replay.take_tensors()
    detached = [tensor.detach() for tensor in tensors]
    result = replay(detached)
    for original, copy in zip(tensors, detached, strict=True):
        if was_used(copy):
            note_use(original)
    leaves, structure = compat.pytree.tree_flatten(result)
    for leaf in leaves:
        if not isinstance(leaf, _RESULTS):
            raise TypeError(
                f"the function given to remat returned a {type(leaf).__name__}, inside which no tensor would get a "
                "gradient; return tensors in tuples, lists or dicts"
            )
    if any(isinstance(leaf, Tensor) and compat.is_tracked(leaf) for leaf in leaves):
        raise ValueError(
            "the function given to remat closes over a tensor that requires grad, whose gradient would be lost; "
            "pass that tensor as an argument. For a module's parameters, use fp8func.functional_call inside "
            "the function, or torch.utils.checkpoint in place of remat"
        )
    # An argument may be returned unchanged, as a probe is. Dynamo assumes that it is then the very same tensor, so the
    # original takes the place of the detached copy.
    originals = dict(zip(map(id, detached), tensors, strict=True))
    replay.results = [i for i in _differentiable_places(result) if replay.tracked and id(leaves[i]) not in originals]
    attached = _Attach.apply(replay, *tensors, *(leaves[i] for i in replay.results)) if replay.results else ()
    leaves = [originals.get(id(leaf), leaf) for leaf in _replaced(leaves, replay.results, attached)]
    return compat.pytree.tree_unflatten(leaves, structure)


def _traced(graph: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _run_without_graph(graph, args, {}, traced=True)


def _recomputed(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        return _run_without_graph(fn, args, kwargs)
    if compat.in_transform():
        return compat.wrap_traced(_traced, lambda: fn(*args, **kwargs))
    return torch.utils.checkpoint.checkpoint(lambda: fn(*args, **kwargs), use_reentrant=False)


def remat(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, with its activations recomputed in the backward pass instead of held.

    `fn` must be pure: gradients flow only from what it returns, and only to its arguments. Under forward mode
    `fn` just runs, and no memory is saved. Arguments and results are pytrees, of any shapes.

    >>> torch.func.grad(remat(lambda x: x.square().sum()))(torch.tensor([1.0, 2.0]))
    tensor([2., 4.])
    """
    if not callable(fn):
        raise TypeError(f"remat takes a function, got {type(fn).__name__}")

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return call_through(_recomputed, fn, args, kwargs)

    return wrapped
