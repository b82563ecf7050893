"""Modules whose layers read one input: attention, and MLPs."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.fusion.adapter import adopt, note_for
from fp8func.fusion.attention import fast_attention
from fp8func.fusion.mlp import MLP
from fp8func.fusion.readers import parameters_of
from fp8func.nn.handover import Handover, Skipped, hand_over, take_back
from fp8func.nn.obstacles import UNEXAMINED, Obstacle
from fp8func.nn.patch import Patch
from fp8func.nn.projection import Projection, projection_in


def _is_another_input(value: Any, x: Tensor) -> bool:
    """Whether an argument may be a second input, as in cross-attention, where not all the layers read `x`."""
    return isinstance(value, Tensor) and value is not x and value.ndim == x.ndim and value.shape[-1] == x.shape[-1]


class FusedBlock(Patch):
    lone: tuple[tuple[str, Any], ...] = ()  # its other float8 layers by name, such as attention's last

    def __init__(self, module: nn.Module, readers: tuple[Projection, ...], mlp: MLP | None) -> None:
        super().__init__(module)
        self.readers, self.mlp = readers, mlp
        self.first = next((each.name for each in parameters_of(module)), "")
        layers = [(name, projection_in(child)) for name, child in module.named_children()]
        self.lone = tuple([(name, layer) for name, layer in layers if layer is not None and layer not in self.layers])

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
        for name, layer in self.lone:
            if (child := compat.children(module).get(name)) is not layer and child is not None:
                adopt(child)
        if type(x) is Skipped:
            return self._own_forward(module, args, kwargs) if self.mlp is None else self.mlp.run_from(x.start)
        if not probe.is_tokens(x):
            self.report(Obstacle(UNEXAMINED, module))
            return self.examined(module, *args, **kwargs)
        if self.mlp is None:
            return self._run_sharing(module, x, args, kwargs, None)
        is_alone = len(args) + len(kwargs) == 1
        adapters = self.mlp.adapters(module, x) if is_alone else Obstacle("{} got further arguments", module)
        if isinstance(adapters, Obstacle):
            return self._run_sharing(module, x, args, kwargs, adapters)
        self.report(None)
        return self.mlp(x, adapters)

    def _run_sharing(
        self, module: Any, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], obstacle: Obstacle | None
    ) -> Any:
        """The module's own code, with a note on `x` if its readers can share it. `obstacle` is what stopped an MLP."""
        if any([_is_another_input(value, x) for value in (*args, *kwargs.values())]):
            note: Handover | Obstacle = Obstacle("{} got a second input, which some of its layers may read", module)
        else:
            note = note_for(module, self.readers)
        self.report(obstacle or (note if isinstance(note, Obstacle) else None))
        if isinstance(note, Obstacle) or len(self.readers) < 2:
            return self._own_forward(module, args, kwargs)
        noted = hand_over(x, note)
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
