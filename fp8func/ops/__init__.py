"""Casts and GEMMs. This is the only package that knows which device it is on."""

from fp8func.ops.library import cast, matmul, refuse, transpose
from fp8func.ops.norm import rms_norm_backward
from fp8func.ops.spec import Cast, CastSpec, GemmSpec
from fp8func.ops.support import describe_path

__all__ = [
    "Cast",
    "CastSpec",
    "GemmSpec",
    "cast",
    "describe_path",
    "matmul",
    "refuse",
    "rms_norm_backward",
    "transpose",
]
