"""A norm and the layers after it as one call, where the source shows that nothing else reads the norm's output.

That output is then never computed, so nobody can keep it, write to it or ask for its gradient. The parent runs its own
forward method, in which only the norm's name is changed: to that of a `Pair`, which returns a `Skipped`.
"""

import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import dataflow, probe
from fp8func.fusion.adapter import adapters_of, note_for
from fp8func.fusion.block import FusedBlock
from fp8func.fusion.mlp import MLP, layers_in
from fp8func.fusion.norm import FusedNorm
from fp8func.fusion.readers import parameters_of
from fp8func.fusion.view import inside_decorators, with_names
from fp8func.nn.engines import wrapper_is_idle
from fp8func.nn.handover import Handover, Skipped, hand_over
from fp8func.nn.obstacles import CHANGED, Obstacle, hook_on, hook_on_input
from fp8func.nn.patch import Patch, Reporter
from fp8func.nn.projection import projection_in, run_together, why_apart
from fp8func.stages.call import Adapters, Call

_PREFIX = "fp8_call_"  # of the parent's attribute that holds a pair
_INDIRECT = "{} is compiled by itself, or its forward method was wrapped or replaced"


class Readers:
    """A module's children that are called on one tensor. Each is a float8 layer, or an adapter around one."""

    def __init__(self, module: nn.Module, names: tuple[str, ...]) -> None:
        self.names = names
        self.layers: tuple[Any, ...] = tuple([projection_in(compat.children(module)[name]) for name in names])

    def adapters(self, module: nn.Module, x: Tensor) -> Adapters | Obstacle:
        """The adapters for a fused call of these layers, or why there can be no such call."""
        children = compat.children(module)
        callers = [children.get(name) for name in self.names]
        if all(map(operator.is_, callers, self.layers)):
            return why_apart(*self.layers) or ()
        if not all(map(operator.is_, map(projection_in, callers), self.layers)):
            return Obstacle("another module stands in the place of a layer in {}", module)
        return adapters_of(callers, self.layers)


class Block:
    """The child that gets a norm's output, and whose own code is known to give it only to float8 layers."""

    def __init__(self, parent: nn.Module, name: str) -> None:
        self.name, self.module = name, compat.children(parent)[name]
        self.examined, self.patch = type(self.module).forward, vars(self.module).get("fp8_patch")

    def obstacle(self, parent: nn.Module) -> Obstacle | None:
        """Whatever could see the block's input before its own code does; None if nothing can."""
        module, patch = self.module, self.module.__dict__.get("fp8_patch")
        if compat.children(parent).get(self.name) is not self.module:
            return Obstacle(CHANGED, parent)
        if type(module).forward is not self.examined or patch is not self.patch:
            return Obstacle(CHANGED, module)
        if patch is None:
            is_unwrapped = "forward" not in module.__dict__ or wrapper_is_idle(module, with_output=False)
            is_direct = is_unwrapped and not compat.is_compiled(module)
        else:
            is_direct = patch.is_in_place(with_output=False)
        return hook_on_input(module) if is_direct else Obstacle(_INDIRECT, module)


class Pair(Reporter):
    """Stands for a norm at one place in its parent's code. Without a block, the readers are the parent's own."""

    def __init__(self, parent: nn.Module, norm_name: str, block: Block | None, readers: Readers | MLP) -> None:
        self.parent, self.norm_name, self.block, self.readers = parent, norm_name, block, readers
        self.norm: FusedNorm = vars(compat.children(parent)[norm_name])["fp8_patch"]

    @property
    def layers(self) -> tuple[Any, ...]:
        return self.readers.layers

    def _start(self, x: Any) -> Call | Obstacle:
        norm, block = self.norm, self.block
        if compat.children(self.parent).get(self.norm_name) is not norm.module:
            return Obstacle(CHANGED, self.parent)
        obstacle = hook_on(norm.module) if norm.is_in_place() else Obstacle(_INDIRECT, norm.module)
        if obstacle is None and block is not None:
            obstacle = block.obstacle(self.parent)
        start = norm.start(x) if obstacle is None else obstacle
        if isinstance(start, Obstacle):
            return start
        adapters = self.readers.adapters(self.parent if block is None else block.module, x)
        if isinstance(adapters, Obstacle):
            return adapters
        return start._replace(adapters=adapters) if adapters else start

    def _apart(self, x: Any) -> Any:
        """Run the norm by itself. The parent's own layers may still share one cast of its output."""
        y, layers = getattr(self.parent, self.norm_name)(x), self.readers.layers
        can_share = self.block is None and len(layers) > 1 and probe.is_tokens(y)
        note = note_for(self.parent, layers) if can_share else None
        return hand_over(y, note) if isinstance(note, Handover) else y

    def __call__(self, x: Any) -> Any:
        start = self._start(x)
        if isinstance(start, Obstacle):
            self.report(start)
            return self._apart(x)
        self.report(None)
        if isinstance(self.readers, MLP):  # the block's patch will run the call
            return Skipped(start, [])
        layers = self.readers.layers
        return Skipped(start, list(zip(layers, run_together(layers, start), strict=True)))


