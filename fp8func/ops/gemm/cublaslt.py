"""The tensorwise GEMM, called in the cuBLASLt library that torch has loaded.

torch builds its descriptors and asks for an algorithm on every call, which is most of a GEMM's host time. Here
that is done once for all shapes that fill the same tiles, so a new token count seldom costs a search. Whatever this
module does not take goes to torch, which runs it or names the fault.
"""

import ctypes
import functools
import os
import threading
import weakref
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8func import compat, tracing
from fp8func.formats import FORMATS, NAMES
from fp8func.ops.launch import is_aligned
from fp8func.ops.values import Float8

# From library_types.h, cublas_api.h and cublasLt.h. They are the same in every release that has float8.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14} | {f.dtype: f.cuda_type for f in FORMATS.values()}
_COMPUTE_32F, _EPILOGUE_BIAS = 68, 4
_TRANSA, _EPILOGUE, _BIAS, _A_SCALE, _B_SCALE, _FAST_ACCUM, _BIAS_TYPE = 3, 7, 8, 17, 18, 25, 26
_MAX_WORKSPACE, _MIN_ALIGNMENTS = 1, (5, 6, 7, 8)
_LAYOUT_ROWS, _LAYOUT_COLUMNS, _LAYOUT_PITCH = 2, 3, 4
_NOT_SUPPORTED = 15

_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA advises for Hopper; a call allocates only what its algorithm uses
_TILE = 128  # larger sizes share the algorithm of the next multiple of this
_ONE = c_float(1)


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


@functools.cache
def _library() -> Any:
    """The cuBLASLt that torch has loaded; or None if there is no such shared library, as on Windows."""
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


def _workspace_limit(rows: int, columns: int, depth: int) -> int:
    """The most workspace that an algorithm may use.

    A GEMM with many tiles uses a workspace only for a counter. Zeroing that costs a launch, so a short one gets none.
    """
    return 0 if rows * columns >= 2**22 and rows * columns * depth <= 2**37 else _WORKSPACE_BYTES


class _Kind(NamedTuple):
    """Everything about a GEMM except its sizes and addresses."""

    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # of a, b and the output
    biased: bool
    fast_accum: bool
    device: int


