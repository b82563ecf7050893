"""The layers as pure functions. Each builds a `Call` from its arguments and states, and returns new states."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from fp8func.functional.quantize import QuantizedWeight, as_weight, scales_of
from fp8func.ops import activations
from fp8func.runtime import checks
from fp8func.runtime.parallel import gathered_for, parallel_linear
from fp8func.runtime.run import run
from fp8func.stages.call import Call, Layer, Loss, Predictions, Renewed, as_tokens
from fp8func.state.types import LinearState, ProbedState, ScaleState, note_use

Weight = Tensor | QuantizedWeight
Weights = tuple[Weight, ...] | list[Weight]
States = Sequence[LinearState]
Biases = Sequence[Tensor | None] | None


def layer_of(w: Weight, bias: Tensor | None, state: LinearState, recast: bool) -> Layer:
    """A call's `Layer` for a weight and its state. With `recast`, the backward pass casts the weight again."""
    g, key = state.grad_output, state.recipe.key
    predictions = Predictions(*scales_of(state.input), *scales_of(state.weight), *scales_of(g)[1:])
    probe = note_use(g.probe) if isinstance(g, ProbedState) else None
    w = as_weight(w, state.recipe)
    if isinstance(w, QuantizedWeight):
        return Layer(w.source, bias, probe, predictions, w.operand(state.recipe), key, False, recast)
    return Layer(w, bias, probe, predictions, None, key, False, recast)


def renew(state: LinearState, renewed: Renewed) -> LinearState:
    x = state.input if renewed.input is None else ScaleState(*renewed.input)  # type: ignore[arg-type]
    w = state.weight if renewed.weight is None else ScaleState(*renewed.weight)  # type: ignore[arg-type]
    return LinearState(x, w, state.grad_output, state.recipe)


def apply(call: Call, states: Sequence[LinearState]) -> tuple[Sequence[Tensor], list[LinearState]]:
    """Run a call, and return its outputs and the new states."""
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
    """The new states as a list or a tuple, whichever the caller gave."""
    return states if isinstance(given, list) else tuple(states)


def _on_dtensors(x: Any, w: Any, state: LinearState, bias: Any) -> tuple[Tensor, LinearState]:
    checks.state(state, "linear")
    states = [state]

    def on_pieces(start: Call, w: Tensor, bias: Tensor | None) -> Tensor:
        call = Call(start.x, (layer_of(w, bias, state, False),), *start[2:])
        (y,), states[:] = apply(call, (state,))
        return y

    return parallel_linear(on_pieces, lambda: state, x, w, bias), states[0]


def _several_on_dtensors(x: Any, ws: Sequence[Any], states: Any, bias: Any) -> Any:
    biases = [None] * len(ws) if bias is None else checks.several(bias, len(ws), "bias", "linear")
    for each in checks.several(states, len(ws), "state", "linear"):
        checks.state(each, "linear, for each weight,")
    if not all([hasattr(w, "placements") for w in ws]):
        raise TypeError("linear got a DTensor among its weights, so all must be; use distribute_tensor")
    noted = gathered_for(x, ws, states[0])
    results = [_on_dtensors(x if noted is None else noted, w, states[i], biases[i]) for i, w in enumerate(ws)]
    return tuple([y for y, _ in results]), like_given([state for _, state in results], states)


def _project(
    x: Tensor, w: Any, state: Any, bias: Any, caller: str, norm: str = "", gain: Tensor | None = None, eps: float = 0.0
) -> Any:
    if isinstance(w, tuple | list):
        outputs, states = apply(Call(x, layers_of(w, bias, state, norm != "", caller), gain, eps, norm=norm), state)
        return tuple(outputs), like_given(states, state)
    checks.state(state, caller)
    (y,), (state,) = apply(Call(x, (layer_of(w, bias, state, norm != ""),), gain, eps, norm=norm), (state,))
    return y, state


