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
from fp8func.nn.bases import LLAMA4_EXPERTS, find_base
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
    "pass; to keep them in float8, freeze them before get_peft_model, and leave them out of its target_parameters"
)


class Form(NamedTuple):
    """How a module of experts is laid out and called. The first three are transformers' own flags."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    takes_copies: bool  # its one argument has a copy of every token for every expert, and it has no `_apply_gate`


_LLAMA4_FORM = Form(has_gate=True, has_bias=False, is_transposed=True, takes_copies=True)


class _Fused(NamedTuple):
    """What lies between the two stacks, as a `Call` describes it."""

    activation: str  # empty if no stage can compute it
    limit: float | None = None  # at which gpt-oss clamps the gate and up features


def has_flags(module: Any) -> bool:
    """Whether transformers describes these experts to its own grouped implementations. Llama 4's have no flags."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj"))


def is_experts(module: Any) -> bool:
    return has_flags(module) or find_base(type(module), LLAMA4_EXPERTS) is not None


def form_of(module: Any) -> Form:
    if has_flags(module):
        return Form(module.has_gate, module.has_bias, module.is_transposed, takes_copies=False)
    return _LLAMA4_FORM


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if form_of(module).has_gate else "up_proj", "down_proj"


def bias_of(module: Any, name: str) -> Tensor | None:
    return getattr(module, name + "_bias") if getattr(module, "has_bias", False) else None


def _has_clamped_gate(module: Any) -> bool:
    """Whether a module's `_apply_gate` is that of transformers' gpt-oss, with the slope of `quick_gelu`."""
    if type(module)._apply_gate.__module__ != "transformers.models.gpt_oss.modeling_gpt_oss":
        return False
    return module.alpha == 1.702 and isinstance(module.limit, int | float) and 0 < module.limit < math.inf


def _fused(module: Any, form: Form) -> _Fused:
    if getattr(module, "has_post_expert_norm", False) or "_apply_gate" in vars(module):
        return _Fused("")
    if form.has_gate and not form.takes_copies:
        if _has_clamped_gate(module):
            return _Fused("quick_gelu", float(module.limit))
        if type(module)._apply_gate.__name__ != "_default_apply_gate":
            return _Fused("")
    function = module.act_fn
    if function is torch.nn.functional.silu:
        return _Fused("silu")
    return _Fused(_ACTIVATIONS.get(type(function).__name__, "") if _is_bare(function) else "")


def fused_activation(module: Any) -> str:
    """The activation's name if the experts are MLPs that one stage can run, and otherwise an empty string."""
    return _fused(module, form_of(module)).activation


def _is_bare(function: Any) -> bool:
    return isinstance(function, nn.Module) and is_untouched(function)


def in_order(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """The module's arguments by position, since each model has its own names for the tokens, index and weights."""
    if not kwargs:
        return args
    original = getattr(module, "fp8_original", type(module)).forward
    return inspect.signature(original).bind(module, *args, **kwargs).args[1:]


def _equal_shares(x: Tensor, count: int, skips_zeros: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Llama 4's input as tokens, an index and weights. Its rows come in one equal run for each expert.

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


def _activate(module: Any, form: Form, inner: Tensor) -> Tensor:
    """The second stack's input, computed from the first one's output by the model's own code."""
    if form.takes_copies:
        gate, up = inner.chunk(2, -1)
        return up * module.act_fn(gate)
    return module._apply_gate(inner) if form.has_gate else module.act_fn(inner)


def run_experts(
    module: Any, stack: Tensor, run: Callable[[slice, Call], Sequence[Tensor]], *arguments: Tensor
) -> Tensor:
    """The module's output. `stack` is its first weight, and `run` runs a call with a slice of its two stacks."""
    form = form_of(module)
    activation, limit = _fused(module, form)
    if form.takes_copies:
        (copies,) = arguments
        x, index, weights = _equal_shares(copies, stack.shape[0], skips_zeros=bool(activation))
    else:
        x, index, weights = arguments
    tokens, weights, route = route_tokens(x, index, weights, stack)
    if activation:
        call = Call(tokens, (), weights, activation=activation, merged=form.has_gate, route=route, limit=limit)
        (y,) = run(slice(2), call)
    else:
        (inner,) = run(slice(1), Call(tokens, (), route=route))
        (copies,) = run(slice(1, 2), Call(_activate(module, form, inner), (), route=route))
        if getattr(module, "has_post_expert_norm", False):
            copies = module._apply_post_expert_norm(copies, index.flatten().clamp(0, stack.shape[0] - 1))
        y = weighted_sum(copies, weights, route)
    return y.view(x.shape).to(x.dtype)


class Part:
    """A child that holds the state for one weight of a module of experts, and finds that weight on the module."""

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
    """The float8 layer for one trainable stack."""

    fp8_loading = False  # whether the checkpoint that is being loaded has this stack's weight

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
        """Tell each child whether the checkpoint has its weight, since torch shows a child only its own keys.

        A weight without a state is the unconverted model's, so the state starts afresh. With neither, it is kept.
        """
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
        """In an earlier release's pickle each stack rebuilds its own weight. Move those weights to this module."""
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
