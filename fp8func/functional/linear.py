"""The layers as pure functions: states in, a `Call`, and states out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8func.functional import checks
from fp8func.functional.autograd import as_tokens
from fp8func.functional.call import Call, Layer, Loss, Predictions, Renewed
from fp8func.functional.quantize import QuantizedWeight, as_weight, scales_of
from fp8func.functional.run import run
from fp8func.ops import Scales
from fp8func.ops.values import NO_SCALES
from fp8func.state.types import LinearState, ProbedState, ScaleState

Weight = Tensor | QuantizedWeight


def layer_of(w: Weight, bias: Tensor | None, state: LinearState, recast: bool) -> Layer:
    g, key = state.grad_output, state.recipe.key
    gradient = NO_SCALES if g is None else Scales(None, g.scale, g.initialized)
    predictions = Predictions(scales_of(state.input), scales_of(state.weight), gradient)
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


def linear(x: Tensor, w: Weight, state: LinearState, *, bias: Tensor | None = None) -> tuple[Tensor, LinearState]:
    """`F.linear` in float8. Returns the output, and the state with the input's and weight's amaxes recorded.

    >>> y, state = linear(torch.ones(2, 3), torch.ones(4, 3), fp8func.init_state(fp8func.Recipe(emulate=True)))
    >>> y[0], state.input.amax_history[0]
    (tensor([3., 3., 3., 3.]), tensor(1.))
    """
    checks.state(state, "linear")
    (y,), (state,) = apply(Call(x, (layer_of(w, bias, state, False),)), (state,))
    return y, state


def rms_norm_linear(
    x: Tensor, norm_weight: Tensor, w: Weight, state: LinearState, *, eps: float = 1e-6, bias: Tensor | None = None
) -> tuple[Tensor, LinearState]:
    """`linear(F.rms_norm(x, x.shape[-1:], norm_weight, eps), w, state, bias=bias)`, the norm fused with the cast."""
    checks.state(state, "rms_norm_linear")
    checks.floating("norm_weight", norm_weight)
    (y,), (state,) = apply(Call(x, (layer_of(w, bias, state, True),), norm_weight, checks.eps(eps, x)), (state,))
    return y, state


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
    for each in state:
        checks.state(each, "swiglu_mlp, for each GEMM,")
    layers = (layer_of(w_gate_up, None, state[0], True), layer_of(w_down, None, state[1], True))
    (y,), states = apply(
        Call(x, layers, norm_weight, 0.0 if norm_weight is None else checks.eps(eps, x), "silu"), state
    )
    return y, states if isinstance(state, list) else tuple(states)  # type: ignore[return-value]


def cross_entropy_by(
    run_call: Callable[[Call], Tensor], x: Tensor, layer: Layer, target: Tensor,
    ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    checks.loss(x, layer.weight, target, ignore_index, reduction, label_smoothing, softcap)
    loss = Loss(ignore_index, reduction != "none", float(label_smoothing), None if softcap is None else float(softcap))
    target = target.long()
    losses = run_call(Call(as_tokens(x), (layer,), target=target.reshape(-1), loss=loss))
    if reduction != "mean":
        return losses.view(() if reduction == "sum" else target.shape)
    count = (target != ignore_index).sum()  # of none, the mean is NaN and its gradients are 0, as in torch
    return torch.where(count > 0, losses.view(()) / count.clamp(min=1), torch.nan)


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
