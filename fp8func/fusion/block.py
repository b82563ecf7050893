"""Modules whose layers read one input: attention, and MLPs."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.fusion.attention import fast_attention
from fp8func.fusion.mlp import MLP
from fp8func.nn.handover import hand_over, origin
from fp8func.nn.patch import Patch
from fp8func.nn.projection import Projection
from fp8func.stages.call import Call

Readers = dict[nn.Module, tuple[Projection, ...]]


def projection_in(child: Any) -> Projection | None:
    """A child that is a float8 layer, or the one inside a peft adapter."""
    layer = getattr(child, "base_layer", child)
    return layer if isinstance(layer, Projection) else None


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    every = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _required(module: nn.Module) -> list[str]:
    return [each.name for each in _parameters(module)[1:] if each.default is each.empty]


def _trace(module: nn.Module, width: int, repeats: bool) -> Readers:
    """The forward method lacks its real arguments, so it may fail; by then it has usually called its first layers."""
    x = torch.zeros(2, 4, width, device="cpu")
    made: list[tuple[Tensor, nn.Module]] = [(x, module)]
    found: Readers = {}

    def calls(child: nn.Module) -> Any:
        def call(given: Tensor, *_: Any, **__: Any) -> Tensor:
            if (layer := projection_in(child)) is None:
                made.append((given.clone(), child))
                return made[-1][0]
            for maker in [maker for tensor, maker in made if tensor is given]:
                found[maker] = tuple(dict.fromkeys([*found.get(maker, ()), layer]))
            return given.new_zeros(*given.shape[:-1], layer.fp8_features[0])

        return call

    with probe.attempt():
        probe.stand_in(module, True, calls)(x, **dict.fromkeys(_required(module), x if repeats else None))
    return {maker: own for maker, own in found.items() if len({layer.fp8_features[1] for layer in own}) == 1}


def find_readers(module: nn.Module) -> Readers:
    """The layers that read the module's input, under the module; and those that read a child's output, under that."""
    widths = {layer.fp8_features[1] for child in module.children() if (layer := projection_in(child)) is not None}
    found = [_trace(module, width, repeats) for width in sorted(widths) for repeats in (False, True)]
    return max(found, key=lambda readers: sum(map(len, readers.values())), default={})


def overwritten(module: nn.Module, norms: list[nn.Module], width: int) -> list[nn.Module]:
    """The norms whose input the module goes on to write to, as `x += f(norm(x))` does. A fused norm would need it."""
    seen: list[tuple[nn.Module, Tensor, Any]] = []

    def calls(child: nn.Module) -> Any:
        def call(*args: Any, **kwargs: Any) -> Tensor:
            given = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            seen.append((child, given, compat.versions([given])))
            return given.clone()

        return call

    with probe.attempt():
        probe.stand_in(module, True, calls)(torch.zeros(2, 4, width), **dict.fromkeys(_required(module)))
    return [child for child, given, before in seen if child in norms and compat.versions([given]) != before]


def _is_another_input(value: Any, x: Tensor) -> bool:
    """As in cross-attention, where not all the layers read `x` after all."""
    return isinstance(value, Tensor) and value is not x and value.ndim == x.ndim and value.shape[-1] == x.shape[-1]


class FusedBlock(Patch):
    def __init__(self, module: nn.Module, readers: tuple[Projection, ...], mlp: MLP | None) -> None:
        super().__init__(module)
        self.readers, self.mlp = readers, mlp
        self.first = next((each.name for each in _parameters(module)), "")

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x: Any = args[0] if args else kwargs.get(self.first)
        if not probe.is_tokens(x):
            return self.examined(module, *args, **kwargs)
        hooked = compat.has_hooks(module)  # a hook may have kept `x`, to ask for its gradient
        if self.mlp is not None and len(args) + len(kwargs) == 1 and self.mlp.takes(x):
            return self.mlp(x.view_as(x) if hooked else x)
        if self.readers and not any(_is_another_input(value, x) for value in (*args, *kwargs.values())):
            # On a new alias, the note cannot outlive this call.
            noted = hand_over(x.view_as(x), Call(x, ()) if hooked else origin(x), self.readers)
            args = tuple([noted if value is x else value for value in args])
            kwargs = {name: noted if value is x else value for name, value in kwargs.items()}
        if x.is_cuda and not compat.is_intercepted():
            return fast_attention(self.examined)(module, *args, **kwargs)
        return self.examined(module, *args, **kwargs)
