"""Kernel launches at a fraction of Triton's usual host time."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.ops.spec import Addresses, Buffer, Routine, picker
from fp8func.ops.values import Source

_address = Tensor.data_ptr


class Launch:
    """A kernel with its grid and its scalars bound. Its arguments are a `Source`, other tensors, and the scalars."""

    def __init__(self, kernel: Any, grid: int, warps: int, **scalars: Any) -> None:
        self.kernel, self.grid = kernel, grid
        self.tensors = [name for name in kernel.arg_names[1:] if name not in scalars]
        self.scalars = tuple(scalars[name] for name in kernel.arg_names[1 + len(self.tensors) :])
        # Fused multiply-adds could round differently from one pass over a tile to the next.
        self.options = {"num_warps": warps, "enable_fp_fusion": False, "launch_pdl": scalars.get("OVERLAP", False)}


def aligned(tensor: Any) -> Any:
    """The tensor as a bound launch takes it, dense and on a boundary of 16 bytes; or None."""
    usual = tensor is None or (tensor.is_contiguous() and not tensor.data_ptr() % 16)
    return tensor if usual else tensor.clone(memory_format=torch.contiguous_format)


def names_of(names: Sequence[str], dtypes: Sequence[torch.dtype | None]) -> list[str]:
    """`bind`'s `given`, for tensors of these dtypes."""
    return [name if dtype else "" for name, dtype in zip(names, dtypes, strict=True)]


@functools.lru_cache(maxsize=4096)
def shared_kernels(*key: Any) -> list[Any]:
    """Where `bind` keeps the kernels that all calls with this key share, whatever their rows."""
    return []


def bind(
    launches: Sequence[Launch], given: Sequence[str], buffers: dict[str, Buffer], compiled: list[Any], index: int
) -> Callable[..., Sequence[Any]]:
    """A function that allocates `buffers` and launches, on the current device.

    It takes a tuple of tensors, named by `given`, in which "" stands for a None; and returns the buffers, with a None
    after them. The first call compiles, into `compiled`. Later ones hand addresses to those kernels, and Triton then
    checks nothing: calls that share the list must agree in dtypes, alignment and the scalars that it specializes on.
    """
    names, present, layouts = [*filter(None, given), *buffers], [bool(name) for name in given], list(buffers.values())

    source, empty, stream_of = picker(names, Source._fields), compat.empty_on_current_gpu, compat.raw_stream
    steps = [(i, launch.grid, picker(names, launch.tensors), launch.scalars) for i, launch in enumerate(launches)]
    zeroed = list(buffers).index("lines") if "lines" in buffers else None

    def issue(at: Addresses, stream: int) -> None:
        sources = source(at)
        for i, grid, others, scalars in steps:
            launcher, handles = compiled[i]
            launcher(grid, 1, 1, stream, *handles, sources, *others(at), *scalars)

    def run(tensors: Sequence[Tensor | None]) -> Sequence[Any]:
        made = [*itertools.starmap(empty, layouts)]
        if zeroed is not None:
            made[zeroed].zero_()
        if compiled:
            at = [*map(_address, itertools.compress(tensors, present)), *map(_address, made), None]  # type: ignore[arg-type]
            issue(at, stream_of(index))
        else:
            at = [*itertools.compress(tensors, present), *made, None]  # type: ignore[list-item]
            kernels = [
                launches[i].kernel[(grid,)](Source(*source(at)), *others(at), *scalars, **launches[i].options)
                for i, grid, others, scalars in steps
            ]
            compiled[:] = [compat.triton_launcher(kernel) for kernel in kernels if kernel]
        return *made, None

    return Routine(run, layouts, issue) if zeroed is None else run
