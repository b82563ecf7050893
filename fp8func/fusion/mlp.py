"""Modules that are an MLP: one or two projections, an activation, and another projection."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.nn.handover import origin
from fp8func.nn.projection import Projection, can_join, is_untouched, run_together
from fp8func.ops import Source, activations
from fp8func.ops.casts.producers.activated import activate, split
from fp8func.stages.call import Call


class _Trial:
    """One run of a module whose layers give set values. Its other children are sorted by what they are called on."""

    def __init__(
        self, module: nn.Module, layers: list[Projection], rank: int, dtype: torch.dtype, training: bool
    ) -> None:
        self.training, self.dtype, self.rank, self.count = training, dtype, rank, (count := len(layers))
        self.before: list[nn.Module] = []
        self.layers: list[Any] = []
        self.between: list[nn.Module] = []
        self.after: list[nn.Module] = []
        self.given: list[Tensor] = []  # by the layers
        self.latest = self._fresh(layers[0].fp8_features[1])  # the one tensor that may go on outside the activation
        with probe.autocast_flags(training), probe.OnlySmooth():  # to notice a module that sets its own precision
            self.autocast = probe.autocast_state()
            output = probe.stand_in(module, training, self._calls)(self.latest)
        self._take(output)
        probe.require(len(set(self.layers)) == len(self.layers) == count and self.hidden.dtype == dtype)
        self.calls = (*self.before, None, *self.layers, *self.between, None, *self.after)

    def _fresh(self, width: int) -> Tensor:
        with compat.without_dispatch_modes():
            values = probe.sample(*probe.leading(self.rank, 1 + 256 // width), width, seed=len(self.given))
            values = values.to(self.dtype)
            self.unchanged = values.clone()
        return values

    def _take(self, x: Tensor) -> None:
        with compat.without_dispatch_modes():
            probe.require(x is self.latest and torch.equal(x, self.unchanged))

    def _calls(self, child: nn.Module) -> Any:
        return lambda x: self._project(child, x) if isinstance(child, Projection) else self._other(child, x)

    def _project(self, layer: Projection, x: Tensor) -> Tensor:
        probe.require(torch.is_grad_enabled() and probe.autocast_state() == self.autocast)
        self.layers.append(layer)
        if len(self.layers) == self.count:
            self.hidden, self.latest = x, self._fresh(layer.fp8_features[0])
            return self.latest
        self._take(x)
        with compat.without_dispatch_modes():
            values = probe.sample(*probe.leading(self.rank, 16), layer.fp8_features[0], seed=1 + len(self.given))
            self.given.append(values.to(self.dtype).requires_grad_())
            return self.given[-1].clone()

    def _other(self, child: nn.Module, x: Tensor) -> Tensor:
        if not self.layers or len(self.layers) == self.count:
            self._take(x)
            probe.require(torch.is_grad_enabled() and probe.autocast_state() == self.autocast)
            (self.after if self.layers else self.before).append(child)
            self.latest = self._fresh(x.shape[-1])
            return self.latest
        probe.require(x is not self.latest and not probe.has_tensors(child) and is_untouched(child))
        self.between.append(child)
        return probe.stand_in(child, self.training, self._calls)(x)


class MLP:
    """The children before the first layer and after the last are called as ever. The rest run as one fused call."""

    def __init__(
        self, module: nn.Module, trial: _Trial, order: tuple[int, ...], activation: str, ranks: tuple[int, ...]
    ) -> None:
        self.before, self.after, self.activation = tuple(trial.before), tuple(trial.after), activation
        self.layers = (*[trial.layers[i] for i in order], trial.layers[-1])
        self.merged = len(order) == 1 and trial.given[0].shape != trial.hidden.shape
        self.between = tuple((child, type(child).forward) for child in trial.between)
        self.ranks = ranks
        self.settings = tuple(probe.Settings(each) for each in (module, *trial.between))

    def is_unchanged(self) -> bool:
        for child, forward in self.between:
            if type(child).forward is not forward or not is_untouched(child):
                return False
        return all(map(probe.Settings.hold, self.settings))

    def takes(self, x: Tensor) -> bool:
        return x.ndim in self.ranks and can_join(*self.layers) and self.is_unchanged()

    def __call__(self, x: Tensor) -> Tensor:
        for child in self.before:
            x = child(x)
        return self.run_from(origin(x))

    def run_from(self, start: Call) -> Tensor:
        """All but the children before the first layer. `start` has the input, and perhaps a norm."""
        (x,) = run_together(self.layers, Call(start.x, (), start.gain, start.eps, self.activation, self.merged))
        for child in self.after:
            x = child(x)
        return x


def _explains(trial: _Trial, order: tuple[int, ...], activation: str) -> bool:
    gate, *up = (trial.given[i] for i in order)
    source = split(Source(gate, up=up[0] if up else None), not up and gate.shape != trial.hidden.shape)
    size = source.x.abs().clamp(min=source.x.square() * (activation == "relu2"))
    expected, size = activate(source, activation), size if source.up is None else size * source.up
    return probe.agrees(trial.hidden, expected, size) and probe.same_gradients(trial.hidden, expected, trial.given)


def find_mlp(module: nn.Module) -> MLP | None:
    layers = [child for child in module.children() if isinstance(child, Projection)]
    if len(layers) not in (2, 3) or probe.has_tensors(module, recurse=False):
        return None
    with probe.attempt():
        trials = [_Trial(module, layers, 3, *way) for way in itertools.product(probe.DTYPES, (True, False))]
        (calls,) = {trial.calls for trial in trials}
        orders = itertools.permutations(range(len(layers) - 1))
        ways = itertools.product(orders, activations.NAMES)
        way = next(way for way in ways if all(_explains(trial, *way) for trial in trials[:2]))

        def matches(rank: int) -> bool:
            trial = trials[0] if rank == 3 else _Trial(module, layers, rank, torch.float32, True)
            return trial.calls == calls and _explains(trial, *way)

        return MLP(module, trials[0], *way, probe.matching_ranks(matches))
    return None
