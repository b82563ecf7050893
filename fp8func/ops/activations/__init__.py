"""Activations that fuse with a cast. Each is one file, named for it, with the four functions of `Activation`."""

import functools
import importlib
import pkgutil
from typing import Protocol

from torch import Tensor

from fp8func.ops.tiles import Value

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))


class Activation(Protocol):
    def forward(self, x: Tensor) -> Tensor: ...
    def backward(self, grad: Tensor, x: Tensor) -> Tensor: ...
    def forward_tile(self, x: Value) -> Value: ...
    def backward_tile(self, grad: Value, x: Value) -> Value: ...


@functools.cache
def named(name: str) -> Activation:
    return importlib.import_module(f"{__name__}.{name}")
