"""Casts and GEMMs. This is the only package that knows which device it is on."""

from fp8func.ops.binding import DIRECT, DISPATCHED, Operators, is_current
from fp8func.ops.library import GEMM_OPS, cast, forward_only, matmul, one_after, refuse, transpose
from fp8func.ops.spec import CastSpec, GemmSpec
from fp8func.ops.support import describe_path
from fp8func.ops.values import Amaxes, Extent, Float8, Operand, Route, Scales, Source, need
