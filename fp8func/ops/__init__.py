"""Casts and GEMMs. This is the only package that knows which device it is on.

Each operator takes symbols, and then adds its steps to their trace; or plain tensors, and runs at once; or any other
tensors, and goes through torch's dispatcher.
"""

from fp8func.ops.casts.operators import CastCall, cast, cast_gated, transpose
from fp8func.ops.gemm.operators import matmul, matmul_together
from fp8func.ops.library import GEMM_OPS, forward_only, one_after, refuse
from fp8func.ops.spec import CastSpec, GemmSpec
from fp8func.ops.support import describe_path
from fp8func.ops.values import Amaxes, Extent, Float8, Operand, Product, Route, Scales, Source, required
