"""The kernels for adapters and for a loss's targets, against plain torch. They run on a GPU, or in the interpreter."""

from unittest import mock

import torch

from fp8func.ops import support, targets
from fp8func.ops.gemm import low_rank
from tests.helpers import assert_identical, error


def _as_on_a_gpu():
    return mock.patch.object(support, "has_triton", lambda device: True)


def low_rank_products(tokens, features, rank, dtype, device):
    """Each form that an adapter's passes take, and its value in float64."""
    torch.manual_seed(0)
    x, hidden = (torch.randn(tokens, size, device=device).to(dtype) for size in (features, rank))
    a, b = torch.randn(rank, features, device=device), torch.randn(features, rank, device=device)
    x64, hidden64, a64, b64 = (tensor.to(dtype).double() for tensor in (x, hidden, a, b))
    with _as_on_a_gpu():
        return [
            (low_rank.down(x, a.mT, 1.0), x64 @ a64.T),
            (low_rank.down(x, b, 0.3), 0.3 * x64 @ b64),
            (low_rank.down(x[:1].expand_as(x), b, 2.0), 2 * x64[:1].expand_as(x) @ b64),
            (low_rank.add_up(x.clone(), hidden, b.mT, 0.3), x64 + 0.3 * hidden64 @ b64.T),
            (low_rank.add_up(x.float(), hidden, a, 1.0), x64 + hidden64 @ a64),
            (low_rank.over_tokens(x, hidden, 0.3, torch.float32, False), 0.3 * x64.T @ hidden64),
            (low_rank.over_tokens(x, hidden, 1.0, torch.float32, True), hidden64.T @ x64),
        ]


def assert_low_rank_products(*arguments):
    for actual, expected in low_rank_products(*arguments):
        assert actual.is_contiguous()
        assert error(actual, expected) < (1e-5 if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps)


def target_passes(tokens, ignored, device, emulate):
    torch.manual_seed(0)
    target = torch.randint(70, (tokens,), device=device)
    target[torch.rand(tokens, device=device) < ignored] = -100
    weights = None, torch.tensor(0.25, device=device), torch.randn(tokens, 2, device=device)[:, 1]
    w, x = torch.randn(70, 50, device=device).bfloat16(), torch.randn(tokens, 40, device=device)
    x[target == -100] = torch.nan
    index, counted = target.clamp(min=0).int(), target != -100
    with _as_on_a_gpu():
        exact = [
            targets.count(target, -100, emulate),
            *[targets.read(target, each, 70, -100, emulate) for each in weights],
        ]
        return exact, [targets.mean_row(w, index, counted, emulate), targets.mean_row(x, None, counted, emulate)]


def assert_target_passes(tokens, ignored, device):
    (exact, means), (expected, expected_means) = (target_passes(tokens, ignored, device, e) for e in (False, True))
    assert_identical(exact, expected)
    torch.testing.assert_close(means, expected_means)