class _Gemm:
    """Descriptors, and the algorithm that cuBLASLt advises for the sizes that they are made with.

    cuBLAS is column-major, so it computes the output's transpose: its A is `b`, and its B is `a`.
    """

    def __init__(self, kind: _Kind, rows: int, columns: int, depth: int) -> None:
        self.library, self.rows, self.depth = _library(), rows, depth
        self.lock = threading.Lock()  # ctypes lets other threads run during a call, and they share these arguments
        self.a, self.b, self.out, self.workspace, self.stream = (c_void_p() for _ in range(5))
        self.a_scale, self.b_scale, self.bias = (c_void_p(256) for _ in range(3))  # the search does not read these
        self.beta, self.size = c_float(), c_uint64()
        operation = self._describe(kind)
        self.set_a_scale = _setting(operation, _B_SCALE, self.a_scale)
        self.set_b_scale = _setting(operation, _A_SCALE, self.b_scale)
        self.set_bias = _setting(operation, _BIAS, self.bias)
        self.a_layout, self.b_layout, self.out_layout = (
            _create(self, "MatrixLayout", _TYPES[dtype], c_uint64(inner), c_uint64(outer), c_int64(inner))
            for dtype, inner, outer in zip(kind.dtypes, (depth, depth, columns), (rows, columns, rows), strict=True)
        )
        handle = _handle(kind.device)
        self.best = self._search(handle, operation, _workspace_limit(rows, columns, depth))
        self.workspace_bytes = self.best.workspace
        self.arguments = (
            handle, operation, byref(_ONE), self.b, self.b_layout, self.a, self.a_layout, byref(self.beta),
            self.out, self.out_layout, self.out, self.out_layout, byref(self.best),
            self.workspace, c_size_t(self.workspace_bytes), self.stream,
        )  # fmt: skip

    def _describe(self, kind: _Kind) -> c_void_p:
        operation = _create(self, "MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        settings: dict[int, Any] = {_TRANSA: c_int(1), _FAST_ACCUM: c_int8(kind.fast_accum)}
        settings |= {_A_SCALE: self.b_scale, _B_SCALE: self.a_scale}
        if kind.biased:
            settings |= {_EPILOGUE: c_int(_EPILOGUE_BIAS), _BIAS_TYPE: c_int(_TYPES[kind.dtypes[2]]), _BIAS: self.bias}
        for attribute, value in settings.items():
            _check(self.library.cublasLtMatmulDescSetAttribute(*_setting(operation, attribute, value)))
        return operation

    def _search(self, handle: c_void_p, operation: c_void_p, most_bytes: int) -> _Heuristic:
        limits = _create(self, "MatmulPreference")
        settings = {_MAX_WORKSPACE: c_uint64(most_bytes), **dict.fromkeys(_MIN_ALIGNMENTS, c_int(16))}
        for attribute, limit in settings.items():
            _check(self.library.cublasLtMatmulPreferenceSetAttribute(*_setting(limits, attribute, limit)))
        best, found = _Heuristic(), c_int()
        layouts = (self.b_layout, self.a_layout, self.out_layout, self.out_layout)
        search = self.library.cublasLtMatmulAlgoGetHeuristic
        _check(search(handle, operation, *layouts, limits, 1, byref(best), byref(found)))
        _check(0 if found.value else _NOT_SUPPORTED)
        return best

    def _set_size(self, size: int, *places: tuple[c_void_p, int]) -> None:
        self.size.value = size
        for layout, attribute in places:
            _check(self.library.cublasLtMatrixLayoutSetAttribute(*_setting(layout, attribute, self.size)))

    def resize(self, rows: int, depth: int) -> None:
        a, b = self.a_layout, self.b_layout
        if rows != self.rows:
            self._set_size(rows, (a, _LAYOUT_COLUMNS), (self.out_layout, _LAYOUT_COLUMNS))
        if depth != self.depth:
            self._set_size(depth, (a, _LAYOUT_ROWS), (a, _LAYOUT_PITCH), (b, _LAYOUT_ROWS), (b, _LAYOUT_PITCH))
        self.rows, self.depth = rows, depth


_gemm_for = functools.lru_cache(maxsize=4096)(_Gemm)


def _launch(
    kind: _Kind, rows: int, columns: int, depth: int,
    a: int, a_scale: int, b: int, b_scale: int, bias: int | None, out: int, adds: bool, stream: int, tile: int = _TILE,
) -> None:  # fmt: skip
    """Run one GEMM on these addresses. This runs for every GEMM, so each line adds to a small layer's time."""
    whole_rows = rows if rows < tile else (rows + tile - 1) // tile * tile
    whole_depth = depth if depth < tile else (depth + tile - 1) // tile * tile
    gemm = _gemm_for(kind, whole_rows, columns, whole_depth)
    set_attribute = gemm.library.cublasLtMatmulDescSetAttribute
    with gemm.lock:
        if rows != gemm.rows or depth != gemm.depth:
            gemm.resize(rows, depth)
        gemm.a.value, gemm.b.value, gemm.out.value = a, b, out
        gemm.a_scale.value, gemm.b_scale.value = a_scale, b_scale
        gemm.beta.value, gemm.stream.value = adds, stream
        if bias is not None:
            gemm.bias.value = bias
            _check(set_attribute(*gemm.set_bias))
        if gemm.workspace_bytes:
            workspace = compat.empty_on_current_gpu((gemm.workspace_bytes,), (1,), torch.uint8)
            gemm.workspace.value = workspace.data_ptr()
        status = set_attribute(*gemm.set_a_scale) or set_attribute(*gemm.set_b_scale)
        status = status or gemm.library.cublasLtMatmul(*gemm.arguments)
    if status == _NOT_SUPPORTED and tile > 1:  # the shared algorithm refused these sizes, so search for their own
        _launch(kind, rows, columns, depth, a, a_scale, b, b_scale, bias, out, adds, stream, 1)
    elif status:
        _check(status)


def _is_readable(tensor: Any, device: torch.device) -> bool:
    has_memory = isinstance(tensor, tracing.Symbol) or compat.has_memory(tensor)
    return has_memory and tensor.device == device and tensor.is_contiguous() and is_aligned(tensor)


def takes(a: Float8, b: Float8, bias: Tensor | None, out: Tensor) -> bool:
    """Whether `multiply` can run this GEMM.

    cuBLASLt sees only addresses, so it would not notice a scale that has another dtype or lies on the CPU.
    """
    if _library() is None or out.dtype not in _TYPES or a.data.ndim != 2 or b.data.ndim != 2:
        return False
    if not all(x.data.dtype in NAMES and x.scale.dtype == torch.float32 and x.scale.numel() == 1 for x in (a, b)):
        return False
    (rows, depth), (columns, b_depth) = a.data.shape, b.data.shape
    if depth != b_depth or depth % 16 or columns % 16 or out.shape[0] > rows or out.shape[1] != columns:
        return False
    if bias is not None and (bias.dtype != out.dtype or bias.dtype == torch.float32 or bias.shape != (columns,)):
        return False
    tensors = [tensor for tensor in (*a, *b, bias, out) if tensor is not None]
    return out.numel() > 0 and depth > 0 and all(_is_readable(tensor, out.device) for tensor in tensors)


@tracing.planned
def multiply(fast_accum: bool, a: Float8, b: Float8, bias: Tensor | None, out: Tensor, adds: bool) -> None:
    """Write as many rows of `a @ b.T + bias` as `out` has, or add them to it. `takes` must accept the operands."""
    kind = _Kind((a.data.dtype, b.data.dtype, out.dtype), bias is not None, fast_accum, out.get_device())
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in (*a, *b, bias, out)]
    tracing.call(_launch, kind, *out.shape, a.data.shape[1], *addresses, adds, tracing.stream_for(out), name="gemm")
