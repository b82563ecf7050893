"""What a call hands to a stage, and what it gets back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8func.ops import Operand, Route, Scales, Source


def as_tokens(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class Predictions(NamedTuple):
    """A `LinearState` as the casts read it. grad_output needs no history, since a probe reports its amax."""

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
    """Stands for a weight that is cast already and needs no gradient."""

    shape: tuple[int, ...]


class Layer(NamedTuple):
    """One layer of a call: its tensors, its state and its options."""

    weight: Tensor  # if there is a `cast`, this only receives the gradient
    bias: Tensor | None
    probe: Tensor | None
    state: Predictions
    cast: Operand | None  # the weight, if it is cast already
    recipe: str  # Recipe.key
    module: bool  # as in a module, the probe reports all three amaxes, and no new state is returned
    recast: bool  # the backward pass casts the weight again, since FSDP could not free a held cast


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
    classes: int | None = None  # only the first `classes` rows of a padded weight count
    z_loss: float = 0.0  # the factor of each counted token's squared log-sum-exp, which is added to its loss
    is_known: bool = False  # the caller has each token's loss already, so the forward pass may give zeros


class Ranks(NamedTuple):
    """A process group."""

    group: str  # its name
    size: int


class Call(NamedTuple):
    """An optional norm, and then layers that read its result.

    With an activation, the call is an MLP. The last layer then reads the others' outputs, as `activation(first)` or
    `activation(first) * second`.

    `norm` is "layer" for a LayerNorm, with an optional `gain` and `shift`; or "rms" for an RMSNorm, with an optional
    `gain`. A `gain` alone also means an RMSNorm. A norm is over the last axis, and its result has the dtype of `x`.

    With a `loss`, the output is the cross-entropy of the one layer's logits and `target`, as a column.

    With a `route`, each weight is a stack, and `x` has a row for each token or for each copy of a token. A single layer
    gives a row for each copy. An MLP gives a row for each token, which is the sum over its copies, weighted by `gain`.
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
    cast: Operand | None = None  # a plain input, if it is cast already. `x` then only receives the gradient.
    scatter: Ranks | None = None  # the ranks over which one plain layer's output is reduce-scattered
    logits: Tensor | None = None  # the one layer's output, if it is known already. A loss then need not compute it.
    adapters: Adapters = ()  # a call with a loss or a route has none
    gate_last: bool = False  # the merged layer gives up first, and then the gate. Experts cannot have this.
    limit: float | None = None  # the limit of gpt-oss's clamped activation, for experts only; see `producers.clamped`

    @property
    def producer(self) -> str:
        """The name of the producer that computes the matrix which the first layers read."""
        if self.norm:
            return f"{self.norm}_norm"
        return "plain" if self.gain is None or self.route is not None else "rms_norm"

    def source(self, picks: Tensor | None = None) -> Source:
        """The tensors from which the producer computes that matrix."""
        return Source(self.x, self.gain, picks=picks, shift=self.shift)


class Renewed(NamedTuple):
    """The parts of a layer's state that its forward pass changed."""

    input: Scales | None
    weight: Scales | None


class Gradients(NamedTuple):
    x: Tensor | None
    gain: Tensor | None
    layers: list[Trainable]
    scale: Tensor | None = None  # the scale of grad_output's cast, which second derivatives need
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
    grad_a: bool  # whether the adapter's matrix `a` needs a gradient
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
    grad_input: bool  # whether the input, or a norm's gain or shift, needs a gradient
    producer: str
    eps: float
    activation: str
    merged: bool
    gate_last: bool
    limit: float | None
    partitioned: bool  # the compiler will split this graph into a forward and a backward one
    exact: bool  # hold the operands themselves, for derivatives that `higher_order` computes
    loss: Loss | None
    routing: str  # "copies" if `x` has a row for each copy, "shared" if it has one for each token, "" without a route
    precast: bool = False  # whether the input is cast already
    scatter: Ranks | None = None

    @property
    def differentiable(self) -> bool:
        return self.grad_input or any(layer.trains for layer in self.layers)
