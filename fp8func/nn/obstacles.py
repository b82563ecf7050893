"""Why a fused call cannot stand in for some modules. The same answer decides the call and informs `describe`."""

from typing import NamedTuple

import torch
from torch import nn

from fp8func import compat
from fp8func.nn.engines import wrapper_is_idle

CHANGED = "{} has changed since fuse"
UNEXAMINED = "{} got an input of a kind that was not examined"


class Obstacle(NamedTuple):
    reason: str  # a format string, with `{}` for the module's name
    module: nn.Module


def hook_on(*modules: nn.Module) -> Obstacle | None:
    if not (modules and compat.has_hooks(*modules)):
        return None
    if compat.has_hooks():
        return Obstacle("a global hook is on every module", modules[0])
    return Obstacle("a hook is on {}", next(module for module in modules if compat.has_hooks(module)))


def disturbance(*modules: nn.Module, last: nn.Module | None = None) -> Obstacle | None:
    """What keeps a fused call from skipping these modules: a sharded weight, a foreign forward method, or a hook.

    `last` is the one among them whose wrapper will still be given the output, and so may change it.
    """
    for module in modules:
        weight = compat.own_tensors(module)[0].get("weight")
        if type(weight) is not nn.Parameter and hasattr(weight, "placements"):
            return Obstacle("the weight of {} is sharded", module)
        if "forward" in module.__dict__ and not wrapper_is_idle(module, module is not last):
            return Obstacle("the forward method of {} was wrapped or replaced", module)
    return hook_on(*modules)


@torch.compiler.assume_constant_result
def _records_only_outputs(hook: object) -> bool:
    """Whether this is a hook with which transformers records attentions or router logits.

    It reads no input, and transformers leaves it on the model for good once a call has asked for those outputs.
    """
    if getattr(hook, "__module__", "") != "transformers.utils.output_capturing":
        return False
    variables = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))  # type: ignore[attr-defined]
    return "key" in variables and variables["key"].cell_contents != "hidden_states"


def hook_on_input(module: nn.Module) -> Obstacle | None:
    """The obstacle if the module has a hook that may see its input; otherwise None."""
    obstacle = hook_on(module)
    if obstacle is None or (hooks := compat.hooks_after_forward(module)) is None:
        return obstacle
    return None if all([_records_only_outputs(hook) for hook in hooks]) else obstacle
