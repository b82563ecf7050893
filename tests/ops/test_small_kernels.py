import pytest
import torch

from tests.ops.small_cases import assert_low_rank_products, assert_target_passes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "features, rank, dtype",
    [(1024, 16, "bfloat16"), (203, 5, "float16"), (528, 96, "bfloat16"), (64, 1, "bfloat16"), (80, 65, "bfloat16")],
)
def test_an_adapter_s_products(features, rank, dtype):
    for tokens in (777, 1, 2048):
        assert_low_rank_products(tokens, features, rank, getattr(torch, dtype), "cuda")


def test_a_high_rank_goes_through_cublas():
    assert_low_rank_products(300, 512, 256, torch.bfloat16, "cuda")


@pytest.mark.parametrize("ignored", [0.0, 0.3, 1.0])
def test_a_loss_s_passes_over_its_targets(ignored):
    for tokens in (1, 300, 9001):
        assert_target_passes(tokens, ignored, "cuda")
