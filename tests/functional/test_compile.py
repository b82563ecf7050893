"""torch.compile and CUDA graphs. Most CPU cases stop short of Inductor, whose C++ builds are slow."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, jvp, vmap

import fp8func
from fp8func import Dynamic, Recipe
from tests import oracles
from tests.functional.layer import (
    MIXED,
    assert_ordinary_error,
    assert_same_products,
    assert_within,
    clone,
    integers,
    operands,
    run,
    run_backward,
    warm_state,
)
from tests.helpers import assert_identical


def compiled(fn, device="cpu", **options):
    return torch.compile(fn, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


def no_recompiles(after_first=True):
    return torch.compiler.set_stance("fail_on_recompile" if after_first else "default")


def layer_step(x, w, g, state):
    results, state = run(x, w, g, state)
    return results, fp8func.update_state(state)


def follow_eager(step, batches, state, warm_up=1):
    """A compiled `layer_step`, fed its own states, gives eager's bits from one graph."""
    expected_state = state
    for i, tensors in enumerate(batches):
        with no_recompiles(i >= warm_up):
            results, state = step(*tensors, state)
        expected, expected_state = layer_step(*tensors, expected_state)
        assert_identical((results, state), (expected, expected_state))


def jumpy(device, **options):
    return [[t * factor for t in operands(device, **options)] for factor in (1, 1.1, 1000, 1e-3)]


def mlp_loss(params, state, x, g):
    h, up = fp8func.linear(x, params["up"], state["up"])
    y, down = fp8func.linear(h.relu(), params["down"], state["down"], bias=params["bias"])
    return (y * g).sum(), {"up": up, "down": down}


def mlp(device):
    x, w, g = operands(device)
    params = {"up": torch.randn(64, 64).to(device) / 8, "down": w / 8, "bias": g[0].clone()}
    return params, {name: fp8func.init_state(device=device) for name in ("up", "down")}, x, g


def adamw_step(params, moments, count, state, x, g):
    (_, state), grads = fp8func.value_and_grad(mlp_loss)(params, state, x, g)
    mean = fp8func.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], grads)
    square = fp8func.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, moments[1], grads)
    count = count + 1

    def update(p, m, v):
        return 0.999 * p - 0.01 * m / (1 - 0.9**count) / ((v / (1 - 0.99**count)).sqrt() + 1e-2)

    return fp8func.tree.map(update, params, mean, square), (mean, square), count, fp8func.update_state(state)


def test_a_whole_step_compiles_once_with_inductor(device):
    params, state, x, g = mlp(device)
    moments = tuple(fp8func.tree.map(torch.zeros_like, params) for _ in range(2))
    carry, step = (
        (params, moments, torch.zeros((), device=device), state),
        torch.compile(adamw_step, fullgraph=True),
    )
    for i, factor in enumerate((1, 1, 1000, 1)):
        expected = adamw_step(*carry, x * factor, g)
        with no_recompiles(i > 0):
            carry = step(*carry, x * factor, g)
        assert_within(carry[:3], expected[:3], 1e-4)
        assert_identical(carry[3], expected[3])


@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_compiled_equals_eager_bit_for_bit(device, recipe):
    follow_eager(compiled(layer_step, device), jumpy(device), fp8func.init_state(recipe, device=device))


@pytest.mark.parametrize(
    "recipe",
    [Recipe.dynamic(), MIXED, Recipe(high_precision=("grad_weight",), higher_order=True)],
    ids=["dynamic", "mixed", "high_precision"],
)
def test_other_recipes_compile(recipe):
    follow_eager(compiled(layer_step), jumpy("cpu"), fp8func.init_state(recipe))


def test_inductor_gives_the_same_float8_bytes_and_scales(device):
    """Scales that are not powers of two expose any division that is rounded differently."""
    scaling = fp8func.Delayed(power_of_two=False)
    fresh = fp8func.init_state(Recipe(input=scaling, weight=scaling), device=device)

    def casts(x, w, state):
        quantized = [fp8func.quantize(x, Dynamic(granularity=g)) for g in ("tensorwise", "rowwise")]
        y, state = fp8func.linear(x, w, state)
        return [(q.data, q.scale) for q in quantized], y, fp8func.update_state(state)

    fast = torch.compile(casts, fullgraph=True)
    for _ in range(10):
        x, w, _ = operands(device)
        assert_identical(fast(x, w, fresh), casts(x, w, fresh))


def test_dynamic_token_counts(device):
    _, w, _ = operands(device)
    batches = [(x, w, g) for x, _, g in (operands(device, (tokens, 64, 48)) for tokens in (40, 7, 32, 130))]
    for tensor in (batches[0][0], batches[0][2]):
        torch._dynamo.mark_dynamic(tensor, 0)
    follow_eager(compiled(layer_step, device), batches, fp8func.init_state(device=device))


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_all_sizes_dynamic(recipe):
    # torch specialises on sizes of 1, so a single block of tokens would get a graph of its own.
    batches = [operands(shape=(3, tokens, 100, 50)) for tokens in (60, 47, 128)]
    follow_eager(compiled(layer_step, dynamic=True), batches, fp8func.init_state(recipe))


