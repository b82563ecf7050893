"""Kernel launches at a fraction of Triton's usual host time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp8func import _torch
from fp8func.ops.spec import Buffer, picker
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


def bind(
    launches: Sequence[Launch], given: Sequence[str], buffers: dict[str, Buffer], compiled: list[Any], index: int
) -> Callable[..., Sequence[Any]]:
    """A function that allocates `buffers` and launches, on the current device.

    It takes a tuple of tensors, named by `given`, in which "" stands for a None; and returns the buffers, with a None
    after them. The first call compiles, into `compiled`. Later ones hand addresses to those kernels, and Triton then
    checks nothing: calls that share the list must agree in dtypes, alignment and the scalars that it specializes on.
    """
    names, present, layouts = [*filter(None, given), *buffers], [bool(name) for name in given], list(buffers.values())

    source, empty, stream_of = picker(names, Source._fields), _torch.empty_on_current_gpu, _torch.raw_stream
    steps = [(i, launch.grid, picker(names, launch.tensors), launch.scalars) for i, launch in enumerate(launches)]
    zeroed = list(buffers).index("lines") if "lines" in buffers else None

    def run(tensors: Sequence[Tensor | None]) -> Sequence[Any]:
        made = [*itertools.starmap(empty, layouts)]
        if zeroed is not None:
            made[zeroed].zero_()
        if compiled:
            at = [*map(_address, itertools.compress(tensors, present)), *map(_address, made), None]  # type: ignore[arg-type]
            stream, sources = stream_of(index), source(at)
            for i, grid, others, scalars in steps:
                launcher, handles = compiled[i]
                launcher(grid, 1, 1, stream, *handles, sources, *others(at), *scalars)
        else:
            at = [*itertools.compress(tensors, present), *made, None]  # type: ignore[list-item]
            kernels = [
                launches[i].kernel[(grid,)](Source(*source(at)), *others(at), *scalars, **launches[i].options)
                for i, grid, others, scalars in steps
            ]
            compiled[:] = [_torch.triton_launcher(kernel) for kernel in kernels if kernel]
        return *made, None

    return run
