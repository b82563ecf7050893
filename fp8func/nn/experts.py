"""Modules of stacked experts, as transformers lays them out.

The parameters stay on the module, under their own names. It gains two children without parameters, which hold the
states of its two stacks, and so look like any other float8 layers to whatever handles states.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.functional.experts import route_tokens
from fp8func.functional.quantize import QuantizedWeight, as_weight
from fp8func.nn.buffers import real
from fp8func.nn.frozen_holder import FrozenHolder, put_weight, replaced
from fp8func.nn.frozen_weight import Layout
from fp8func.nn.inference import InferenceLayer
from fp8func.nn.linear import Float8Layer
from fp8func.nn.projection import is_untouched, run_together
from fp8func.stages.call import Call, as_tokens
from fp8func.stages.experts import weighted_sum

STACKS = ("fp8_in", "fp8_out")
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh", "ReLUSquaredActivation": "relu2"}
_ADAPTED = (
    "frozen experts with an adapter compute in high precision, and hold their dequantized weights for the backward "
    "pass; to keep them in float8, leave them out of the adapter's target_parameters"
)


class Form(NamedTuple):
    """The flags with which transformers describes experts to its own grouped implementations."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool


def llama4_base(module: Any) -> type | None:
    """Llama 4's class of experts among a module's bases. It has no flags, and is called with the tokens' copies."""
    bases = (base for base in type(module).__mro__ if base.__module__.startswith("transformers."))
    return next((base for base in bases if base.__name__ == "Llama4TextExperts"), None)


def has_flags(module: Any) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj"))


def is_experts(module: Any) -> bool:
    return has_flags(module) or llama4_base(module) is not None


def form_of(module: Any) -> Form:
    if has_flags(module):
        return Form(module.has_gate, module.has_bias, module.is_transposed)
    return Form(has_gate=True, has_bias=False, is_transposed=True)


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if form_of(module).has_gate else "up_proj", "down_proj"


def bias_of(module: Any, name: str) -> Tensor | None:
    return getattr(module, name + "_bias") if form_of(module).has_bias else None


def _has_clamped_gate(module: Any) -> bool:
    """Whether the gate is that of transformers' gpt-oss, with the slope of `quick_gelu`."""
    if not (has_flags(module) and module.has_gate):
        return False
    if type(module)._apply_gate.__module__ != "transformers.models.gpt_oss.modeling_gpt_oss":
        return False
    return module.alpha == 1.702 and isinstance(module.limit, int | float) and 0 < module.limit < math.inf


def fused_activation(module: Any) -> str:
    """The activation, if the experts are MLPs that one stage can run."""
    if getattr(module, "has_post_expert_norm", False) or "_apply_gate" in vars(module):
        return ""
    if _has_clamped_gate(module):
        return "quick_gelu"
    if has_flags(module) and module.has_gate and type(module)._apply_gate.__name__ != "_default_apply_gate":
        return ""
    if module.act_fn is torch.nn.functional.silu:
        return "silu"
    return _ACTIVATIONS.get(type(module.act_fn).__name__, "") if _is_bare(module.act_fn) else ""


def _is_bare(function: Any) -> bool:
    return isinstance(function, nn.Module) and is_untouched(function)