@overload
def linear(x: Tensor, w: Weight, state: LinearState, *, bias: Tensor | None = None) -> tuple[Tensor, LinearState]: ...
@overload
def linear(x: Tensor, w: Weights, state: States, *, bias: Biases = None) -> tuple[tuple[Tensor, ...], States]: ...
def linear(
    x: Tensor, w: Weight | Weights, state: LinearState | States, *, bias: Tensor | Biases = None
) -> tuple[Tensor, LinearState] | tuple[tuple[Tensor, ...], States]:
    """`F.linear` in float8. Returns the output, and the state with the input's and weight's amaxes recorded.

    `x` is `(..., in)`, `w` is `(out, in)`, `bias` is `(out,)`, and the output is `(..., out)`.
    With tuples for `w`, `state` and `bias`, several layers share one cast of `x`, and the results are tuples too.
    If `w` is a DTensor, `x`, `bias` and the output are too, and the state is this rank's own.

    >>> y, state = linear(torch.ones(2, 3), torch.ones(4, 3), fp8func.init_state(fp8func.Recipe(emulate=True)))
    >>> y[0], state.input.amax_history[0]
    (tensor([3., 3., 3., 3.]), tensor(1.))
    """
    if isinstance(w, tuple | list) and any([hasattr(each, "placements") for each in w]):
        return _several_on_dtensors(x, w, state, bias)
    if hasattr(w, "placements"):
        return _on_dtensors(x, w, state, bias)  # type: ignore[arg-type]
    return _project(x, w, state, bias, "linear")


