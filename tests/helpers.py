import torch

import fp8func


def error(actual, expected):
    """Relative error in the Frobenius norm."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).norm() / expected.norm()).item()


def assert_identical(a, b):
    """Two pytrees have the same structure and the same bits."""
    (left, left_spec), (right, right_spec) = fp8func.tree.flatten(a), fp8func.tree.flatten(b)
    assert left_spec == right_spec
    for x, y in zip(left, right, strict=True):
        if x.dtype.is_floating_point and x.element_size() == 1:
            x, y = x.view(torch.uint8), y.view(torch.uint8)
        torch.testing.assert_close(x, y, rtol=0, atol=0, equal_nan=True)


def randn(*shape, device):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)
