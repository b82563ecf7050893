"""`linear`: checks the arguments, lays them out as plain tensors, and builds the new state."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func import _torch
from fp8func.functional import autograd, checks, lean
from fp8func.functional.plan import Inputs, LinearPlan, Maybe, plan_linear
from fp8func.functional.quantize import QuantizedWeight
from fp8func.recipe import Recipe
from fp8func.state.types import LinearState, ProbedState, ScaleState

# Recipe.key, the output's dtype, whether a module's probes are given, and `recast_weight`.
Constants = tuple[str, torch.dtype, bool, bool]


def _skips_grad_input(recipe: Recipe) -> bool:
    return "grad_input" in recipe.high_precision


class Layer(NamedTuple):
    """One layer's share of a call."""

    w: Tensor | QuantizedWeight
    bias: Tensor | None
    state: LinearState
    # A module's three probes. With them, all amaxes leave in the backward pass and the state is not renewed.
    probes: Tensor | None = None
    # Keep the weight for the backward pass, not a cast of it that FSDP could not free.
    recast_weight: bool = False

    @property
    def weight(self) -> Tensor:
        return self.w.source if isinstance(self.w, QuantizedWeight) else self.w

    def check(self, x: Tensor) -> Constants:
        """Check the layer against its input."""
        dtype = checks.output_dtype(x, self.weight, self.bias)
        checks.placement(self.state, x)
        if isinstance(self.w, QuantizedWeight) and self.w.recipe.rules[1] != self.state.recipe.rules[1]:
            raise ValueError(
                f"the weight was quantized with {self.w.recipe.weight!r}, but the state's recipe has "
                f"{self.state.recipe.weight!r}; pass the state that quantize_weight returned"
            )
        if isinstance(self.w, QuantizedWeight) and _skips_grad_input(self.w.recipe) > _skips_grad_input(
            self.state.recipe
        ):
            raise ValueError(
                "the weight was quantized for a high-precision grad_input, but the state's recipe has a float8 one; "
                "pass the state that quantize_weight returned"
            )
        return self.state.recipe.key, dtype, self.probes is not None, self.recast_weight

    def tensors(self) -> tuple[Maybe, ...]:
        """The fields of `Inputs` after `x`."""
        w, state, g = self.w, self.state, self.state.grad_output
        probe = g.probe if isinstance(g, ProbedState) else self.probes
        leaves = (*checks.leaves(state.input), *checks.leaves(state.weight), *checks.leaves(g)[1:])
        if isinstance(w, QuantizedWeight):
            return (w.source, self.bias, probe, *leaves, w.data, w.scale, w.data_t, w.scale_t, w.amax)
        return (w, self.bias, probe, *leaves, None, None, None, None, None)

    def renewed(self, leaves: tuple[Maybe, ...]) -> LinearState:
        state = self.state
        if leaves[0] is None and leaves[3] is None:
            return state
        x = state.input if leaves[0] is None else ScaleState(*leaves[:3])
        w = state.weight if leaves[3] is None else ScaleState(*leaves[3:])
        return LinearState(x, w, state.grad_output, state.recipe)


def as_tokens(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def like_tokens(y: Tensor, x: Tensor) -> Tensor:
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def plan_layer(
    constants: Constants,
    compiling: bool,
    t: Inputs,
    x_dtype: torch.dtype,
    tracked: bool,
    produced: bool = False,
) -> tuple[LinearPlan, Inputs]:
    """The plan for what is being differentiated right now, and the inputs that it takes."""
    key, dtype, module, recast = constants
    training = torch.is_grad_enabled()
    grad_input = training and tracked
    grad_weight, grad_bias = training and _torch.is_tracked(t.w), training and _torch.is_tracked(t.bias)
    # A probe alone must not make a frozen layer's output require grad.
    probed = (grad_input or grad_weight or grad_bias) and _torch.is_tracked(t.probe)
    partitioned = compiling and not _torch.in_transform()
    plan = plan_linear(
        key, dtype, x_dtype, t.w.dtype, grad_input, grad_weight, grad_bias,
        probed, module, t.w_data is not None, recast or partitioned, partitioned, produced,
    )  # fmt: skip
    return plan, t if probed or t.probe is None else t._replace(probe=None)


# Opaque to Dynamo, which would otherwise ignore the custom backward pass under torch.func.grad.
@torch.compiler.allow_in_graph
def run_layer(constants: Constants, compiling: bool, *tensors: Maybe) -> tuple[Tensor, tuple[Maybe, ...]]:
    t = Inputs._make(tensors)
    return autograd.run(*plan_layer(constants, compiling, t, t.x.dtype, _torch.is_tracked(t.x)))


def _lean_route(call: tuple[Maybe, ...], layer: Layer) -> lean.Route | None:
    """Even a first call takes its route, since checkpointing needs a recomputation to save the same tensors."""
    key, w = layer.state.recipe.key, layer.w
    if isinstance(w, QuantizedWeight) and w.recipe.key != key:  # the general route checks that they agree
        return None
    name = lean.signature(key, layer.probes is not None, layer.recast_weight, call)
    if name is not None and name not in lean.ROUTES:
        x = call[0]
        constants = layer.check(x)
        lean.prepare(name, *plan_layer(constants, False, Inputs(as_tokens(x), *call[1:]), x.dtype, x.requires_grad))
    return lean.ROUTES.get(name)


def apply_layer(x: Tensor, layer: Layer) -> tuple[Tensor, LinearState]:
    compiling, tensors = torch.compiler.is_compiling(), layer.tensors()
    call = (x, *(tensors if isinstance(layer.w, QuantizedWeight) else tensors[:11]))
    if not compiling and (route := _lean_route(call, layer)) is not None:
        y, leaves = route(call)
        return y, layer.renewed(leaves)
    y, leaves = run_layer(layer.check(x), compiling, as_tokens(x), *tensors)
    return like_tokens(y, x), layer.renewed(leaves)


def linear(
    x: Tensor, w: Tensor | QuantizedWeight, state: LinearState, *, bias: Tensor | None = None
) -> tuple[Tensor, LinearState]:
    """`F.linear` in float8. Returns the output, and the state with the input's and weight's amaxes recorded.

    >>> y, state = linear(torch.ones(2, 3), torch.ones(4, 3), fp8func.init_state(fp8func.Recipe(emulate=True)))
    >>> y[0], state.input.amax_history[0]
    (tensor([3., 3., 3., 3.]), tensor(1.))
    """
    checks.state(state, "linear")
    return apply_layer(x, Layer(w, bias, state))
