"""The layers as pure functions: states in, a `Call`, and states out."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from fp8func.functional.quantize import QuantizedWeight, as_weight, scales_of
from fp8func.ops import activations
from fp8func.runtime import checks
from fp8func.runtime.run import run
from fp8func.stages.call import Call, Layer, Loss, Predictions, Renewed, as_tokens
from fp8func.state.types import LinearState, ProbedState, ScaleState

Weight = Tensor | QuantizedWeight
Weights = tuple[Weight, ...] | list[Weight]
States = Sequence[LinearState]
Biases = Sequence[Tensor | None] | None


def layer_of(w: Weight, bias: Tensor | None, state: LinearState, recast: bool) -> Layer:
    g, key = state.grad_output, state.recipe.key
    predictions = Predictions(*scales_of(state.input), *scales_of(state.weight), *scales_of(g)[1:])
    probe = g.probe if isinstance(g, ProbedState) else None
    w = as_weight(w, state.recipe)
    if isinstance(w, QuantizedWeight):
        return Layer(w.source, bias, probe, predictions, w.operand(state.recipe), key, False, recast)
    return Layer(w, bias, probe, predictions, None, key, False, recast)


def renew(state: LinearState, renewed: Renewed) -> LinearState:
    x = state.input if renewed.input is None else ScaleState(*renewed.input)  # type: ignore[arg-type]
    w = state.weight if renewed.weight is None else ScaleState(*renewed.weight)  # type: ignore[arg-type]
    return LinearState(x, w, state.grad_output, state.recipe)


def apply(call: Call, states: Sequence[LinearState]) -> tuple[Sequence[Tensor], list[LinearState]]:
    if states[0].recipe.observer is not None:
        return states[0].recipe.observer(call, states)
    outputs, renewed = run(call)
    return outputs, list(map(renew, states, renewed))


def layers_of(ws: Sequence[Weight], bias: Any, states: Any, recast: bool, caller: str) -> tuple[Layer, ...]:
    biases = [None] * len(ws) if bias is None else checks.several(bias, len(ws), "bias", caller)
    for each in checks.several(states, len(ws), "state", caller):
        checks.state(each, f"{caller}, for each weight,")
    return tuple([layer_of(w, biases[i], states[i], recast) for i, w in enumerate(ws)])


def like_given(states: list[LinearState], given: Sequence[LinearState]) -> Any:
    return states if isinstance(given, list) else tuple(states)


def _project(x: Tensor, w: Any, state: Any, bias: Any, gain: Tensor | None, eps: float, caller: str) -> Any:
    if isinstance(w, tuple | list):
        outputs, states = apply(Call(x, layers_of(w, bias, state, gain is not None, caller), gain, eps), state)
        return tuple(outputs), like_given(states, state)
    checks.state(state, caller)
    (y,), (state,) = apply(Call(x, (layer_of(w, bias, state, gain is not None),), gain, eps), (state,))
    return y, state


@overload
def linear(x: Tensor, w: Weight, state: LinearState, *, bias: Tensor | None = None) -> tuple[Tensor, LinearState]: ...
@overload
def linear(x: Tensor, w: Weights, state: States, *, bias: Biases = None) -> tuple[tuple[Tensor, ...], States]: ...
def linear(x: Tensor, w: Any, state: Any, *, bias: Any = None) -> Any:
    """`F.linear` in float8. Returns the output, and the state with the input's and weight's amaxes recorded.

    With tuples for `w`, `state` and `bias`, several layers share one cast of `x`, and the results are tuples too.

    >>> y, state = linear(torch.ones(2, 3), torch.ones(4, 3), fp8func.init_state(fp8func.Recipe(emulate=True)))
    >>> y[0], state.input.amax_history[0]
    (tensor([3., 3., 3., 3.]), tensor(1.))
    """
    return _project(x, w, state, bias, None, 0.0, "linear")


@overload
def rms_norm_linear(
    x: Tensor, norm_weight: Tensor, w: Weight, state: LinearState, *, eps: float = ..., bias: Tensor | None = None
) -> tuple[Tensor, LinearState]: ...
@overload
def rms_norm_linear(
    x: Tensor, norm_weight: Tensor, w: Weights, state: States, *, eps: float = ..., bias: Biases = None
) -> tuple[tuple[Tensor, ...], States]: ...
def rms_norm_linear(x: Tensor, norm_weight: Tensor, w: Any, state: Any, *, eps: float = 1e-6, bias: Any = None) -> Any:
    """`linear(F.rms_norm(x, x.shape[-1:], norm_weight, eps), w, state, bias=bias)`, the norm fused with the cast."""
    checks.floating("norm_weight", norm_weight)
    return _project(x, w, state, bias, norm_weight, checks.eps(eps, x), "rms_norm_linear")


def mlp(
    x: Tensor,
    w_in: Weight | Weights,
    w_out: Weight,
    state: States,
    *,
    activation: str,
    bias: Biases = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, States]:
    """An optional RMSNorm, a projection, an activation and a projection, fused with the casts.

    `activation` is "silu", "gelu", "gelu_tanh", "quick_gelu", "relu" or "relu2". `w_in` is one weight, or
    `(gate, up)` for `activation(gate) * up`. `state` and `bias` have one entry for each weight, in order.
    """
    if activation not in activations.NAMES:
        raise ValueError(f"activation must be one of {', '.join(activations.NAMES)}, got {activation!r}")
    first = w_in if isinstance(w_in, tuple | list) else (w_in,)
    if not 1 <= len(first) <= 2:
        raise TypeError(f"w_in must be one weight or the pair (gate, up), got {len(first)} weights")
    layers, eps = (
        layers_of((*first, w_out), bias, state, True, "mlp"),
        0.0 if norm_weight is None else checks.eps(eps, x),
    )
    (y,), states = apply(Call(x, layers, norm_weight, eps, activation), state)
    return y, like_given(states, state)


def swiglu_mlp(
    x: Tensor,
    w_gate_up: Weight,
    w_down: Weight,
    state: tuple[LinearState, LinearState],
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, tuple[LinearState, LinearState]]:
    """An optional RMSNorm, one GEMM for gate and up (gate's rows first), `silu(gate) * up`, and the down GEMM.

    `state` is a pair: the first GEMM's state and the second's.
    """
    if not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError("swiglu_mlp takes a pair of states, one for each GEMM: (init_state(), init_state())")
    layers, eps = (
        layers_of((w_gate_up, w_down), None, state, True, "swiglu_mlp"),
        0.0 if norm_weight is None else checks.eps(eps, x),
    )
    (y,), states = apply(Call(x, layers, norm_weight, eps, "silu", True), state)
    return y, like_given(states, state)


def cross_entropy_by(
    run_call: Callable[[Call], Tensor], x: Tensor, layer: Layer, target: Tensor,
    ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0, softcap: float | None = None,
    classes: int | None = None, logits: Tensor | None = None,
) -> Tensor:  # fmt: skip
    checks.loss(x, layer.weight, target, ignore_index, reduction, label_smoothing, softcap)
    cap = None if softcap is None else float(softcap)
    loss = Loss(ignore_index, reduction != "none", reduction == "mean", float(label_smoothing), cap, classes)
    target = target.long()
    losses = run_call(Call(as_tokens(x), (layer,), target=target.reshape(-1), loss=loss, logits=logits))
    if reduction != "mean":
        return losses.view(() if reduction == "sum" else target.shape)
    # Of no token, the mean is NaN and its gradients are 0, as in torch.
    return torch.where((target != ignore_index).any(), losses.view(()), torch.nan)


def linear_cross_entropy(
    x: Tensor,
    w: Weight,
    target: Tensor,
    state: LinearState,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> tuple[Tensor, LinearState]:
    """`F.cross_entropy` of a head's float32 logits, which are never all held. Returns the loss and the state.

    `x` is `(..., in)` and `target` is `(...)`. With `softcap`, the logits are `softcap * tanh(logits / softcap)`.
    Under `Recipe(high_precision=("output",))` the loss is exact, and only the gradients use float8.
    """
    checks.state(state, "linear_cross_entropy")
    states = [state]

    def run_call(call: Call) -> Tensor:
        (losses,), states[:] = apply(call, (state,))
        return losses

    loss = cross_entropy_by(
        run_call, x, layer_of(w, bias, state, True), target, ignore_index, reduction, label_smoothing, softcap
    )
    return loss, states[0]