@overload
def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    w: Weight,
    state: LinearState,
    *,
    eps: float = ...,
    bias: Tensor | None = None,
) -> tuple[Tensor, LinearState]: ...
@overload
def rms_norm_linear(
    x: Tensor, norm_weight: Tensor | None, w: Weights, state: States, *, eps: float = ..., bias: Biases = None
) -> tuple[tuple[Tensor, ...], States]: ...
def rms_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    w: Weight | Weights,
    state: LinearState | States,
    *,
    eps: float = 1e-6,
    bias: Tensor | Biases = None,
) -> tuple[Tensor, LinearState] | tuple[tuple[Tensor, ...], States]:
    """`linear(F.rms_norm(x, x.shape[-1:], norm_weight, eps), w, state, bias=bias)`, the norm fused with the cast.

    `norm_weight` is `(in,)`, or None for a norm without a gain. The other shapes, and the tuples, are as in `linear`.

    >>> rms_norm_linear(torch.full((1, 4), 5.0), None, torch.ones(2, 4), fp8func.init_state())[0]
    tensor([[4., 4.]])
    """
    if norm_weight is not None:
        checks.floating("norm_weight", norm_weight)
    return _project(x, w, state, bias, "rms_norm_linear", "rms", norm_weight, checks.eps(eps, x))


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
    norm: bool = False,
) -> tuple[Tensor, States]:
    """An optional RMSNorm, a projection, an activation and a projection, fused with the casts.

    `activation` is "silu", "gelu", "gelu_tanh", "quick_gelu", "relu" or "relu2". `w_in` is one weight, or
    `(gate, up)` for `activation(gate) * up`. `state` and `bias` have one entry for each weight, in order.
    There is a norm if `norm_weight` is given, and one without a gain if only `norm` is set.

    `x` is `(..., in)`, `norm_weight` is `(in,)`, each of `w_in` is `(hidden, in)`, `w_out` is `(out, hidden)`, and the
    output is `(..., out)`.

    >>> w_in, w_out, state = torch.tensor([[1.0, 1.0], [-1.0, -1.0]]), torch.ones(1, 2), [fp8func.init_state()] * 2
    >>> mlp(torch.full((1, 2), 5.0), w_in, w_out, state, activation="relu", norm=True)[0]
    tensor([[2.]])
    """
    if not isinstance(norm, bool):
        raise TypeError(f"norm must be True or False, got {type(norm).__name__}; pass a gain as norm_weight")
    if activation not in activations.NAMES:
        raise ValueError(f"activation must be one of {', '.join(activations.NAMES)}, got {activation!r}")
    first = w_in if isinstance(w_in, tuple | list) else (w_in,)
    if not 1 <= len(first) <= 2:
        raise TypeError(f"w_in must be one weight or the pair (gate, up), got {len(first)} weights")
    layers = layers_of((*first, w_out), bias, state, True, "mlp")
    kind = "rms" if norm or norm_weight is not None else ""
    eps = checks.eps(eps, x) if kind else 0.0
    (y,), states = apply(Call(x, layers, norm_weight, eps, activation, norm=kind), state)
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

    `x` is `(..., in)`, `norm_weight` is `(in,)`, `w_gate_up` is `(2 * hidden, in)`, `w_down` is `(out, hidden)`, and
    the output is `(..., out)`. `state` is a pair: the first GEMM's state and the second's.

    >>> state = fp8func.init_state(), fp8func.init_state()
    >>> y, state = swiglu_mlp(torch.ones(3, 8), torch.ones(32, 8), torch.ones(4, 16), state)
    >>> y.shape, state[1].input.amax_history[0].round()
    (torch.Size([3, 4]), tensor(64.))
    """
    if not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError("swiglu_mlp takes a pair of states, one for each GEMM: (init_state(), init_state())")
    layers = layers_of((w_gate_up, w_down), None, state, True, "swiglu_mlp")
    eps = 0.0 if norm_weight is None else checks.eps(eps, x)
    (y,), states = apply(Call(x, layers, norm_weight, eps, "silu", merged=True), state)
    return y, like_given(states, state)


def cross_entropy_by(
    run_call: Callable[[Call], Tensor], x: Tensor, layer: Layer, target: Tensor,
    ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0, softcap: float | None = None,
    classes: int | None = None, logits: Tensor | None = None, z_loss: float = 0.0,
) -> Tensor:  # fmt: skip
    """Check a loss's arguments, build its call, and reduce what `run_call` gives for it."""
    checks.loss(x, layer.weight, target, ignore_index, reduction, label_smoothing, softcap)
    checks.z_loss(z_loss, label_smoothing, softcap)
    checks.num_classes(classes, layer.weight)
    cap = None if softcap is None else float(softcap)
    summed, mean = reduction != "none", reduction == "mean"
    loss = Loss(ignore_index, summed, mean, float(label_smoothing), cap, classes, float(z_loss))
    target = target.long()
    losses = run_call(Call(as_tokens(x), (layer,), target=target.reshape(-1), loss=loss, logits=logits))
    if reduction != "mean":
        return losses.view(() if reduction == "sum" else target.shape)
    # If every target is ignored, the mean is NaN and its gradients are 0, as in torch.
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
    z_loss: float = 0.0,
    num_classes: int | None = None,
) -> tuple[Tensor, LinearState]:
    """`F.cross_entropy` of a head's float32 logits, which are never all held. Returns the loss and the state.

    `x` is `(..., in)`, `w` is `(classes, in)`, `bias` is `(classes,)` and `target` is `(...)`. The loss is a scalar,
    or `(...)` with `reduction="none"`. With `softcap`, the logits are `softcap * tanh(logits / softcap)`. `z_loss` adds
    `z_loss * logsumexp(logits) ** 2` for each counted token. Only the first `num_classes` rows of a padded `w` count.
    Under `Recipe(high_precision=("output",))` the loss is exact, and only the gradients use float8.

    >>> x, w, target = torch.ones(3, 4), torch.zeros(16, 4), torch.tensor([0, 9, 2])
    >>> linear_cross_entropy(x, w, target, fp8func.init_state(), num_classes=10)[0]  # log(10)
    tensor(2.3026)
    """
    checks.state(state, "linear_cross_entropy")
    states = [state]

    def run_call(call: Call) -> Tensor:
        (losses,), states[:] = apply(call, (state,))
        return losses

    layer = layer_of(w, bias, state, True)
    loss = cross_entropy_by(
        run_call, x, layer, target, ignore_index, reduction, label_smoothing, softcap, num_classes, z_loss=z_loss
    )
    return loss, states[0]
