"""One layer's forward and backward pass, and the bounds that its results must meet."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp8func
from fp8func import Delayed, Dynamic, Recipe, Static
from tests import oracles
from tests.helpers import error

PRESETS = ["delayed", "dynamic", "rowwise", "blockwise", "mxfp8"]
CLASSIC = Delayed(guard=False, margin=0, power_of_two=False)
MIXED = Recipe(input=Static(amax=4.0), weight=Dynamic(), grad_output=Delayed(history_len=3))

# Tokens, inputs and outputs. Tests share two shapes because a GPU compiles kernels for each divisibility.
EVEN, RAGGED = (32, 64, 48), (7, 100, 50)
# A product of Gaussian operands is off by about 0.037 in e4m3, and 0.06 with one operand in e5m2.
ORDINARY = 0.08


def operands(device="cpu", shape=EVEN, dtype=torch.float32):
    """An input, a weight and a grad_output, drawn on the CPU so that all devices get the same ones."""
    *tokens, inputs, outputs = shape
    shapes = (*tokens, inputs), (outputs, inputs), (*tokens, outputs)
    return tuple(torch.randn(shape).to(device, dtype) for shape in shapes)


def integers(*shape, device="cpu", largest=3):
    """Values that both float8 formats hold exactly under a power-of-two scale, if `largest` is at most 8."""
    return torch.randint(-largest, largest + 1, shape).to(device, torch.float32)


def run(x, w, g, state, bias=None):
    """`(output, grad_input, grad_weight), state`, with `g` as grad_output."""

    def loss_fn(params, state):
        y, state = fp8func.linear(*params, state, bias=bias)
        return (y * g).sum(), (state, y)

    (_, (state, y)), grads = fp8func.value_and_grad(loss_fn, has_aux=True)((x, w), state)
    return (y, *grads), state


def run_backward(x, w, g, state, bias=None):
    """`run`, by plain autograd."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y, state = fp8func.linear(x, w, state, bias=bias)
    y.backward(g)
    return (y.detach(), x.grad, w.grad), state


def warm_state(x, w, g, recipe=None):
    """The state after one whole step."""
    return fp8func.update_state(run(x, w, g, fp8func.init_state(recipe, device=x.device))[1])


def stack(states, dim=0):
    return fp8func.tree.map(lambda *leaves: torch.stack(leaves, dim), *states)


def clone(values):
    return fp8func.tree.map(lambda leaf: leaf.detach().clone(), values)


def assert_within(actual, expected, bound):
    for i, (a, e) in enumerate(zip(*map(fp8func.tree.leaves, (actual, expected)), strict=True)):
        assert a.shape == e.shape, f"result {i}"
        assert not a.any() if not e.any() else error(a, e) < bound, f"result {i} is off by {error(a, e):.3g}"


def assert_same_products(actual, expected):
    """Products of the same float8 operands, which only accumulation and the output's rounding set apart."""
    for a, e in zip(*map(fp8func.tree.leaves, (actual, expected)), strict=True):
        assert_within(a, e, (3e-3 if a.is_cuda else 1e-5) + torch.finfo(a.dtype).eps * 0.6)


def assert_ordinary_error(results, x, w, g, bias=None):
    assert_within(results, oracles.exact_layer(x, w, g, bias), ORDINARY)


def saved_tensors(fn):
    """What autograd keeps for the backward pass of `fn()`, one tensor for each storage."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        fn()
    return list(saved.values())


def count_bytes(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


class Calls(TorchDispatchMode):
    """Records the operators that run, views aside, and the float8 tensors that they make."""

    def __init__(self):
        super().__init__()
        self.names, self.float8 = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
            tensors = [t for t in fp8func.tree.leaves(out) if isinstance(t, torch.Tensor)]
            self.float8 += [t for t in tensors if t.dtype in oracles.NUMPY]
        return out

    @property
    def gemms(self):
        return sum(name in ("mm", "addmm", "bmm", "matmul") or "scaled_mm" in name for name in self.names)
