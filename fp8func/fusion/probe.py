"""Find out what a module computes, by running its own forward method on a stand-in.

Values alone could miss a clamp or a branch that only rare ones reach, so the operators are watched too.
"""

import contextlib
import copy
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8func import compat

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
RANKS = (2, 3, 4)  # of the inputs that are tried; a module may treat an image's axes in its own way
# Those that neither draw random numbers, nor compare values, nor hand them to Python.
_SMOOTH = {
    "add", "sub", "rsub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "erf", "tanh", "sigmoid",
    "silu", "gelu", "relu", "mean", "sum", "linalg_vector_norm", "fused_rms_norm", "to_copy", "clone", "cat", "alias",
    "detach", "view", "unsafe_view", "unsqueeze", "expand", "slice", "split", "split_with_sizes",
}  # fmt: skip
_NO_SETTINGS = ("training", "forward")


class Mismatch(Exception):
    """The module is not what it was taken for."""


def require(condition: Any) -> None:
    if not condition:
        raise Mismatch


class OnlySmooth(compat.DispatchMode):
    """Raises at any other operator."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(func.overloadpacket.__name__.strip("_") in _SMOOTH)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """A trial on the CPU, which leaves no trace. Whatever it raises, the module just does not match."""
    with (
        compat.without_dispatch_modes(),
        torch.random.fork_rng([]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(Exception),
    ):
        yield


def autocast_state() -> tuple[Any, ...]:
    return tuple((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda"))


@contextlib.contextmanager
def autocast_flags(enabled: bool) -> Iterator[None]:
    """`torch.autocast` would leave a GPU's flag off where there is none."""
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, enabled)
        yield


def matching_ranks(matches: Callable[[int], bool]) -> tuple[int, ...]:
    ranks = []
    for rank in RANKS:
        with attempt():
            ranks += [rank] * matches(rank)
    return tuple(ranks)


def leading(rank: int, tokens: int) -> tuple[int, ...]:
    """All but the last axis of a probe."""
    return (*[2] * (rank - 2), tokens)


def sample(*shape: int, seed: int = 0, each: int | None = None) -> Tensor:
    """Values from tiny to huge. The first `each` axes vary in magnitude; by default, all."""
    generator, sizes = torch.Generator().manual_seed(seed), [*shape[:each], *[1] * len(shape)][: len(shape)]
    values = torch.randn(shape, generator=generator) + 0.3
    return values * 10 ** (torch.rand(sizes, generator=generator) * 8 - 4)


def agrees(actual: Any, expected: Tensor, size: Tensor) -> bool:
    """Whether two float32 results differ by no more than the rounding of terms of this size."""
    alike = isinstance(actual, Tensor) and actual.shape == expected.shape and actual.dtype == expected.dtype
    return alike and bool(((actual - expected).abs() <= 1e-5 * size.abs()).all())


def same_gradients(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> bool:
    """A `detach` or a custom backward pass changes no value."""
    cotangent = sample(*actual.shape, seed=9, each=0)
    grads = [torch.autograd.grad(y, inputs, cotangent, retain_graph=True) for y in (actual, expected)]
    return all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(*grads, strict=True))


class Stub(nn.Module):
    """A child with another's attributes, and a function for its forward method."""

    def __init__(self, child: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(fp8_child=child, forward=function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fp8_child, name)


def stand_in(module: nn.Module, training: bool, calls: Callable[[nn.Module], Callable[..., Any]], **own: Any) -> Any:
    """The class's forward method, bound to a copy of the module whose children run `calls(child)`."""
    twin = object.__new__(type(module))
    vars(twin).update({k: copy.copy(v) if type(v) in (list, dict, set) else v for k, v in vars(module).items()})
    children = {name: child and Stub(child, calls(child)) for name, child in compat.children(module).items()}
    compat.set_members(twin, children, compat.own_tensors(module)[0] | own)
    twin.training = training
    return type(module).forward.__get__(twin)  # type: ignore[attr-defined]


def has_tensors(module: nn.Module, recurse: bool = True) -> bool:
    return bool([*module.parameters(recurse), *module.buffers(recurse)])


class Settings:
    """A module's children and plain attributes, as they were when it was examined."""

    def __init__(self, module: nn.Module) -> None:
        plain = bool | int | float | str | None
        self.module, self.children = module, tuple(compat.children(module).values())
        named = getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_names", ())
        own = {k: v for k, v in vars(module).items() if (k[0] != "_" or k in named) and k not in _NO_SETTINGS}
        self.values = tuple((name, value) for name, value in own.items() if isinstance(value, plain) or callable(value))
        # Of an object such as a configuration, only what the forward method names.
        inner = ((outer, name) for outer in own if outer in named for name in named if hasattr(own[outer], name))
        found = ((outer, name, getattr(own[outer], name)) for outer, name in inner)
        self.nested = tuple(each for each in found if isinstance(each[-1], plain))

    def hold(self) -> bool:
        """This runs on every call, so it has no generators."""
        module, children = self.module, compat.children(self.module)
        if len(children) != len(self.children) or not all(map(operator.is_, children.values(), self.children)):
            return False
        for outer, name, value in self.nested:
            if getattr(getattr(module, outer, None), name, None) != value:
                return False
        for name, value in self.values:  # noqa: SIM110
            if getattr(module, name, None) != value:
                return False
        return True


def is_tokens(x: Any) -> bool:
    """Whether this is an input for which the examined formulas stand."""
    if not isinstance(x, Tensor) or x.dtype not in DTYPES or not x.ndim or x.is_nested:
        return False
    return type(x) in compat.PLAIN_TYPES or not hasattr(x, "placements")


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call's one argument, or None if it has others."""
    return args[0] if len(args) == 1 and not kwargs else None
