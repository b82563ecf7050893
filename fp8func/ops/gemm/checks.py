"""The small cases on which `verify` tries a GEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8func.formats import NAMES
from fp8func.ops import verify
from fp8func.ops.casts import reference
from fp8func.ops.spec import CastSpec, GemmSpec
from fp8func.ops.values import GROUP_ROWS, NO_AMAXES, NO_SCALES, Extent, Float8, Source
from fp8func.ops.verify import COLUMNS, ROWS
from fp8func.recipe import TENSOR, Block, Rule

_TOLERANCE = 0.01  # a relative error
# The grouped kernels load up to four steps of 128 values ahead, and then reuse those buffers. A fault in the reuse
# shows only in a deeper product. So the case has seven steps along the depth, and seven tiles in its first group.
_GROUPED_DEPTH = 6 * 128 + 16
_GROUP_OF_TILE = [0] * 7 + [2, 2]  # group 1 is empty
_GROUP_ENDS = [7 * GROUP_ROWS, 7 * GROUP_ROWS, 8 * GROUP_ROWS]  # the last tile lies beyond them, and must get zeros


def _operand(block: Block, dtypes: tuple[Any, ...], *shape: int, shared: bool = False) -> Float8:
    """A sample operand whose data and scale have `dtypes`. With `shared`, a tensorwise stack has only one scale."""
    values = verify.sample(*shape, seed=shape[-2])
    if dtypes[1] is None:
        return Float8(values.to(dtypes[0]), None)  # type: ignore[arg-type]
    spec = CastSpec(Rule("dynamic", NAMES[dtypes[0]], block, power_of_two=True), rows=True)
    made = reference.cast(spec, Source(values), NO_SCALES, NO_AMAXES)
    return Float8(made["data"], made["scale"].max() if shared and block == TENSOR else made["scale"])


def _check_gemm(what: str, run: Any, spec: GemmSpec, kind: Any, arguments: Any, like: Tensor) -> None:
    def case(device: torch.device) -> Any:
        a, b, extent, *rest = arguments()
        got = run(spec, *verify.moved((a, b), device), extent, *verify.moved(rest, device))
        return [got], [run(spec._replace(emulate=True), a, b, extent, *rest)]

    verify.once((spec, kind), case, _TOLERANCE, what, spec.a_block, spec.dtype, like)


def check_matmul(
    run: Callable[..., Tensor], spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None, what: str = "GEMM"
) -> None:
    if not verify.is_due(a.data.device):
        return
    batch, dtypes = (2,) * (a.data.ndim > 2), verify.dtypes_of(*a, *b, bias)

    def arguments() -> Any:
        left = _operand(spec.a_block, dtypes[:2], *batch, ROWS, COLUMNS)
        right = _operand(spec.b_block, dtypes[2:4], *batch, 256, COLUMNS)
        added = None if dtypes[4] is None else (8 * verify.sample(*batch, 256)).to(dtypes[4])
        return left, right, Extent(ROWS, 256, COLUMNS), added

    _check_gemm(what, run, spec, (batch, dtypes), arguments, a.data)


def check_grouped_matmul(run: Callable[..., Tensor], spec: GemmSpec, a: Float8, b: Float8, bias: Tensor | None) -> None:
    if not verify.is_due(a.data.device):
        return
    by_depth = b.data.ndim == 2  # the groups divide the contracted axis, as for the weights' gradient
    dtypes, slots = verify.dtypes_of(*a, *b, bias), len(_GROUP_OF_TILE) * GROUP_ROWS

    def arguments() -> Any:
        groups, ends = torch.tensor(_GROUP_OF_TILE).int(), torch.tensor(_GROUP_ENDS).int()
        extent = Extent(ROWS, 256, slots) if by_depth else Extent(slots, 256, _GROUPED_DEPTH)
        left = _operand(spec.a_block, dtypes[:2], extent.rows, extent.depth)
        right = _operand(spec.b_block, dtypes[2:4], *(() if by_depth else (3,)), 256, extent.depth, shared=True)
        added = None if dtypes[4] is None else (8 * verify.sample(3, 256)).to(dtypes[4])
        return left, right, extent, added, groups, ends

    _check_gemm("experts' GEMM", run, spec, (by_depth, dtypes), arguments, a.data)
