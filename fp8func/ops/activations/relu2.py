"""`relu(x)**2`."""

from torch import Tensor

from fp8func.ops.tiles import Value, jit, tl


def forward(x: Tensor) -> Tensor:
    return x.relu().square()


def backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad * (2 * x.relu())


@jit
def forward_tile(x: Value) -> Value:
    return tl.where(x < 0, 0.0, x * x)  # `tl.maximum` would drop a NaN


@jit
def backward_tile(grad: Value, x: Value) -> Value:
    return grad * tl.where(x < 0, 0.0, 2 * x)