def test_autocast_and_parameters_that_require_grad(device):
    x, w, g = operands(device)
    w, g, state = torch.nn.Parameter(w), g.bfloat16(), warm_state(x, w, g)

    def step(x, w, g, state):
        with torch.autocast(device, torch.bfloat16):
            return layer_step(x, w, g, state)

    results, new = compiled(step, device)(x, w, g, state)
    assert [t.dtype for t in results] == [torch.bfloat16, torch.float32, torch.float32]
    assert_identical((results, new), step(x, w, g, state))
    assert not any(leaf.requires_grad for leaf in fp8func.tree.leaves(new))


@pytest.mark.parametrize("autocast", [False, True])
def test_backward_through_a_compiled_forward(device, autocast):
    x, w, g = operands(device)
    g, state, linear = g.bfloat16() if autocast else g, warm_state(x, w, g), compiled(fp8func.linear, device)
    for factor in (1, 1000):
        leaves = (x * factor).requires_grad_(), w.clone().requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y, new = linear(*leaves, state)
            expected = run_backward(*leaves, g, state)
        assert_identical(((y, *torch.autograd.grad(y, leaves, g)), new), expected)


def test_compiled_grad_uses_the_float8_backward():
    x, w, g = operands()
    state = fp8func.init_state()
    gradients = compiled(grad(lambda x, w: (fp8func.linear(x, w, state)[0] * g).sum(), (0, 1)))(x, w)
    assert_same_products(gradients, oracles.float8_layer(x, w, g, Recipe())[1:])


def test_compiled_per_sample_gradients(device):
    x, w, g = operands(device, (3, 32, 64, 48))
    per_sample, state = vmap(run, (0, None, 0, None)), fp8func.init_state(device=device)
    assert_identical(compiled(lambda *args: per_sample(*args), device)(x, w, g, state), per_sample(x, w, g, state))


@pytest.mark.parametrize(
    "transform",
    [jacrev, jacfwd, lambda f: lambda w: jvp(f, (w,), (w.flip(0),)), torch.func.hessian],
    ids=["jacrev", "jacfwd", "jvp", "hessian"],
)
def test_compiled_transforms(transform):
    x, w = integers(3, 4, largest=1), integers(2, 4, largest=1)
    state = fp8func.init_state(Recipe(higher_order=True))
    ours = transform(lambda w: fp8func.linear(x, w, state)[0].square().sum())
    torch.testing.assert_close(compiled(ours)(w), transform(lambda w: F.linear(x, w).square().sum())(w))


def test_a_compiled_second_derivative_without_the_flag_is_right_or_names_it():
    """Needs Inductor, which prunes operators that the other backends run."""
    x, w, state = integers(3, 4, largest=1), integers(2, 4, largest=1), fp8func.init_state()

    def mixed(f):
        return grad(lambda w: (grad(lambda x: f(x, w).sum())(x) * x).sum())

    try:
        actual = torch.compile(mixed(lambda x, w: fp8func.linear(x, w, state)[0]), fullgraph=True)(w)
    except RuntimeError as refusal:
        assert "higher_order" in str(refusal)
    else:
        torch.testing.assert_close(actual, mixed(F.linear)(w))


def test_compiled_remat():
    def step(*args):
        return fp8func.value_and_grad(fp8func.remat(mlp_loss))(*args)

    args = mlp("cpu")
    assert_identical(compiled(step)(*args), fp8func.value_and_grad(mlp_loss)(*args))


def test_eager_value_and_grad_of_a_compiled_loss():
    args = mlp("cpu")
    assert_identical(*(fp8func.value_and_grad(fn)(*args) for fn in (compiled(mlp_loss), mlp_loss)))


def test_compiled_microbatches_with_the_weight_cast_once():
    x, w, g = operands()

    def loss_fn(w, state, x, g):
        y, state = fp8func.linear(x, w, state)
        return (y * g).sum(), state

    def step(w, state):
        weight, state = fp8func.quantize_weight(w, state)
        (_, first), a = fp8func.value_and_grad(loss_fn)(weight, state, x, g)
        (_, second), b = fp8func.value_and_grad(loss_fn)(weight, state, x * 100, g / 100)
        return a + b, fp8func.update_state(fp8func.merge_state(first, second))

    assert_identical(compiled(step)(w, fp8func.init_state()), step(w, fp8func.init_state()))


@pytest.mark.gpu
def test_reduce_overhead():
    step, counters = (
        torch.compile(layer_step, fullgraph=True, mode="reduce-overhead"),
        torch._dynamo.utils.counters,
    )
    skips = counters["inductor"]["cudagraph_skips"]

    def replay(*args):
        torch.compiler.cudagraph_mark_step_begin()
        return clone(step(*args))  # the next replay overwrites the graph's outputs

    follow_eager(replay, jumpy("cuda") * 2, fp8func.init_state(device="cuda"))
    assert counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_an_eager_step_replays_from_a_cuda_graph_through_a_jump(recipe):
    def accumulate(x, w, g, state):
        first, state = run(x, w, g, state)
        second, state = layer_step(x.flip(0) * 2, w, g, state)
        return (first, first[2] + second[2]), state

    state = fp8func.init_state(recipe, device="cuda")
    inputs, graph, stream = clone((*operands("cuda"), state)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        accumulate(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        outputs = accumulate(*inputs)
    for tensors in jumpy("cuda"):
        fp8func.tree.map(torch.Tensor.copy_, inputs, (*tensors, state))
        graph.replay()
        assert_identical(outputs, accumulate(*tensors, state))
        assert_ordinary_error(outputs[0][0], *tensors)
        state = clone(outputs[1])
