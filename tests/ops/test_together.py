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
    ("tokens", "depth", "widths", "is_taken"),
    [
        (2048, 2048, (2048, 512, 512), True),  # Llama-3.2-1B's queries, keys and values
        (16, 256, (256,), True),  # so shallow that only the launch counts
        (16384, 4096, (4096,), False),  # too much work
        (128, 4096, (4096,), False),  # too few tiles
        (16, 4096, (28672,), False),  # decoding: enough tiles, but they are almost empty
        (16, 4096, (14336, 14336), False),
    ],
)
def test_the_kernel_takes_only_what_it_does_about_as_fast_as_cublas(monkeypatch, tokens, depth, widths, is_taken):
    monkeypatch.setattr(cublaslt, "takes", lambda *_: True)
    monkeypatch.setattr(support, "properties", lambda index: mock.Mock(major=9, multi_processor_count=132))
    products = [Product(None, None, ops.Extent(tokens, width, depth)) for width in widths]
    outs = [torch.empty(tokens, width, device="meta") for width in widths]
    assert together.takes(ops.GemmSpec(TENSOR, TENSOR, "bfloat16", True, False), products, outs) == is_taken
