"""Casts and GEMMs. This is the only package that knows which device it is on.

An operator works in three ways. Given symbols, it adds its steps to their trace. Given plain tensors, it runs at once.
Given any other tensors, it goes through torch's dispatcher.
"""

from fp8func.ops.casts.operators import CastCall, cast, cast_gated, transpose
from fp8func.ops.gemm.operators import matmul, matmul_together
from fp8func.ops.library import GEMM_OPS, forward_only, one_after, refuse
from fp8func.ops.spec import CastSpec, GemmSpec
from fp8func.ops.support import describe_path
from fp8func.ops.values import Amaxes, Extent, Float8, Operand, Product, Route, Scales, Source, required
