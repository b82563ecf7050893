"""Find out what a module computes, by running its own forward method on trial inputs.

`recorder.py` and `operators.py` make sure that what holds for these holds for every input.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fp8func import compat
from fp8func.fusion.operators import DTYPES, Operators, require
from fp8func.fusion.recorder import Settings as Settings  # pickles from 0a3256e look for it here

RANKS = (2, 3, 4)  # of the inputs that are tried; a module may treat an image's axes in its own way


class Case(NamedTuple):
    """All about a call that a module's code can find out, beside its settings."""

    rank: int
    dtype: torch.dtype
    training: bool


Trial = TypeVar("Trial")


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


def trials(rank: int, run: Callable[[Case, Operators], Trial], only_first: bool = False) -> tuple[list[Trial], bool]:
    """Runs that must all do the same arithmetic, the first in float32; and whether the code asked for the rank."""
    cases = [Case(rank, *rest) for rest in itertools.product(DTYPES, (True, False))]
    watches = [Operators() for _ in cases[: 1 if only_first else None]]
    done = [run(case, operators) for case, operators in zip(cases, watches, strict=False)]
    require(all(operators.log == watches[0].log for operators in watches))
    return done, any(operators.has_told_rank for operators in watches)


def matching_ranks(
    run: Callable[[Case, Operators], Trial], matches: Callable[[list[Trial]], bool], asks_rank: bool
) -> tuple[int, ...]:
    """Rank 3 is known to match. Code that does not ask for the rank may still count axes from the front."""
    ranks = [3]
    for rank in set(RANKS) - {3}:
        with attempt():
            ranks += [rank] * matches(trials(rank, run, not asks_rank)[0])
    return tuple(sorted(ranks))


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


def is_tokens(x: Any) -> bool:
    """Whether this is an input for which the examined formulas stand."""
    if not isinstance(x, Tensor) or x.dtype not in DTYPES or not x.ndim or x.is_nested:
        return False
    return type(x) in compat.PLAIN_TYPES or not hasattr(x, "placements")


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call's one argument, or None if it has others."""
    return args[0] if len(args) == 1 and not kwargs else None
