"""Kernel launches at a fraction of Triton's usual host time."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fp8func import _torch

# A cast's tensors by the names that kernels give them: `CastArgs`, then `Cast`, then the scratch buffer.
CAST_TENSORS = (
    *("x", "history", "predicted_scale", "initialized", "input_amax", "weight_amax", "first", "second"),
    *(
        "data",
        "scale",
        "data_t",
        "scale_t",
        "report",
        "next_scale",
        "next_initialized",
        "byproduct",
        "amaxes",
    ),
)


class Launch:
    """A kernel with its grid and its trailing arguments bound. Its leading ones are picked from `names`."""

    def __init__(
        self,
        kernel: Any,
        programs: int,
        warps: int,
        bound: tuple[Any, ...],
        overlap: bool = False,
        names: tuple[str, ...] = CAST_TENSORS,
    ) -> None:
        self.kernel, self.programs, self.bound = kernel, programs, bound
        self.pick = operator.itemgetter(*map(names.index, kernel.arg_names[: -len(bound)]))
        # Fused multiply-adds could round differently from one pass over a tile to the next.
        self.options = {"num_warps": warps, "enable_fp_fusion": False, "launch_pdl": overlap}
        self.direct: Any = None


def run(launches: Sequence[Launch], tensors: Sequence[Tensor | None], index: int) -> None:
    """Launch on the current device.

    The first call compiles. Later ones hand addresses to the compiled kernel, and Triton then checks nothing:
    the tensors must keep their dtypes and alignment.
    """
    if launches[-1].direct is None:
        for launch in launches:
            compiled = launch.kernel[(launch.programs,)](*launch.pick(tensors), *launch.bound, **launch.options)
            launch.direct = compiled and _torch.triton_launcher(compiled)
        return
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    stream = _torch.raw_stream(index)
    for launch in launches:
        launcher, handles = launch.direct
        launcher(launch.programs, 1, 1, stream, *handles, *launch.pick(addresses), *launch.bound)
