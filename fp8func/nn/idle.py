"""Float8 layers that did not run in a step, because another library computes in their place."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fp8func.nn import record
from fp8func.nn.patch import has_foreign_forward

_TRL_HEAD = (
    "TRL computed the head's gradients itself, in high precision; the other layers are in float8. For the head too, "
    "use TRL 1.20 or 1.21 without ZeRO-3, and leave its settings activation_offloading, cast_lm_head_to_fp32 and "
    "torch_compile off. With GRPO, also sample in vLLM without top-k or top-p. In a compute_loss of your own, use the "
    "output's log_probs and not its loss. With peft's ensure_weight_tying, call prepare after get_peft_model. A head "
    "with more rows than unpadded_vocab_size always keeps TRL's gradients"
)
_has_warned_while_tracing = False


def last_run(layer: Any) -> str:
    """How a layer ran in this step, or else in the one before; "" if it ran in neither."""
    return layer.fp8_record.ran or layer.fp8_record.ran_before


def bypassed_layers(model: nn.Module, layers: Sequence[Any]) -> dict[nn.Module, str]:
    """The idle layers whose own or whose parent's forward method was replaced, each with that module's name."""
    if not layers or record.may_have_gaps(model):
        return {}
    found: dict[nn.Module, str] = {}
    idle = set(layers)
    for name, module in model.named_modules():
        own = idle.intersection([module, *module.children()])
        if own and has_foreign_forward(module):
            found |= dict.fromkeys(own, name or "the model")
    return found


def end_step(model: nn.Module, layers: Sequence[Any]) -> None:
    """Start a new record of what runs, and warn of layers that were bypassed.

    A step in which nothing was recorded, as in a CUDA graph, leaves the old record.
    """
    idle = [layer for layer in layers if not layer.fp8_record.ran]
    has_run = len(idle) < len(layers)
    if has_run:
        for own in (layer.fp8_record for layer in layers):
            own.ran_before, own.ran = own.ran, ""
    unexplained = [layer for layer in idle if not (last_run(layer) or layer.fp8_record.was_warned_of)]
    heads = [layer for layer in unexplained if "fp8_is_head" in vars(layer)]
    if heads and has_run and any(_is_from_trl(vars(each).get("forward")) for each in model.modules()):
        # If TRL has used one head, the idle ones are only peft's other copies of it.
        has_used_a_head = any(layer.fp8_record.under_trl for layer in layers)
        if not has_used_a_head:
            warn_of_trl_head(heads[0])
        unexplained = [layer for layer in unexplained if layer not in heads]
    if bypassed := bypassed_layers(model, unexplained):
        _warn_once(bypassed)


@torch.compiler.assume_constant_result
def _warn_while_tracing() -> bool:
    """Compiled code cannot warn, so the compiler runs this as it traces. It warns once, however often that is."""
    global _has_warned_while_tracing
    if not _has_warned_while_tracing:
        _has_warned_while_tracing = True
        warnings.warn(_TRL_HEAD, stacklevel=1)
    return True


def warn_of_trl_head(head: Any) -> None:
    """Warn once that TRL has bypassed this head."""
    record.record([head.fp8_record], "under_trl", record.BYPASSED)
    if torch.compiler.is_compiling():  # reading the head's flag here would compile the model again once it is set
        _warn_while_tracing()
        record.record([head.fp8_record], "was_warned_of", True)
    elif not head.fp8_record.was_warned_of:
        head.fp8_record.was_warned_of = True
        warnings.warn(_TRL_HEAD, stacklevel=4)


def _is_from_trl(forward: Any) -> bool:
    """Whether TRL has wrapped this method, perhaps inside other wrappers."""

    def is_trl(function: Any) -> bool:
        return getattr(function, "__globals__", {}).get("__name__", "").startswith("trl.")

    return forward is not None and is_trl(inspect.unwrap(forward, stop=is_trl))


def _warn_once(bypassed: dict[nn.Module, str]) -> None:
    record.record([layer.fp8_record for layer in bypassed], "was_warned_of", True)
    first, *others = dict.fromkeys(bypassed.values())
    modules = f"{first} and of {len(others)} more modules" if others else first
    warnings.warn(
        f"{len(bypassed)} float8 layers did not run in this step, since another library has replaced the forward "
        f"method of {modules}; that part of the model is not in float8. Switch the replacement off, such as Liger's "
        "swiglu, or leave those layers out of convert",
        stacklevel=3,
    )
