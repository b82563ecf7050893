"""A norm that runs the next block's first stage itself, which then gives the norm's output too.

Otherwise the norm must compute its output apart, in case anything but a float8 layer reads it. Running ahead changes
no result, but it is wasted if the block does not follow. So it is done only where the parent's code has no other way.
"""

import dis
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.fusion.block import FusedBlock, may_cross_attend, required_arguments
from fp8func.nn.handover import hand_over
from fp8func.nn.patch import Patch
from fp8func.nn.projection import can_join, run_together
from fp8func.recipe import TENSOR
from fp8func.stages.call import Call

_DETOURS = ("JUMP", "FOR_ITER", "LOAD_GLOBAL", "LOAD_DEREF")


class NextBlock:
    """The child of `parent` that a norm's output goes to."""

    def __init__(self, parent: nn.Module, name: str, patch: FusedBlock) -> None:
        self.parent, self.name, self.patch = parent, name, patch

    def _first_layers(self, x: Tensor) -> tuple[Any, ...]:
        """Those that the block would run as one call; none if anything could come between."""
        patch, mlp = self.patch, self.patch.mlp
        if compat.children(self.parent).get(self.name) is not patch.module or not patch.is_called_directly():
            return ()
        if mlp is not None:
            return mlp.layers if mlp.takes(x) else ()
        return patch.readers if all([can_join(layer, layer) for layer in patch.readers]) else ()

    def run(self, x: Tensor, gain: Tensor, eps: float) -> Tensor | None:
        """The norm's output, with the block's results in its note; or None."""
        has_backward = torch.is_grad_enabled() and (x.requires_grad or gain.requires_grad)
        if not has_backward or compat.is_traced() or not (layers := self._first_layers(x)):
            return None
        if layers[0].fp8_slot is not None or layers[0].recipe.rules[0].block != TENSOR:
            return None
        mlp = self.patch.mlp
        activation, merged = ("", False) if mlp is None else (mlp.activation, mlp.merged)
        *outputs, y = run_together(layers, Call(x, (), gain, eps, activation, merged, keeps_normed=True))
        results = list(zip(layers if mlp is None else (mlp,), outputs, strict=True))
        return hand_over(y, Call(x, (), gain, eps), outputs=results)


def _is_straight(module: nn.Module) -> bool:
    """Whether its forward method has no branch, and calls no function of its own or any global one."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or any(word in step.opname for step in dis.get_instructions(code) for word in _DETOURS):
        return False
    return all(name in compat.children(module) or not callable(getattr(module, name, None)) for name in code.co_names)


def _sole_readers(module: nn.Module, width: int) -> dict[nn.Module, nn.Module]:
    """For each child that is called once: the one child that its output goes to, if there is just one."""
    calls: list[tuple[nn.Module, list[Any], Tensor]] = []

    def stub(child: nn.Module) -> Any:
        def call(*args: Any, **kwargs: Any) -> Tensor:
            given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            calls.append((child, given, given[0].clone()))
            return calls[-1][2]

        return call

    with probe.attempt():
        probe.stand_in(module, True, stub)(torch.zeros(2, 4, width), **dict.fromkeys(required_arguments(module)))
    found = {}
    for child, _, output in calls:
        readers = [reader for reader, given, _ in calls if any(tensor is output for tensor in given)]
        if len(readers) == 1 and sum(other is child for other, *_ in calls) == 1:
            found[child] = readers[0]
    return found


def find_next_blocks(module: nn.Module, width: int, patches: dict[nn.Module, Patch]) -> dict[nn.Module, NextBlock]:
    """By the child whose output each takes."""
    names, found = {child: name for name, child in module.named_children()}, {}
    for child, reader in _sole_readers(module, width).items() if _is_straight(module) else ():
        patch = patches.get(reader)
        if not isinstance(patch, FusedBlock):
            continue
        starts_at_once = not patch.mlp.before if patch.mlp else patch.readers and not may_cross_attend(patch)
        if starts_at_once:
            found[child] = NextBlock(module, names[reader], patch)
    return found
