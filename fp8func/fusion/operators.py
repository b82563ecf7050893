"""What a norm or an MLP may do with tensors, so that a few probes tell what it does to every input.

Each allowed operator is smooth and treats all tokens alike. None draws random numbers, compares values, or hands a
value or the number of tokens to Python.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "dropout"}
_ARITHMETIC = {
    "add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "rtruediv", "neg", "pow", "square", "sqrt", "rsqrt",
    "reciprocal", "exp", "erf", "tanh", "sigmoid", "silu", "gelu", "relu", "detach",
    "mean", "sum", "var", "norm", "vector_norm", "linalg_vector_norm", "rms_norm", "layer_norm",
    "cat", "unsqueeze", "chunk", "split", "getitem",
}  # fmt: skip
_LIBRARIES = (torch, F, torch.linalg)


class Mismatch(Exception):
    """The module is not what it was taken for."""


def require(condition: Any) -> None:
    if not condition:
        raise Mismatch


def is_operator(function: Any) -> bool:
    name = getattr(function, "__name__", "").removeprefix("linalg_") if callable(function) else ""
    return name in _CASTS | _ARITHMETIC and any(getattr(each, name, None) is function for each in _LIBRARIES)


class _Shape:
    """Stands in for a probe's shape. It gives only the last size, so the code cannot depend on the token count."""

    def __init__(self, tensor: Tensor) -> None:
        self.width = tensor.shape[-1]

    def __getitem__(self, axis: Any) -> Any:
        require(axis in (-1, slice(-1, None)))
        return self.width if axis == -1 else (self.width,)

    def __eq__(self, other: object) -> bool:
        raise Mismatch


class _DeviceType:
    """Stands in for a probe's device. The code may only compare it with devices on which nothing is ever fused."""

    def __eq__(self, other: object) -> bool:
        require(other in ("mps", "npu", "xla"))
        return False

    @property
    def type(self) -> "_DeviceType":
        return self


def _slices_only_features(x: Tensor, index: Any) -> bool:
    *leading, last = index if type(index) is tuple else (index,)
    is_whole = all(each is ... or each == slice(None) for each in leading)
    return is_whole and type(last) is slice and (... in leading or len(leading) == x.ndim - 1)


class Operators(torch.overrides.TorchFunctionMode):
    """A mode that raises `Mismatch` at any operator that is not allowed, and logs the arithmetic ones."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[Any] = []  # each operator, with those of its arguments that are no tensors
        self.has_told_rank = False
        self.parameters: list[Tensor] = []  # their shapes are the same in every call, so the code may read them
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _layout(self, name: str, x: Tensor, *axis: Any) -> Any:
        if name == "dtype":
            return x.dtype
        if name == "device":
            return _DeviceType()
        if name in ("ndim", "dim"):
            self.has_told_rank = True
            return x.ndim
        require(name in ("shape", "size"))
        if any(x is each for each in self.parameters):
            return x.size(*axis)
        return _Shape(x)[axis[0]] if axis else _Shape(x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if name not in _CASTS and name not in _ARITHMETIC:
            return self._layout(name, *args, *kwargs.values())
        result = func(*args, **kwargs)
        results = result if type(result) is tuple else (result,)
        require(all(each.dtype in DTYPES for each in results))
        require(name != "dropout" or result is args[0])
        # An index or a split could leave a small probe whole, and yet cut a larger input.
        require(name != "getitem" or _slices_only_features(*args))
        require(name != "split" or results[0].shape[-1] < args[0].shape[-1])
        if name in _ARITHMETIC:
            constants = [each for each in (*args, *kwargs.values()) if isinstance(each, int | float | str)]
            self.log.append((name, *constants))
        return result
