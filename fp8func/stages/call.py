"""What a call hands to a stage, and what it gets back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func.ops import Operand, Route, Scales, Source


def as_tokens(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Predictions(NamedTuple):
    """A `LinearState` as the casts read it. grad_output's has no history: its amax leaves through the probe."""

    input_history: Tensor | None = None
    input_scale: Tensor | None = None
    input_initialized: Tensor | None = None
    weight_history: Tensor | None = None
    weight_scale: Tensor | None = None
    weight_initialized: Tensor | None = None
    grad_output_scale: Tensor | None = None
    grad_output_initialized: Tensor | None = None

    @property
    def input(self) -> Scales:
        return Scales(self.input_history, self.input_scale, self.input_initialized)

    @property
    def weight(self) -> Scales:
        return Scales(self.weight_history, self.weight_scale, self.weight_initialized)

    @property
    def grad_output(self) -> Scales:
        return Scales(None, self.grad_output_scale, self.grad_output_initialized)

    def without_histories(self) -> "Predictions":
        return self._replace(input_history=None, weight_history=None)


class Trainable(NamedTuple):
    """A layer's tensors that can have gradients, or those gradients."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    probe: Tensor | None = None


class WeightShape(NamedTuple):
    """Stands for a weight that is cast already, where nothing takes its gradient."""

    shape: tuple[int, ...]


class Layer(NamedTuple):
    """One weight's share of a call."""

    weight: Tensor  # only the gradient's handle, if it is cast already
    bias: Tensor | None
    probe: Tensor | None
    state: Predictions
    cast: Operand | None  # the weight, if it is cast already
    recipe: str  # Recipe.key
    module: bool  # all amaxes leave through the probe, and the state is not renewed
    recast: bool  # hold the weight for the backward pass, not a cast of it that FSDP could not free


class Adapter(NamedTuple):
    """LoRA on a layer: it adds `scaling * x @ a.T @ b.T` to the output, in high precision."""

    a: Tensor
    b: Tensor
    scaling: float


class AdapterGrads(NamedTuple):
    a: Tensor | None = None
    b: Tensor | None = None


Adapters = tuple[Adapter | None, ...]  # one for each layer; empty if no layer has one


class Loss(NamedTuple):
    """A cross-entropy's options."""

    ignore_index: int
    summed: bool
    mean: bool  # the sum is divided by the number of targets that are not ignored
    smoothing: float
    cap: float | None
    classes: int | None = None  # only so many of a padded weight's rows count
    z_loss: float = 0.0  # times the square of each counted token's log-sum-exp
    is_known: bool = False  # the caller has each token's loss already, so the forward pass may give zeros


class Ranks(NamedTuple):
    """A process group."""

    group: str  # its name
    size: int


class Call(NamedTuple):
    """Perhaps a norm, and then layers. With an activation, the last layer reads the others: `activation(first)`, or
    `activation(first) * second`.

    `norm` is "layer" for a LayerNorm, with an optional `gain` and `shift`; or "rms" for an RMSNorm, with an optional
    `gain`. A `gain` alone also means an RMSNorm. A norm is over the last axis, and its result has the dtype of `x`.

    With a `loss`, the output is the cross-entropy of the one layer's logits and `target`, as a column.

    With a `route`, each weight is a stack, and `x` has a row for each token or for each copy. So has the output: for
    each copy from one layer; and for each token from an MLP, where `gain` holds the weights of a sum over its copies.
    """

    x: Tensor
    layers: tuple[Layer, ...]
    gain: Tensor | None = None
    eps: float = 0.0
    activation: str = ""
    merged: bool = False  # the one first layer gives gate and up side by side
    target: Tensor | None = None
    loss: Loss | None = None
    route: Route | None = None
    norm: str = ""
    shift: Tensor | None = None
    cast: Operand | None = None  # a plain input, if it is cast already. `x` is then only the gradient's handle.
    scatter: Ranks | None = None  # those over which one plain layer's output is reduce-scattered
    logits: Tensor | None = None  # the one layer's output, if it is known already. A loss then need not compute it.
    adapters: Adapters = ()  # not with a loss or a route
    gate_last: bool = False  # in the merged layer's output; not with a route
    limit: float | None = None  # the merged layer's output is gpt-oss's: see `producers.clamped`. Only with a route.

    @property
    def producer(self) -> str:
        """What computes the matrix that the first layers read."""
        if self.norm:
            return f"{self.norm}_norm"
        return "plain" if self.gain is None or self.route is not None else "rms_norm"

    def source(self, picks: Tensor | None = None) -> Source:
        """What the producer computes that from."""
        return Source(self.x, self.gain, picks=picks, shift=self.shift)


class Renewed(NamedTuple):
    """The parts of a layer's state that its forward pass changed."""

    input: Scales | None
    weight: Scales | None


class Gradients(NamedTuple):
    x: Tensor | None
    gain: Tensor | None
    layers: list[Trainable]
    scale: Tensor | None = None  # the one that grad_output got, for second derivatives
    shift: Tensor | None = None
    adapters: tuple[AdapterGrads, ...] = ()


class LayerOptions(NamedTuple):
    recipe: str
    dtype: torch.dtype  # the weight's
    precast: bool
    module: bool
    recast: bool
    grad_weight: bool
    grad_bias: bool
    probed: bool
    adapted: bool
    grad_a: bool  # for its adapter's matrices
    grad_b: bool

    @property
    def trains(self) -> bool:
        return self.grad_weight or self.grad_bias or self.grad_a or self.grad_b


class Options(NamedTuple):
    """All that decides which casts and GEMMs a call needs."""

    layers: tuple[LayerOptions, ...]
    x_dtype: torch.dtype
    dtype: torch.dtype  # of the outputs
    autocast: bool
    grad_input: bool  # for the input, or a norm's gain or shift
    producer: str
    eps: float
    activation: str
    merged: bool
    gate_last: bool
    limit: float | None
    partitioned: bool  # the compiler will split this graph into a forward and a backward one
    exact: bool  # hold the operands themselves, for derivatives that `higher_order` computes
    loss: Loss | None
    routing: str  # with a route, whether `x` has a row for each of the "copies", or each token's is "shared"
    precast: bool = False  # whether the input is cast already
    scatter: Ranks | None = None

    @property
    def differentiable(self) -> bool:
        return self.grad_input or any(layer.trains for layer in self.layers)
