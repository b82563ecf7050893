"""Experts as pure functions."""

from torch import Tensor

from fp8func.functional.linear import Weight, apply, layer_of, layers_of, like_given
from fp8func.ops import Route
from fp8func.ops.routing import routes
from fp8func.runtime import checks
from fp8func.stages.call import Call, as_tokens
from fp8func.state.types import LinearState


def grouped_linear(
    x: Tensor, w: Weight, offsets: Tensor, state: LinearState, *, bias: Tensor | None = None
) -> tuple[Tensor, LinearState]:
    """Rows of `x`, sorted by group, through `w` of shape (groups, out, in). One state serves all the groups.

    `offsets` holds each group's end, on the device. Each is clamped between the previous end and `len(x)`. Rows past
    the last end give zeros and get no gradient. `x` is (rows, in), `offsets` is (groups,), `bias` is (groups, out),
    and the output is (rows, out).

    >>> w, state = torch.tensor([[[1.0]], [[2.0]]]), fp8func.init_state(fp8func.Recipe(emulate=True))
    >>> grouped_linear(torch.ones(4, 1), w, torch.tensor([1, 3]), state)[0].T
    tensor([[1., 2., 2., 0.]])
    """
    checks.state(state, "grouped_linear")
    layer = layer_of(w, bias, state, True)
    checks.offsets(x, layer.weight, offsets)
    (y,), (state,) = apply(Call(x, (layer,), route=routes.by_offsets(offsets, x.shape[0])), (state,))
    return y, state


def route_tokens(x: Tensor, index: Tensor, weights: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Route]:
    """`x` and `weights` as matrices, and the route of the tokens' copies to the matrices of `w`."""
    checks.choices(x, index, weights, w)
    return as_tokens(x), as_tokens(weights), routes.by_index(as_tokens(index), w.shape[0])


def swiglu_experts(
    x: Tensor, index: Tensor, weights: Tensor, w_gate_up: Weight, w_down: Weight, state: tuple[LinearState, LinearState]
) -> tuple[Tensor, tuple[LinearState, LinearState]]:
    """A routed layer: `sum_j weights[t, j] * expert[index[t, j]](x[t])`, where each expert is a `swiglu_mlp`.

    `w_gate_up` is (experts, 2 * hidden, width), gate first, and `w_down` is (experts, width, hidden). `state` is a
    pair, one for each. `x` and the output are (..., width), and `index` and `weights` are (..., choices). An index
    outside the experts contributes nothing.

    >>> x, index, weights = torch.ones(2, 8), torch.tensor([[0], [5]]), torch.ones(2, 1)
    >>> state = fp8func.init_state(), fp8func.init_state()
    >>> swiglu_experts(x, index, weights, torch.ones(3, 32, 8), torch.ones(3, 8, 16), state)[0][:, 0]
    tensor([1024.,    0.])
    """
    layers = layers_of((w_gate_up, w_down), None, state, True, "swiglu_experts")
    tokens, weights, route = route_tokens(x, index, weights, layers[0].weight)
    (y,), states = apply(Call(tokens, layers, weights, activation="silu", merged=True, route=route), state)
    return y.view(*x.shape[:-1], y.shape[1]), like_given(states, state)
