"""RMSNorms and LayerNorms, whatever their class. `pairs.py` hands them to the layers that read them."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.fusion.operators import Operators, require
from fp8func.fusion.recorder import Recorder, Settings
from fp8func.nn.obstacles import CHANGED, UNEXAMINED, Obstacle
from fp8func.nn.patch import Patch
from fp8func.runtime import checks
from fp8func.stages.call import Call

_PARAMETERS = ("weight", "bias")


class Formula(NamedTuple):
    eps: float
    offset: bool  # the gain is `1 + weight`, in float32
    centres: bool = False  # it is a LayerNorm

    def gain(self, weight: Any) -> Any:
        return 1 + weight.float() if self.offset else weight

    def __call__(self, x: Tensor, gain: Any, bias: Tensor | None = None) -> Tensor:
        if self.centres:
            return F.layer_norm(x, x.shape[-1:], gain, bias, self.eps)
        if x.dtype == gain.dtype:
            y = torch.rms_norm(x, gain.shape, gain, self.eps)
            return y if y.dtype == x.dtype else y.to(x.dtype)  # autocast may widen it
        return F.rms_norm(x.to(gain.dtype), gain.shape, gain, self.eps).to(x.dtype)


class _Trial(NamedTuple):
    x: Tensor
    parameters: dict[str, Tensor]
    y: Tensor


def _run(module: nn.Module, width: int, recorder: Recorder, case: probe.Case, operators: Operators) -> _Trial:
    x = probe.sample(*probe.leading(case.rank, 16), width, each=-1).requires_grad_()
    own = dict(module.named_parameters())
    parameters = {name: probe.sample(width, seed=1 + i).clamp(-3, 3).requires_grad_() for i, name in enumerate(own)}
    recorder.training = case.training
    recorder.parameters = {id(own[name]): value.to(case.dtype) for name, value in parameters.items()}
    operators.parameters = list(recorder.parameters.values())
    given = x.to(case.dtype, copy=True)
    with operators:
        y = recorder.forward(module)(given)
    require(y.dtype == case.dtype and torch.equal(given, x.to(case.dtype)))
    return _Trial(x, parameters, y)


def _explains(formula: Formula, trial: _Trial) -> bool:
    x, parameters, y = trial
    weight, bias = map(parameters.get, _PARAMETERS)
    if (weight is None and (formula.offset or not formula.centres)) or (bias is not None and not formula.centres):
        return False
    expected = formula(x, formula.gain(weight), bias)
    size = (formula(x, x.new_ones(x.shape[-1])).abs() + formula.centres) * (1 if weight is None else 1 + weight.abs())
    size = size if bias is None else size + bias.abs()
    if y.dtype == torch.float32:
        return probe.agrees(y, expected, size) and probe.same_gradients(y, expected, (x, *parameters.values()))
    # An epsilon may depend on the dtype. The probes are beyond float16's range.
    return y.dtype == torch.float16 or bool(((y - expected).abs() <= 0.05 * size).all())


def find_norm(module: nn.Module) -> "FusedNorm | None":
    parameters = dict(module.named_parameters())
    if not set(parameters) <= set(_PARAMETERS) or [*module.buffers(), *module.children()]:
        return None
    with probe.attempt():
        (width,) = parameters["weight"].shape if parameters else module.normalized_shape  # type: ignore[misc]
        recorder = Recorder()

        def run(case: probe.Case, operators: Operators) -> _Trial:
            return _run(module, width, recorder, case, operators)

        trials, asks_rank = probe.trials(3, run)
        numbers = [read.value for read in recorder.settings().reads if isinstance(read.value, float)]
        epsilons = [*(number for number in numbers if number >= 0), checks.eps(None, trials[0].x), 1e-5, 1e-6]
        formulas = map(Formula._make, itertools.product(epsilons, (False, True), (False, True)))
        formula = next(each for each in formulas if all(_explains(each, trial) for trial in trials))
        ranks = probe.matching_ranks(run, lambda trials: all(_explains(formula, each) for each in trials), asks_rank)
        return FusedNorm(module, formula, width, ranks, recorder.settings())
    return None


class FusedNorm(Patch):
    centres = False  # an earlier release's pickle lacks this attribute
    names: tuple[str, ...] = ("weight",)  # of its parameters

    def __init__(
        self, module: nn.Module, formula: Formula, width: int, ranks: tuple[int, ...], settings: Settings
    ) -> None:
        super().__init__(module)
        self.eps, self.offset, self.centres = formula
        self.width, self.ranks, self.settings = width, ranks, settings
        self.names = tuple(name for name, _ in module.named_parameters())

    def start(self, x: Any) -> Call | Obstacle:
        """A call that begins with this norm, and has no layers yet."""
        if not (probe.is_tokens(x) and x.ndim in self.ranks and x.shape[-1] == self.width):
            return Obstacle(UNEXAMINED, self.module)
        own, parameters = compat.own_tensors(self.module)[0], {}
        for name in self.names:
            parameter: Any = own[name] if name in own else getattr(self.module, name, None)  # the first is quicker
            if not (probe.is_tokens(parameter) and parameter.shape == (self.width,) and parameter.dtype == x.dtype):
                return Obstacle("the parameters of {} are sharded, or not in its input's dtype", self.module)
            parameters[name] = parameter
        if not self.settings.hold():
            return Obstacle(CHANGED, self.module)
        weight = parameters.get("weight")
        gain = Formula(self.eps, True).gain(weight) if self.offset else weight
        if self.centres:
            return Call(x, (), gain, self.eps, norm="layer", shift=parameters.get("bias"))
        return Call(x, (), gain, self.eps)

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """By itself, an RMSNorm becomes one kernel in place of many."""
        start = None if self.centres else self.start(probe.only_input(args, kwargs))
        if type(start) is not Call:
            return self.examined(module, *args, **kwargs)
        return Formula(self.eps, self.offset)(start.x, start.gain)
