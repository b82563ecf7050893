"""The tensorwise GEMM, called in the cuBLASLt library that torch has loaded.

torch builds its descriptors and asks for an algorithm on every call, which is most of a GEMM's host time. Here
that is done once for each shape. Whatever this module does not take goes to torch, which runs it or names the fault.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from fp8func import compat
from fp8func.formats import FORMATS, NAMES
from fp8func.ops.spec import Addresses, Routine, dense
from fp8func.ops.values import Float8

# From library_types.h, cublas_api.h and cublasLt.h. They are the same in every release that has float8.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14} | {f.dtype: f.cuda_type for f in FORMATS.values()}
_COMPUTE_32F, _EPILOGUE_BIAS = 68, 4
_TRANSA, _EPILOGUE, _BIAS, _A_SCALE, _B_SCALE, _FAST_ACCUM, _BIAS_TYPE = 3, 7, 8, 17, 18, 25, 26
_MAX_WORKSPACE, _MIN_ALIGNMENTS = 1, (5, 6, 7, 8)

_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for Hopper; a call allocates only what its algorithm uses
_ONE, _address = c_float(1), Tensor.data_ptr


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


@functools.cache
def _library() -> Any:
    """None where torch has loaded no shared cuBLASLt of this name, as on Windows or in a static build."""
    name = f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}"
    try:
        return ctypes.CDLL(name, getattr(os, "RTLD_NOLOAD", 0))
    except OSError:
        return None


def _check(status: int) -> None:
    if status:
        name = ctypes.CFUNCTYPE(ctypes.c_char_p, c_int)(("cublasLtGetStatusName", _library()))(status)
        raise RuntimeError(f"cuBLASLt could not run a float8 GEMM: {name.decode()}")


@functools.cache
def _handle(index: int) -> c_void_p:
    handle = c_void_p()
    _check(_library().cublasLtCreate(byref(handle)))
    return handle


def _create(owner: object, kind: str, *args: Any) -> c_void_p:
    """A descriptor that lives as long as `owner`."""
    made = c_void_p()
    _check(getattr(_library(), f"cublasLt{kind}Create")(byref(made), *args))
    weakref.finalize(owner, getattr(_library(), f"cublasLt{kind}Destroy"), made).atexit = False
    return made


def _setting(descriptor: c_void_p, attribute: int, value: Any) -> tuple[Any, ...]:
    return descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value))


@functools.lru_cache(maxsize=4096)
def _prepare(
    dtypes: tuple[torch.dtype, ...], rows: int, columns: int, depth: int, biased: bool, fast_accum: bool, index: int
) -> Callable[..., Tensor] | None:
    lt, lock, dtype = _library(), threading.Lock(), dtypes[-1]
    (a_at, b_at, out_at, workspace_at, stream_at), beta = (c_void_p() for _ in range(5)), c_float()
    a_scale_at, b_scale_at, bias_at = (c_void_p(256) for _ in range(3))  # the heuristic sees, but does not read, these
    set_attribute, matmul, empty = lt.cublasLtMatmulDescSetAttribute, lt.cublasLtMatmul, compat.empty_on_current_gpu

    def issue(at: Addresses, stream: int, adds: bool = False) -> None:
        with lock:  # ctypes lets other threads run during a call, and they share these arguments
            a_at.value, a_scale_at.value, b_at.value, b_scale_at.value = at[:4]
            out_at.value, workspace_at.value, beta.value, stream_at.value = at[-3], at[-2], adds, stream
            if biased:
                bias_at.value = at[4]
                _check(set_attribute(*set_bias))
            if status := set_attribute(*set_a_scale) or set_attribute(*set_b_scale) or matmul(*arguments):
                _check(status)

    def run(a: Float8, b: Float8, bias: Any, total: Tensor | None = None, fresh: bool = False) -> Tensor:
        out = empty(*output) if total is None else total
        tensors = (*a, *b, bias, out) if biased else (*a, *b, out)
        scratch = empty(*workspace) if needed else None
        at = [*map(_address, tensors), None if scratch is None else _address(scratch), None]
        issue(at, compat.raw_stream(index), not (total is None or fresh))
        return out

    # cuBLAS is column-major, so it computes the output's transpose: its A is `b`, and its B is `a`.
    operation = _create(issue, "MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
    a_layout, b_layout, out_layout = (
        _create(issue, "MatrixLayout", _TYPES[kind], c_uint64(inner), c_uint64(outer), c_int64(inner))
        for kind, inner, outer in zip(dtypes, (depth, depth, columns), (rows, columns, rows), strict=True)
    )
    set_a_scale, set_b_scale = _setting(operation, _B_SCALE, a_scale_at), _setting(operation, _A_SCALE, b_scale_at)
    set_bias = _setting(operation, _BIAS, bias_at)
    settings = {_TRANSA: c_int(1), _FAST_ACCUM: c_int8(fast_accum), _A_SCALE: b_scale_at, _B_SCALE: a_scale_at}
    if biased:
        settings |= {_EPILOGUE: c_int(_EPILOGUE_BIAS), _BIAS_TYPE: c_int(_TYPES[dtype]), _BIAS: bias_at}
    for attribute, value in settings.items():
        _check(set_attribute(*_setting(operation, attribute, value)))
    limits = _create(issue, "MatmulPreference")
    for attribute, limit in {
        _MAX_WORKSPACE: c_uint64(_WORKSPACE_BYTES),
        **dict.fromkeys(_MIN_ALIGNMENTS, c_int(16)),
    }.items():
        _check(lt.cublasLtMatmulPreferenceSetAttribute(*_setting(limits, attribute, limit)))
    handle, best, found = _handle(index), _Heuristic(), c_int()
    layouts = (b_layout, a_layout, out_layout, out_layout)
    status = lt.cublasLtMatmulAlgoGetHeuristic(handle, operation, *layouts, limits, 1, byref(best), byref(found))
    if status or not found.value:
        return None
    needed = best.workspace
    output, workspace = dense((rows, columns), dtype), dense((needed,), torch.uint8)
    arguments = (
        handle, operation, byref(_ONE), b_at, b_layout, a_at, a_layout, byref(beta),
        out_at, out_layout, out_at, out_layout, byref(best), workspace_at, c_size_t(needed), stream_at,
    )  # fmt: skip
    return Routine(run, [output, workspace], issue)


def bind(
    a: Float8, b: Float8, bias: Tensor | None, rows: int, dtype: torch.dtype, fast_accum: bool
) -> Callable[..., Tensor] | None:
    """The first `rows` of `a @ b.T + bias`, for operands just like these; or None.

    It also takes `gemm.matmul`'s `total`, which must be dense, and `fresh`.

    cuBLASLt sees only addresses, so it would read a scale of another dtype, or on the CPU, without a word.
    """
    index = compat.current_device()
    fits = (
        all(t is None or (compat.is_dense(t) and t.get_device() == index) for t in (*a, *b, bias))
        and all(x.data.dtype in NAMES and x.data.shape[1:] == a.data.shape[-1:] for x in (a, b))
        and all(x.scale.dtype == torch.float32 and x.scale.numel() == 1 for x in (a, b))
        and (bias is None or (bias.dtype == dtype != torch.float32 and bias.shape == b.data.shape[:1]))
    )
    if not (fits and 0 < rows <= len(a.data) and dtype in _TYPES) or _library() is None:
        return None
    columns, depth = b.data.shape
    if columns % 16 or depth % 16:
        return None
    return _prepare((a.data.dtype, b.data.dtype, dtype), rows, columns, depth, bias is not None, fast_accum, index)
