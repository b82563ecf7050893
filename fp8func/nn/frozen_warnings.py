"""Warnings for two mistakes with a frozen model: saving it with `save_pretrained`, and training it with no adapter."""

import functools
import warnings
import weakref
from typing import Any

from torch import Tensor, nn

from fp8func.nn.inference import InferenceLayer
from fp8func.nn.linear import Float8Layer

_UNREADABLE = (
    "from_pretrained would give this model's frozen float8 layers random weights: only load_state_dict reads what "
    "save_pretrained writes for them. To get a checkpoint that transformers loads, call fp8func.hf.save_quantized"
)
_UNTRAINED = (
    "this model is being trained, but all its float8 layers are frozen and it has no adapter, so their weights will "
    "not change. Add an adapter such as LoRA; or to tune them in full, call fp8func.revert(model), and then convert"
)
_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def has_frozen_layer(model: nn.Module) -> bool:
    return any(isinstance(module, InferenceLayer) for module in model.modules())


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Warn, and then call the class's `save_pretrained`. Pickles refer to this function by its name."""
    if has_frozen_layer(model) and not hasattr(model, "peft_config"):  # with adapters, it saves only those
        warnings.warn(_UNREADABLE, stacklevel=2)
    return type(model).save_pretrained(model, *args, **kwargs)


def set_save_warning(model: nn.Module) -> None:
    """Give each transformers model that has a frozen layer a `save_pretrained` that warns, and take it off the others.

    transformers has no hook for saving.
    """
    for module in model.modules():
        if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
            if has_frozen_layer(module):
                vars(module).setdefault("save_pretrained", functools.partial(_save_pretrained, module))
            elif getattr(vars(module).get("save_pretrained"), "func", None) is _save_pretrained:
                del module.save_pretrained


def _is_adapter(module: nn.Module) -> bool:
    """Whether a module is peft's, or looks like a hand-written adapter: one frozen layer with trainable matrices."""
    if "peft_config" in vars(module) or hasattr(module, "base_layer"):
        return True
    if sum(isinstance(child, InferenceLayer) for child in module.children()) != 1:
        return False
    return sum(parameter.requires_grad and parameter.ndim > 1 for parameter in module.parameters()) > 1


def warn_if_untrained(model: nn.Module) -> None:
    """Warn if a model in training has only frozen float8 layers and no adapter. Each model is checked once."""
    if model in _checked:
        return
    _checked.add(model)
    if not (has_frozen_layer(model) and any(parameter.requires_grad for parameter in model.parameters())):
        return
    # The head does not count, since `prepare` never freezes it.
    body = [module for module in model.modules() if "fp8_is_head" not in vars(module)]
    if not any(isinstance(module, Float8Layer) or _is_adapter(module) for module in body):
        warnings.warn(_UNTRAINED, stacklevel=3)


def watch_training(model: nn.Module) -> None:
    """Call `warn_if_untrained` when a parameter first gets a gradient, since the user may never call `update_model`."""
    _checked.discard(model)
    reference = weakref.ref(model)

    def look(_: Tensor) -> None:
        for handle in handles:
            handle.remove()
        if (alive := reference()) is not None:
            warn_if_untrained(alive)

    trainable = [p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
    handles = [parameter.register_post_accumulate_grad_hook(look) for parameter in trainable if parameter.is_leaf]
