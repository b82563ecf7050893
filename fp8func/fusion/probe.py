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
from fp8func.fusion.recorder import Settings as Settings  # an earlier release's pickles look for it here

RANKS = (2, 3, 4)  # the ranks of the trial inputs; a module may treat an image's axes in its own way


class Case(NamedTuple):
    """Everything about a call that a module's code can find out, apart from the module's settings."""

    rank: int
    dtype: torch.dtype
    training: bool


Trial = TypeVar("Trial")


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch to one CPU thread, and then give it back the number that it had.

    Trials are thousands of small operators, which gain little from more threads. But each operator waits for all of its
    threads. Where processes share their cores, those waits turn seconds into minutes.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """The context of a trial on the CPU, which leaves no trace. An exception means that the module does not match."""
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
    """Run a trial in each dtype and mode, the first in float32, and require that all do the same arithmetic.

    Returns their results, and whether the code asked for its input's rank.
    """
    cases = [Case(rank, dtype, training) for dtype, training in itertools.product(DTYPES, (True, False))]
    if only_first:
        cases = cases[:1]
    watches = [Operators() for _ in cases]
    done = [run(case, operators) for case, operators in zip(cases, watches, strict=True)]
    require(all(operators.log == watches[0].log for operators in watches))
    return done, any(operators.has_told_rank for operators in watches)


def matching_ranks(
    run: Callable[[Case, Operators], Trial], matches: Callable[[list[Trial]], bool], asks_rank: bool
) -> tuple[int, ...]:
    """The ranks of input on which a module matches, given that it does on rank 3.

    Code that never asks for the rank may still count axes from the front, so it gets one trial of each rank too.
    """
    ranks = [3]
    for rank in set(RANKS) - {3}:
        with attempt():
            results, _ = trials(rank, run, only_first=not asks_rank)
            if matches(results):
                ranks.append(rank)
    return tuple(sorted(ranks))


def leading(rank: int, tokens: int) -> tuple[int, ...]:
    """All but the last axis of a probe."""
    return (*[2] * (rank - 2), tokens)


def sample(*shape: int, seed: int = 0, each: int | None = None) -> Tensor:
    """Random values from tiny to huge. The magnitude varies along the first `each` axes, or by default along all."""
    generator = torch.Generator().manual_seed(seed)
    varying = shape[:each]
    sizes = [*varying, *[1] * (len(shape) - len(varying))]
    values = torch.randn(shape, generator=generator) + 0.3
    return values * 10 ** (torch.rand(sizes, generator=generator) * 8 - 4)


def agrees(actual: Any, expected: Tensor, size: Tensor) -> bool:
    """Whether two float32 results differ by no more than the rounding of terms of this size."""
    alike = isinstance(actual, Tensor) and actual.shape == expected.shape and actual.dtype == expected.dtype
    return alike and bool(((actual - expected).abs() <= 1e-5 * size.abs()).all())


def same_gradients(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether two results have the same gradients. Equal values would hide a `detach` or a custom backward pass."""
    cotangent = sample(*actual.shape, seed=9, each=0)
    grads = [torch.autograd.grad(y, inputs, cotangent, retain_graph=True) for y in (actual, expected)]
    return all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(*grads, strict=True))


def is_tokens(x: Any) -> bool:
    """Whether the probes' findings hold for this input: a tensor of a tried dtype, neither nested nor a DTensor."""
    if not isinstance(x, Tensor) or x.dtype not in DTYPES or not x.ndim or x.is_nested:
        return False
    return type(x) in compat.PLAIN_TYPES or not hasattr(x, "placements")


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call's one argument, or None if it has others."""
    return args[0] if len(args) == 1 and not kwargs else None
