"""Modules whose layers read one input: attention, and MLPs."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.fusion.attention import fast_attention
from fp8func.fusion.mlp import MLP
from fp8func.fusion.readers import parameters_of
from fp8func.nn.handover import Skipped, hand_over, take_back
from fp8func.nn.obstacles import UNEXAMINED, Obstacle, hook_on
from fp8func.nn.patch import Patch
from fp8func.nn.projection import Projection, why_apart


def _is_another_input(value: Any, x: Tensor) -> bool:
    """As in cross-attention, where not all the layers read `x` after all."""
    return isinstance(value, Tensor) and value is not x and value.ndim == x.ndim and value.shape[-1] == x.shape[-1]


def why_not_shared(module: nn.Module, readers: tuple[Projection, ...]) -> Obstacle | None:
    """A hook on an adapter around a reader could write to the input unseen, as one on the reader could."""
    adapters = [child for child in compat.children(module).values() if hasattr(child, "base_layer")]
    return why_apart(*readers) or hook_on(*adapters)


class FusedBlock(Patch):
    def __init__(self, module: nn.Module, readers: tuple[Projection, ...], mlp: MLP | None) -> None:
        super().__init__(module)
        self.readers, self.mlp = readers, mlp
        self.first = next((each.name for each in parameters_of(module)), "")

    @property
    def layers(self) -> tuple[nn.Module, ...]:
        if self.mlp is not None:
            return self.mlp.layers
        return self.readers if self.readers[1:] else ()

    def _own_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self.examined if compat.is_intercepted() else fast_attention(self.examined)
        return forward(module, *args, **kwargs)

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x: Any = args[0] if args else kwargs.get(self.first)
        if type(x) is Skipped:
            return self._own_forward(module, args, kwargs) if self.mlp is None else self.mlp.run_from(x.start)
        if not probe.is_tokens(x):
            self.report(Obstacle(UNEXAMINED, module))
            return self.examined(module, *args, **kwargs)
        obstacle = None
        if self.mlp is not None:
            is_alone = len(args) + len(kwargs) == 1
            obstacle = self.mlp.obstacle(module, x) if is_alone else Obstacle("{} got further arguments", module)
            if obstacle is None:
                self.report(None)
                return self.mlp(x)
        if any([_is_another_input(value, x) for value in (*args, *kwargs.values())]):
            apart: Obstacle | None = Obstacle("{} got a second input, which some of its layers may read", module)
        else:
            apart = why_not_shared(module, self.readers)
        self.report(obstacle or apart)
        if apart is not None or len(self.readers) < 2:
            return self._own_forward(module, args, kwargs)
        noted = hand_over(x, self.readers)
        args = tuple([noted if value is x else value for value in args])
        kwargs = {name: noted if value is x else value for name, value in kwargs.items()}
        if torch.compiler.is_compiling():  # Dynamo cannot resume from a graph break inside `try`
            output = self._own_forward(module, args, kwargs)
            take_back(noted)
            return output
        try:
            return self._own_forward(module, args, kwargs)
        finally:
            take_back(noted)