def in_order(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """The tokens; and the index and the weights, if it takes them. Models have their own names for them."""
    if not kwargs:
        return args
    original = getattr(module, "fp8_original", type(module)).forward
    return inspect.signature(original).bind(module, *args, **kwargs).args[1:]


def _equal_shares(x: Tensor, count: int, skips_zeros: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Llama 4's rows as tokens, with an index and weights. Each expert has as many, one expert after another.

    That model copies every token for every expert, and multiplies the copies that it does not route by zero. With a
    gate, no bias and an activation that is 0 at 0, such a row's output and gradients are zero, so it needs no slot.
    """
    rows = as_tokens(x)
    if rows.shape[0] % count:
        raise ValueError(f"each of the {count} experts must get as many rows, but the input has {rows.shape[0]} in all")
    index = torch.arange(count, device=x.device)[:, None].expand(count, rows.shape[0] // count).reshape(-1, 1)
    if skips_zeros:
        index = torch.where(rows.any(1, keepdim=True), index, -1)
    return rows, index, torch.ones_like(index, dtype=x.dtype)


def _activate(module: Any, inner: Tensor) -> Tensor:
    """By the model's own code."""
    if has_flags(module):
        return module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    gate, up = inner.chunk(2, -1)
    return up * module.act_fn(gate)


def run_experts(
    module: Any, stack: Tensor, run: Callable[[slice, Call], Sequence[Tensor]], *arguments: Tensor
) -> Tensor:
    """What the module computes, given how to `run` a call whose layers are some of its two stacks."""
    activation = fused_activation(module)
    if has_flags(module):
        x, index, weights = arguments
    else:
        (copies,) = arguments
        x, index, weights = _equal_shares(copies, stack.shape[0], skips_zeros=bool(activation))
    tokens, weights, route = route_tokens(x, index, weights, stack)
    if activation:
        limit = float(module.limit) if _has_clamped_gate(module) else None
        merged = form_of(module).has_gate
        (y,) = run(slice(2), Call(tokens, (), weights, activation=activation, merged=merged, route=route, limit=limit))
    else:
        (inner,) = run(slice(1), Call(tokens, (), route=route))
        (copies,) = run(slice(1, 2), Call(_activate(module, inner), (), route=route))
        if getattr(module, "has_post_expert_norm", False):
            copies = module._apply_post_expert_norm(copies, index.flatten().clamp(0, stack.shape[0] - 1))
        y = weighted_sum(copies, weights, route)
    return y.view(x.shape).to(x.dtype)


class Part:
    """What ties one of the two children to its module."""

    fp8_owner: tuple[Any]  # in a tuple, so as not to be a submodule
    fp8_name: str
    fp8_format_version: Tensor

    @property
    def bias(self) -> Tensor | None:
        return bias_of(self.fp8_owner[0], self.fp8_name)

    @property
    def weight(self) -> Tensor:
        return getattr(self.fp8_owner[0], self.fp8_name)

    def fp8_holder(self) -> tuple[nn.Module, str]:
        return self.fp8_owner[0], self.fp8_name

    def fp8_device(self) -> torch.device:
        devices = [p.device for p in self.fp8_owner[0].parameters() if p.device.type not in ("cpu", "meta")]
        return devices[0] if devices else real(self.fp8_format_version.device)

    def forward(self, input: Tensor) -> Tensor:
        raise TypeError(f"this layer holds the float8 state of {self.fp8_name}; call the module of experts instead")


class Stack(Part, Float8Layer):
    fp8_loading = False  # the checkpoint that is being loaded has this stack's weight

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__()
        self.fp8_owner, self.fp8_name, self.fp8_transposed = (owner,), name, bool(form_of(owner).is_transposed)

    def fp8_weight(self, weight: Tensor) -> Tensor | QuantizedWeight:
        return weight.mT if self.fp8_transposed else as_weight(weight, self.recipe)

    def fp8_has_weight(self, state_dict: dict[str, Any], prefix: str) -> bool:
        return self.fp8_loading


class FrozenStack(Part, InferenceLayer):
    """A `Stack` after `to_inference`."""

    fp8_weight_names = ()


class Float8Experts(nn.Module):
    """What a module of experts adds to the class that it was converted from."""

    @property
    def fp8_stacks(self) -> tuple[Any, Any]:
        return self._modules[STACKS[0]], self._modules[STACKS[1]]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        stacks = self.fp8_stacks

        def run(which: slice, call: Call) -> Sequence[Tensor]:
            return run_together(stacks[which], call)

        return run_experts(self, stacks[0].fp8_own().weight, run, *in_order(self, args, kwargs))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A child sees only its own keys, and must know an unconverted checkpoint from one that leaves it out."""
        for stack in self.fp8_stacks:
            stack.fp8_loading = any(prefix + name in state_dict for name in _stored_names(stack.fp8_name))
        super()._load_from_state_dict(state_dict, prefix, *args)


class FrozenExperts(FrozenHolder, Float8Experts):
    """A module of experts after `to_inference`."""

    fp8_weight_names = ("gate_up_proj", "up_proj", "down_proj")

    def fp8_layout_of(self, name: str) -> Layout:
        return self.fp8_stacks[name == "down_proj"].fp8_layout

    @property
    def parametrizations(self) -> Any:
        """A module with this attribute gets peft's adapters only for the parameters that are named in full.

        So "all-linear" passes over frozen experts, which an adapter would take out of float8.
        """
        return self._modules.get("parametrizations", {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """From an earlier release's pickle, each stack has made its weight, before this module could take it."""
        super().__setstate__(state)
        for stack in self.fp8_stacks:
            if "weight" in (made := compat.own_tensors(stack)[0]):
                put_weight(self, stack.fp8_name, made.pop("weight"))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if "parametrizations" not in self._modules:
            return super().forward(*args, **kwargs)
        # peft adds its change to the stack itself, and a cast of that sum would round the change away.
        if not torch.compiler.is_compiling():
            warnings.warn(_ADAPTED, stacklevel=1)
        stacks: dict[str, Any] = {name: self._parameters.get(name) for name in weight_names(self)}
        with replaced(self, {name: stack.clone() for name, stack in stacks.items() if stack is not None}):
            return self.fp8_original.forward(self, *args, **kwargs)  # type: ignore[union-attr]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        try:
            self.fp8_refuse_weights(state_dict, prefix)
        except ValueError as error:
            return args[-1].append(error.args[0])
        with replaced(self, dict.fromkeys(self.fp8_weight_names)):
            super(Float8Experts, self)._load_from_state_dict(state_dict, prefix, *args)


def _stored_names(name: str) -> tuple[str, str]:
    return name, f"parametrizations.{name}.original"
