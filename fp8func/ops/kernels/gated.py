"""The kernel of `ops.gated`: one first pass for two tensorwise casts. Each then has its usual guard."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8func.ops.kernels import host
from fp8func.ops.kernels.launch import aligned, bind, names_of, shared_kernels
from fp8func.ops.kernels.tensorwise import follow, place
from fp8func.ops.library import CastCall
from fp8func.ops.producers import buffers_for
from fp8func.ops.producers.activated import differentiate
from fp8func.ops.spec import CastSpec, dense
from fp8func.ops.tiles import Matrix, Tile, Value, amax_of, reciprocal, store_both
from fp8func.ops.values import Source

_TILE = Tile(32, 128, 16)
_HANDED_ON = ("data", "data_t", "amaxes")  # up's buffers that the pass fills, and its guard takes


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["predicted_scale", "up_predicted_scale"])
def _gated_pass(
    source: Source, byproduct: Value, data: Value, data_t: Value, amaxes: Value, predicted_scale: Value,
    up_data: Value, up_data_t: Value, up_amaxes: Value, up_predicted_scale: Value,
    rows: Value, columns: Value, padded_rows: Value, padded_columns: Value,
    FORWARD: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    follow(OVERLAP)
    tile, m = tl.program_id(0), Matrix(rows, columns, columns, padded_rows, padded_columns, 0, 0.0, None)
    r, c = place(tile, m, ROWS, COLUMNS)
    inverse, up_inverse = reciprocal(tl.load(predicted_scale)), reciprocal(tl.load(up_predicted_scale))
    gate, up = differentiate(source, source.up, byproduct, r, c, m, FORWARD, BACKWARD)
    amax, up_amax = amax_of(gate), amax_of(up)
    store_both(data, data_t, gate, inverse, r, c, m)
    store_both(up_data, up_data_t, up, up_inverse, r, c, m)
    tl.store(amaxes + tile, amax)
    tl.store(up_amaxes + tile, up_amax)


@functools.lru_cache(maxsize=4096)
def _prepare(
    specs: tuple[CastSpec, CastSpec], shape: tuple[int, ...], index: int, gate_dtypes: Any, up_dtypes: Any
) -> Callable[..., list[dict[str, Tensor]]]:
    grid, key = host.Grid(specs[0], shape, shape[1], _TILE), (specs, shape[1], index, gate_dtypes, up_dtypes)
    first = grid.launch(_gated_pass, grid.tiles, OVERLAP=host.properties(index).major >= 9)
    guards = [host.guard(spec, host.tensorwise_grid(spec, shape, shape[1]), grid.tiles, 0, index) for spec in specs]
    buffers, up_buffers = (buffers_for(spec, shape, 0) | {"amaxes": dense((grid.tiles,))} for spec in specs)
    buffers |= {f"up_{name}": up_buffers.pop(name) for name in _HANDED_ON}
    given = [*names_of(host.GIVEN, gate_dtypes), "up_predicted_scale"]
    run = bind([first, guards[0]], given, buffers, shared_kernels("gate", *key), index)
    up_given = [*names_of(host.GIVEN, up_dtypes), *_HANDED_ON]
    run_up = bind(guards[1:], up_given, up_buffers, shared_kernels("up", *key), index)

    def both(gate_tensors: list[Any], up_tensors: list[Any], up_scale: Tensor) -> list[dict[str, Tensor]]:
        gate = dict(zip(buffers, run([*gate_tensors, up_scale]), strict=False))
        up = {name: gate.pop(f"up_{name}") for name in _HANDED_ON}
        up.update(zip(up_buffers, run_up([*up_tensors, *up.values()]), strict=False))
        del gate["amaxes"], up["amaxes"]
        return [gate, up]

    return both


def cast_gated(gate: CastCall, up: CastCall) -> list[dict[str, Tensor]]:
    x, tensors = gate.source.x, [[*map(aligned, call.source), *call.scales, *call.earlier] for call in (gate, up)]
    dtypes = [tuple([None if tensor is None else tensor.dtype for tensor in own]) for own in tensors]
    with torch.cuda.device_of(x):
        return _prepare((gate.spec, up.spec), x.shape, x.get_device(), *dtypes)(*tensors, up.scales.scale)
