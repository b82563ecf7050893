"""RMSNorms, whatever their class: one kernel in place of many, and none if the layers that read them take over."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8func import _torch
from fp8func.functional import checks
from fp8func.functional.call import Call
from fp8func.fusion import probe
from fp8func.nn.handover import hand_over
from fp8func.nn.patch import Patch


class Formula(NamedTuple):
    eps: float
    offset: bool  # the gain is `1 + weight`, in float32

    def gain(self, weight: Tensor) -> Tensor:
        return 1 + weight.float() if self.offset else weight

    def __call__(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x.to(gain.dtype), gain.shape, gain, self.eps).to(x.dtype)


def find_formula(module: nn.Module) -> Formula | None:
    parameters = dict(module.named_parameters())
    if list(parameters) != ["weight"] or [*module.buffers(), *module.children()]:
        return None
    with probe.attempt():
        (width,) = parameters["weight"].shape
        x, weight = probe.sample(2, 16, width, each=2), probe.sample(width, seed=1).clamp(-3, 3)
        results, leaves = [], (x.requires_grad_(), weight.requires_grad_())
        for training, dtype in itertools.product((True, False), probe.DTYPES):
            forward = probe.stand_in(module, training, lambda child: child, weight=weight.to(dtype))
            given = x.to(dtype, copy=True)
            with probe.OnlySmooth():
                y = forward(given)
            probe.require(y.dtype == dtype and torch.equal(given, x.to(dtype)))
            results += [y] * (dtype == torch.float32)
        numbers = [value for value in vars(module).values() if isinstance(value, float) and 0 <= value < 1]
        for eps, offset in itertools.product([*numbers, checks.eps(None, x), 1e-5, 1e-6], (False, True)):
            formula = Formula(eps, offset)
            expected, size = formula(x, formula.gain(weight)), formula(x, 1 + weight.abs())
            if all(probe.agrees(y, expected, size) and probe.same_gradients(y, expected, leaves) for y in results):
                return formula
    return None


class FusedNorm(Patch):
    def __init__(self, module: nn.Module, formula: Formula) -> None:
        super().__init__(module)
        self.eps, self.offset, self.settings = *formula, probe.Settings(module)
        self.hands_over = False  # a sibling may read the result
        self.readers: tuple[nn.Module, ...] = ()  # the sibling layers that do

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, weight = probe.only_input(args, kwargs), module.weight
        suits = probe.is_tokens(x) and probe.is_tokens(weight) and weight.shape == x.shape[-1:]
        if not (suits and x.dtype == weight.dtype and self.settings.hold()):
            return self.examined(module, *args, **kwargs)
        formula = Formula(self.eps, self.offset)
        gain = formula.gain(weight)
        y = formula(x, gain)
        if not self.hands_over or _torch.has_hooks(module):
            return y
        # With no backward pass to hold anything for, reading `y` is as good. FSDP could also free the gain unnoticed.
        if not y.requires_grad:
            return hand_over(y.view_as(y), Call(y, ()), self.readers) if self.readers[1:] else y
        return hand_over(y, Call(x, (), gain, self.eps), self.readers)
