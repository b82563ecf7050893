"""Which GEMMs share the Triton kernel on an H100, and which go to cuBLAS."""

from unittest import mock

import pytest
import torch

from fp8func import ops
from fp8func.ops import support
from fp8func.ops.gemm import cublaslt, together
from fp8func.ops.values import Product
from fp8func.recipe import TENSOR


@pytest.mark.parametrize(
    ("tokens", "depth", "widths", "fast_accum", "is_taken"),
    [
        (2048, 2048, (2048, 512, 512), True, True),  # Llama-3.2-1B's queries, keys and values
        (2048, 2048, (2048, 512, 512), False, True),
        (2048, 2048, (2048,), True, True),
        (2048, 2048, (2048,), False, False),  # by itself, it would cost the GPU more than it saves the host
        (2048, 8192, (2048,), True, False),
        (16, 256, (256,), True, True),  # so shallow that only the launch counts
        (16384, 4096, (4096,), True, False),  # too much work
        (128, 4096, (4096,), True, False),  # too few tiles
        (128, 14336, (4096, 4096), False, False),  # more tiles, but each has only half the warps
        (16, 4096, (28672,), True, False),  # decoding: enough tiles, but they are almost empty
        (16, 4096, (28672,), False, False),
        (16, 4096, (14336, 14336), True, False),
    ],
)
def test_the_kernel_takes_only_what_it_does_about_as_fast_as_cublas(
    monkeypatch, tokens, depth, widths, fast_accum, is_taken
):
    monkeypatch.setattr(cublaslt, "takes", lambda *_: True)
    monkeypatch.setattr(support, "properties", lambda index: mock.Mock(major=9, multi_processor_count=132))
    products = [Product(None, None, ops.Extent(tokens, width, depth)) for width in widths]
    outs = [torch.empty(tokens, width, device="meta") for width in widths]
    assert together.takes(ops.GemmSpec(TENSOR, TENSOR, "bfloat16", fast_accum, False), products, outs) == is_taken
