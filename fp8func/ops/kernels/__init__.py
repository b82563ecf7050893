"""The Triton kernels. Importing this package imports Triton."""

from fp8func.ops.kernels.gated import cast_gated
from fp8func.ops.kernels.gemm import batched_matmul
from fp8func.ops.kernels.grouped import grouped_matmul
from fp8func.ops.kernels.host import bind_cast, cast, produce, softmax_sums, transpose
from fp8func.ops.kernels.norm import norm_gradients
from fp8func.ops.kernels.rotary import rotate
from fp8func.ops.kernels.slots import route, split_weights
from fp8func.ops.kernels.step import bind_step
from fp8func.ops.kernels.sums import scale_, sum_rows_