def _in_sequence(self: nn.Module, input: Any) -> Any:
    """`nn.Sequential.forward`, with pairs in the place of their norms."""
    for name, child in compat.children(self).items():
        input = self.__dict__.get(_PREFIX + name, child)(input)
    return input


class _Forwards:
    """The forward methods that call pairs. All modules of a class share one, so that they compile once."""


@functools.cache
def _add_forward(original: Any, norms: tuple[str, ...]) -> str:
    def renamed(inner: types.FunctionType) -> Callable[..., Any]:
        return with_names(inner, {name: _PREFIX + name for name in norms})

    forward = _in_sequence if original is nn.Sequential.forward else inside_decorators(original, renamed)
    name = f"forward_{len(vars(_Forwards))}"
    setattr(_Forwards, name, forward or original)
    return name


# Dynamo calls these two, and does not trace them. It can take a name from such a function, but not a function.
@torch.compiler.assume_constant_result
def _name_of_forward(original: Any, norms: tuple[str, ...]) -> str:
    return _add_forward(original, norms)


@torch.compiler.assume_constant_result
def _has_same_code(forward: Any, other: Any) -> bool:
    return inspect.unwrap(forward) is inspect.unwrap(other)


class FusedPairs(Patch):
    def __init__(self, module: nn.Module, pairs: list[Pair]) -> None:
        super().__init__(module)
        self.pairs, self.norm_names = pairs, tuple([pair.norm_name for pair in pairs])

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | {_PREFIX + pair.norm_name: pair for pair in self.pairs}

    def also_serves(self, forward: Any) -> bool:
        """FSDP2 gives a module a subclass, in which transformers puts one more decorator on the same code."""
        return _has_same_code(forward, self.examined)

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = getattr(_Forwards, _name_of_forward(type(module).forward, self.norm_names))
        return forward(module, *args, **kwargs)


def _readers(module: nn.Module, method: dataflow.Method, uses: dataflow.Uses | None) -> Readers | None:
    """The layers that read a tensor, if the code before their calls cannot change them: a pair runs them early."""
    children = compat.children(module)
    if uses is None or not all(projection_in(children.get(name)) for name in uses.readers):
        return None
    is_distinct = len({id(children[name]) for name in uses.readers}) == len(uses.readers)
    return Readers(module, uses.readers) if is_distinct and method.calls_only(uses, set(children)) else None


def _from_chain(parent: nn.Module, chain: dataflow.Chain) -> Pair | None:
    child = compat.children(parent).get(chain.reader)
    if child is None or not layers_in(child):
        return None
    if not (parameters := parameters_of(child)) or chain.keyword not in (None, parameters[0].name):
        return None
    if projection_in(child) is not None:
        return Pair(parent, chain.maker, None, Readers(parent, (chain.reader,))) if chain.is_only_argument else None
    block = Block(parent, chain.reader)
    if isinstance(block.patch, FusedBlock) and (mlp := block.patch.mlp) is not None:
        return Pair(parent, chain.maker, block, mlp) if chain.is_only_argument and not mlp.before else None
    method = dataflow.method_of(block.examined) if dataflow.has_only_known_decorators(block.examined) else None
    readers = None if method is None else _readers(child, method, method.uses_of(parameters[0].name))
    return None if readers is None else Pair(parent, chain.maker, block, readers)


def _pair(parent: nn.Module, norm: str) -> Pair | None:
    if type(parent).forward is nn.Sequential.forward:
        following = dict(itertools.pairwise(compat.children(parent))).get(norm)
        return None if following is None else _from_chain(parent, dataflow.Chain(norm, following, None, True))
    if (method := dataflow.method_of(type(parent).forward)) is None:
        return None
    if (readers := _readers(parent, method, method.uses_of_result(norm))) is not None:
        return Pair(parent, norm, None, readers)
    chain = method.chain_from(norm)
    return None if chain is None else _from_chain(parent, chain)


def find_pairs(module: nn.Module) -> FusedPairs | None:
    """The patch for a module with such pairs. Its children must have their own patches already."""
    norms = [name for name, child in module.named_children() if isinstance(vars(child).get("fp8_patch"), FusedNorm)]
    if not norms or not layers_in(module):
        return None
    pairs = [pair for norm in norms if (pair := _pair(module, norm)) is not None]
    return FusedPairs(module, pairs) if pairs else None
