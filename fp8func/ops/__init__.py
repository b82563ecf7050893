"""Casts and GEMMs. This is the only package that knows which device it is on."""

from fp8func.ops.gemm import bind_matmul
from fp8func.ops.library import bind_cast, cast, matmul, refuse, transpose
from fp8func.ops.norm import rms_norm_backward
from fp8func.ops.spec import Cast, CastSpec, GemmSpec
from fp8func.ops.support import describe_path

__all__ = [
    "Cast",
    "CastSpec",
    "GemmSpec",
    "bind_cast",
    "bind_matmul",
    "cast",
    "describe_path",
    "matmul",
    "refuse",
    "rms_norm_backward",
    "transpose",
]
