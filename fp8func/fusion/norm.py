"""RMSNorms, whatever their class: one kernel in place of many, and none if the layers that read them take over."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8func import compat
from fp8func.fusion import probe
from fp8func.nn.handover import hand_over
from fp8func.nn.patch import Patch
from fp8func.runtime import checks
from fp8func.stages.call import Call


class Formula(NamedTuple):
    eps: float
    offset: bool  # the gain is `1 + weight`, in float32

    def gain(self, weight: Tensor) -> Tensor:
        return 1 + weight.float() if self.offset else weight

    def __call__(self, x: Tensor, gain: Tensor) -> Tensor:
        if x.dtype == gain.dtype:
            y = torch.rms_norm(x, gain.shape, gain, self.eps)
            return y if y.dtype == x.dtype else y.to(x.dtype)  # autocast may widen it
        return F.rms_norm(x.to(gain.dtype), gain.shape, gain, self.eps).to(x.dtype)


def _result(module: nn.Module, x: Tensor, weight: Tensor, dtype: torch.dtype, training: bool) -> Tensor:
    forward = probe.stand_in(module, training, lambda child: child, weight=weight.to(dtype))
    given = x.to(dtype, copy=True)
    with probe.OnlySmooth():
        y = forward(given)
    probe.require(y.dtype == dtype and torch.equal(given, x.to(dtype)))
    return y


def _explains(formula: Formula, y: Tensor, x: Tensor, weight: Tensor) -> bool:
    expected, size = formula(x, formula.gain(weight)), formula(x, 1 + weight.abs())
    if y.dtype == torch.float32:
        return probe.agrees(y, expected, size) and probe.same_gradients(y, expected, (x, weight))
    # An epsilon may depend on the dtype. The probes are beyond float16's range.
    return y.dtype == torch.float16 or bool(((y - expected).abs() <= 0.05 * size.abs()).all())


def find_norm(module: nn.Module) -> "FusedNorm | None":
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or [*module.buffers(), *module.children()]:
        return None
    with probe.attempt():
        (width,) = parameters["weight"].shape
        weight = probe.sample(width, seed=1).clamp(-3, 3).requires_grad_()
        xs = {rank: probe.sample(*probe.leading(rank, 16), width, each=-1).requires_grad_() for rank in probe.RANKS}
        results = [_result(module, xs[3], weight, *way) for way in itertools.product(probe.DTYPES, (True, False))]
        numbers = [value for value in vars(module).values() if isinstance(value, float) and 0 <= value < 1]
        formulas = map(Formula._make, itertools.product([*numbers, checks.eps(None, xs[3]), 1e-5, 1e-6], (False, True)))
        formula = next(each for each in formulas if all(_explains(each, y, xs[3], weight) for y in results))

        def matches(rank: int) -> bool:
            return _explains(formula, _result(module, xs[rank], weight, torch.float32, True), xs[rank], weight)

        return FusedNorm(module, formula, width, probe.matching_ranks(matches))
    return None


class FusedNorm(Patch):
    def __init__(self, module: nn.Module, formula: Formula, width: int, ranks: tuple[int, ...]) -> None:
        super().__init__(module)
        self.eps, self.offset, self.settings = *formula, probe.Settings(module)
        self.width, self.ranks = width, ranks
        self.hands_over = False  # a sibling may read the result
        self.readers: tuple[nn.Module, ...] = ()  # the sibling layers that do

    def gain_for(self, x: Any) -> Tensor | None:
        """None if the formula does not stand for the module on this input."""
        weight: Any = compat.own_tensors(self.module)[0].get("weight")  # far quicker than the attribute
        weight = self.module.weight if weight is None else weight
        suits = probe.is_tokens(x) and probe.is_tokens(weight) and weight.shape == x.shape[-1:]
        if not (suits and x.ndim in self.ranks and x.dtype == weight.dtype and self.settings.hold()):
            return None
        return Formula(self.eps, True).gain(weight) if self.offset else weight

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = probe.only_input(args, kwargs)
        if (gain := self.gain_for(x)) is None:
            return self.examined(module, *args, **kwargs)
        y = Formula(self.eps, self.offset)(x, gain)
        if not self.hands_over or compat.has_hooks(module):
            return y
        # With no backward pass to hold anything for, reading `y` is as good. FSDP could also free the gain unnoticed.
        if not y.requires_grad:
            return hand_over(y.view_as(y), Call(y, ()), self.readers) if self.readers[1:] else y
        return hand_over(y, Call(x, (), gain, self.eps), self.readers)
