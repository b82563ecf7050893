"""A stage's two passes as eager autograd runs them. On symbols, these are what a stage's plans are traced from.

Any work that does not depend on a call's values belongs here, since it then runs only when a plan is traced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import tracing
from fp8func.runtime.general import Flat, flatten
from fp8func.runtime.saving import Saving, save
from fp8func.runtime.totals import weights_worth_adding
from fp8func.stages.call import Call, Gradients, Renewed, Trainable, as_tokens
from fp8func.stages.stage import Grads, Stage


class Backward:
    """What the backward passes of like calls have in common. It is the key of their plans."""

    def __init__(self, stage: Stage[Any], call: Call, saving: Saving, is_token_shown: bool) -> None:
        self.stage = stage
        self.saving = saving
        self.first_shown = 0 if is_token_shown else 1  # the first saved tensor is the token, which may be shown too
        self.is_planned = isinstance(call.x, tracing.Symbol)
        # By layer, the Function's edges to the weights whose gradient may be added inside the GEMM.
        self.weight_edges = weights_worth_adding(stage.options, call) if self.is_planned else {}
        # The reporters are the layers whose amaxes go straight to `probe.grad`, whichever gradients are asked for.
        self.reporters = [i for i, layer in enumerate(stage.options.layers) if layer.module and layer.probed]


class Pending(NamedTuple):
    """What one call's backward pass needs, beside the tensors that autograd saves."""

    backward: Backward
    held: tuple[Tensor, ...]
    probes: tuple[Any, ...]  # one for each of `backward.reporters`
    shape: tuple[int, ...]  # of the first output


class Forward(NamedTuple):
    outputs: tuple[Tensor, ...]  # with a backward pass, the last is the token that `general.py` explains
    renewed: tuple[Renewed, ...]
    shown: tuple[Tensor, ...] = ()  # the tensors that autograd saves, starting with the token
    pending: Pending | None = None


def _like_tokens(matrix: Tensor, like: Tensor) -> Tensor:
    """A new matrix of tokens, with the leading axes of `like`."""
    return matrix if like.ndim == 2 else tracing.with_shape(matrix, (*like.shape[:-1], matrix.shape[1]))


@tracing.step(lambda tensor: tracing.Buffer(tensor.shape, tensor.stride(), tensor.dtype))
def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _as_token(tensor: Any, others: Any) -> Tensor:
    """Autograd gives the token a history. So it is an alias, unless the plan made it and returns it nowhere else."""
    is_buffer = isinstance(tensor, tracing.Symbol) and tensor.is_whole() and tensor.storage.origin == "buffer"
    return tensor if is_buffer and tensor.storage not in tracing.storages(others) else _detached(tensor)


def forward(stage: Stage[Any], call: Call, has_hooks: bool) -> Forward:
    tokens = as_tokens(call.x)
    matrices, renewed, saved = stage.forward(call._replace(x=tokens))
    outputs = tuple([_like_tokens(y, call.x) for y in matrices])
    if not stage.differentiable:
        return Forward(outputs, tuple(renewed))
    saving, shown, held = save(saved, call, tokens, renewed, has_hooks)
    # A saved-tensor hook costs more than a launch. So under such hooks, a tensor that is shown anyway is the token.
    is_token_shown = has_hooks and bool(shown) and shown[0].dtype.is_floating_point
    if is_token_shown:
        token, shown = _as_token(shown[0], (outputs, renewed, shown[1:], held)), shown[1:]
    else:
        token = tracing.empty("token", tracing.dense((1,), outputs[0].dtype), outputs[0])
    backward = Backward(stage, call, saving, is_token_shown)
    probes = tuple([call.layers[i].probe for i in backward.reporters])
    pending = Pending(backward, held, probes, tuple(outputs[0].shape))
    return Forward((*outputs, token), tuple(renewed), (token, *shown), pending)


def backward(
    form: Backward, grads: Grads, shown: Sequence[Tensor], held: Sequence[Tensor], amaxes: Grads, weight_totals: Grads
) -> Flat:
    """The Function's gradients. `amaxes` are the reporters' `probe.grad`. `weight_totals` go with `weight_edges`."""
    totals = [Trainable()] * len(form.stage.options.layers)
    for i, total in zip(form.weight_edges, weight_totals, strict=False):
        totals[i] = Trainable(weight=total)
    for i, total in zip(form.reporters, amaxes, strict=True) if form.is_planned else ():
        totals[i] = totals[i]._replace(probe=total)
    tracing.pin((totals, held[:1] if form.saving.has_statistics else ()))
    matrices = [None if grad is None else as_tokens(grad) for grad in grads]
    gradients = form.stage.backward(matrices, form.saving.unpack(shown, held), totals)
    if gradients.x is not None:
        gradients = gradients._replace(x=_like_tokens(gradients.x, next(grad for grad in grads if grad is not None)))
    return report(form, gradients, amaxes)


planned_backward = tracing.planned(backward)


def report(form: Backward, gradients: Gradients, amaxes: Grads) -> Flat:
    """The Function's gradients, after adding to the reporters' `probe.grad` whatever no cast has added."""
    layers = list(gradients.layers)
    for i, total in zip(form.reporters, amaxes, strict=True):
        if total is not None and layers[i].probe is not None:
            tracing.call(_add_amaxes, total, layers[i].probe)
        layers[i] = layers[i]._replace(probe=None)
    return None, *flatten(gradients._replace(layers=layers))


def _add_amaxes(total: torch.Tensor, amaxes: torch.Tensor) -> None:
    total.add_(amaxes.detach())
