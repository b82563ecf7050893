"""Modules that are an MLP: one or two projections, an activation, and another projection. They may be nested."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8func.fusion import probe
from fp8func.fusion.adapter import adapters_of
from fp8func.fusion.norm import FusedNorm
from fp8func.fusion.operators import Operators, require
from fp8func.fusion.recorder import Recorder, Settings
from fp8func.nn.handover import Skipped
from fp8func.nn.obstacles import CHANGED, UNEXAMINED, Obstacle, disturbance, hook_on
from fp8func.nn.projection import Projection, projection_in, run_together, why_apart
from fp8func.ops import Source, activations
from fp8func.ops.casts.producers.activated import activate, split
from fp8func.stages.call import Adapters, Call


def layers_in(module: nn.Module) -> list[Projection]:
    return [each for each in module.modules() if isinstance(each, Projection)]


class _Trial:
    """One run of a module whose layers give set values. Its other children are sorted by what they are called on."""

    def __init__(
        self, module: nn.Module, recorder: Recorder, case: probe.Case, operators: Operators, autocast: bool = False
    ) -> None:
        """With `autocast`, the first layers get float32, and still give the case's dtype."""
        self.recorder, self.case, self.operators, self.autocast = recorder, case, operators, autocast
        self.count = len(layers := layers_in(module))
        self.before: list[nn.Module] = []
        self.layers: list[Any] = []
        self.callers: list[nn.Module] = []  # each of those layers, or the adapter around it
        self.between: list[nn.Module] = []  # the children whose own code is part of the fused call
        self.after: list[nn.Module] = []
        self.given: list[Tensor] = []  # the outputs that the first layers were made to give
        self.latest = self._fresh(layers[0].fp8_features[1])  # the one tensor that may go on outside the activation
        recorder.training, recorder.call_child = case.training, self._call
        with operators:
            output = recorder.forward(module)(self.latest)
        self._take(output)
        require(len(set(self.layers)) == len(self.layers) == self.count)
        require(autocast or self.hidden.dtype == case.dtype)
        self.calls = (*self.before, None, *self.callers, *self.between, None, *self.after)

    def _fresh(self, width: int) -> Tensor:
        values = probe.sample(*probe.leading(self.case.rank, 1 + 256 // width), width, seed=len(self.given))
        self.unchanged = values if self.autocast and not self.layers else values.to(self.case.dtype)
        return self.unchanged.clone()

    def _take(self, x: Tensor) -> None:
        require(x is self.latest and torch.equal(x, self.unchanged))

    def _call(self, child: nn.Module, x: Tensor) -> Tensor:
        is_outside = len(self.layers) in (0, self.count) and not layers_in(child)
        if (layer := projection_in(child)) is not None or is_outside:
            with self.operators.paused():
                return self._outside(child, x) if layer is None else self._project(child, layer, x)
        require(not isinstance(child, torch.jit.ScriptModule) and disturbance(child) is None)
        self.between.append(child)
        return self.recorder.forward(child)(x)

    def _project(self, caller: nn.Module, layer: Projection, x: Tensor) -> Tensor:
        self.callers.append(caller)
        self.layers.append(layer)
        if len(self.layers) == self.count:
            self.hidden, self.latest = x, self._fresh(layer.fp8_features[0])
            return self.latest
        self._take(x)
        values = probe.sample(*probe.leading(self.case.rank, 16), layer.fp8_features[0], seed=1 + len(self.given))
        self.given.append(values.to(self.case.dtype).requires_grad_())
        return self.given[-1].clone()

    def _outside(self, child: nn.Module, x: Tensor) -> Tensor:
        self._take(x)
        (self.after if self.layers else self.before).append(child)
        self.latest = self._fresh(x.shape[-1])
        return self.latest


class _Way(NamedTuple):
    """How the hidden values may come from the first layers' outputs."""

    order: tuple[int, ...]  # of the gate's and the up layer's calls
    activation: str
    gate_last: bool  # in the output of one merged layer


class MLP:
    """The children before the first layer and after the last are called as ever. The rest run as one fused call."""

    callers: tuple[Any, ...] = ()  # empty unless an adapter was around one of the layers
    gate_last = False  # an earlier release's pickle lacks this attribute

    def __init__(self, trial: _Trial, way: _Way, ranks: tuple[int, ...], settings: Settings) -> None:
        order, self.activation, self.gate_last = way
        self.before, self.after = tuple(trial.before), tuple(trial.after)
        self.layers = (*[trial.layers[i] for i in order], trial.layers[-1])
        if trial.callers != trial.layers:
            self.callers = (*[trial.callers[i] for i in order], trial.callers[-1])
        self.merged = len(order) == 1 and trial.given[0].shape != trial.hidden.shape
        self.between = tuple((child, type(child).forward) for child in trial.between)
        self.ranks, self.settings = ranks, (settings,)

    def adapters(self, module: nn.Module, x: Tensor) -> Adapters | Obstacle:
        """The adapters for a fused call of this MLP, or why there can be no such call."""
        if x.ndim not in self.ranks:
            return Obstacle(UNEXAMINED, module)
        callers = self.callers
        for settings in self.settings:
            if settings.hold():
                continue
            if (changes := settings.rewrapped()) is None:
                return Obstacle(CHANGED, module)
            for old, new in changes:
                callers = tuple([new if each is old else each for each in callers or self.layers])
        for child, forward in self.between:
            if type(child).forward is not forward:
                return Obstacle(CHANGED, child)
            if (obstacle := disturbance(child)) is not None:
                return obstacle
        return adapters_of(callers, self.layers) if callers else why_apart(*self.layers, last=self.layers[-1]) or ()

    def __call__(self, x: Tensor, adapters: Adapters) -> Tensor:
        """Run the whole module. A norm just before the first layer joins the fused call."""
        for child in self.before[:-1]:
            x = child(x)
        if not self.before:
            return self.run_from(Call(x, (), adapters=adapters))
        last = self.before[-1]
        norm = last.__dict__.get("fp8_patch")
        start = None
        if isinstance(norm, FusedNorm) and norm.is_in_place() and hook_on(last) is None:
            start = norm.start(x)
        start = start if isinstance(start, Call) else Call(last(x), ())
        return self.run_from(start._replace(adapters=adapters))

    def run_from(self, start: Call) -> Tensor:
        """Run the module from its first layer on. `start` has the input, and perhaps a norm and adapters."""
        call = Call(  # `start._replace` takes twice as long
            start.x, (), start.gain, start.eps, self.activation, self.merged,
            norm=start.norm, shift=start.shift, adapters=start.adapters, gate_last=self.gate_last,
        )  # fmt: skip
        (x,) = run_together(self.layers, call)
        if "forward" in (last := self.layers[-1]).__dict__:  # an engine's wrapper may add up the ranks' outputs
            x = last.forward(Skipped(start, [(last, x)]))
        for child in self.after:
            x = child(x)
        return x


def _explains(trial: _Trial, way: _Way) -> bool:
    (gate, *up), activation = (trial.given[i] for i in way.order), way.activation
    source = split(Source(gate, up=up[0] if up else None), not up and gate.shape != trial.hidden.shape, way.gate_last)
    size = source.x.abs().clamp(min=source.x.square() * (activation == "relu2"))
    expected, size = activate(source, activation), size if source.up is None else size * source.up
    return probe.agrees(trial.hidden, expected, size) and probe.same_gradients(trial.hidden, expected, trial.given)


def find_mlp(module: nn.Module) -> MLP | None:
    if (count := len(layers_in(module))) not in (2, 3):
        return None
    with probe.attempt():
        recorder = Recorder()

        def run(case: probe.Case, operators: Operators) -> _Trial:
            return _Trial(module, recorder, case, operators)

        trials, asks_rank = probe.trials(3, run)
        ways = itertools.product(itertools.permutations(range(count - 1)), activations.NAMES, (False, True))
        way = next(way for way in map(_Way._make, ways) if _explains(trials[0], way))

        def matches(others: list[_Trial]) -> bool:
            exact = [trial for trial in others if trial.case.dtype == torch.float32]
            return all(trial.calls == trials[0].calls for trial in others) and all(_explains(t, way) for t in exact)

        require(matches([*trials, _Trial(module, recorder, probe.Case(3, torch.bfloat16, True), Operators(), True)]))
        ranks = probe.matching_ranks(run, matches, asks_rank)
        return MLP(trials[0], way, ranks, recorder.settings())
    return None
