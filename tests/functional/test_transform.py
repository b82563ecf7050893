"""`transform` against the same layers threaded by hand, and against plain torch."""

import collections
import dataclasses
import functools

import optree
import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops.scan import scan
from torch.func import grad, vmap

import fp8func
from fp8func import Recipe, remat, transform, tree, value_and_grad
from tests import oracles
from tests.functional.layer import PRESETS, assert_same_products, assert_within
from tests.helpers import assert_identical, error

pytestmark = pytest.mark.filterwarnings("error:these weights match", "error:a layer ran with")


def network(device="cpu"):
    shapes = {"gate": (48, 32), "up": (48, 32), "down": (48, 32), "stack": (2, 32, 32), "bias": (48,)}
    params = {name: torch.randn(shape).to(device) / 6 for name, shape in shapes.items()}
    return params, torch.randn(3, 16, 32).to(device)


def block(p, x):
    return x + (F.linear(x, p["gate"], p["bias"]).tanh() * (x @ p["up"].T)) @ p["down"]


def plain(p, x, block=block):
    x = block(p, x)
    for w in p["stack"]:
        x = F.linear(x, w).tanh()
    return x.square().mean()


def threaded(p, state, x):
    new = {}
    gate, new["gate"] = fp8func.linear(x, p["gate"], state["gate"], bias=p["bias"])
    up, new["up"] = fp8func.linear(x, p["up"], state["up"])
    y, new["down"] = fp8func.linear(gate.tanh() * up, p["down"].T, state["down"])
    x = x + y
    for i in range(2):
        x, new[f"stack.{i}"] = fp8func.linear(x, p["stack"][i], state[f"stack.{i}"])
        x = x.tanh()
    return x.square().mean(), new


def started(fn, *args, rules=None):
    f = transform(fn, rules)
    return f, f.init(*args)


def as_floats(result):
    return tree.map(torch.Tensor.float, result)


def assert_same_step(actual, expected):
    """On a GPU two routes accumulate in different orders, which moves some values of later casts by a float8 step."""
    assert_within(as_floats(actual), as_floats(expected), 0.05 if tree.leaves(actual)[0].is_cuda else 1e-5)


@pytest.mark.parametrize("recipe", PRESETS)
def test_two_steps_equal_the_hand_threaded_ones(device, recipe):
    params, x = network(device)
    f, state = started(plain, params, x, rules=recipe)
    assert_identical(state, {name: fp8func.init_state(recipe, device=device) for name in state})
    for _ in range(2):
        result = value_and_grad(f)(params, state, x)
        assert_identical(result, value_and_grad(threaded)(params, state, x))
        state = fp8func.update_state(result[0][1])
    assert_within(result[1], grad(plain)(params, x), 0.2)


def test_without_value_and_grad_it_records_the_forward_operands():
    params, x = network()
    f, state = started(plain, params, x)
    expected = grad(threaded, has_aux=True)(params, state, x)
    assert_identical(grad(f, has_aux=True)(params, state, x), expected)
    leaves = tree.map(nn.Parameter, params)
    loss, new = f(leaves, state, x)
    loss.backward()
    assert_identical((tree.map(lambda p: p.grad, leaves), new), expected)
    assert not state["up"].input.initialized


# Each is `F.linear(x, w)` for x of (16, 32) and w of (48, 32), with b of (48,) added if it is used.
PRODUCTS = {
    "linear": lambda x, w, b: F.linear(input=x, weight=w, bias=b) - b,
    "linear with a scalar bias": lambda x, w, b: F.linear(x, w, b[0]) - b[0],
    "@": lambda x, w, b: x @ w.T,
    "weight first": lambda x, w, b: (w @ x.T).T,
    "weight first, batched": lambda x, w, b: (w @ x.view(2, 8, 32).mT).mT.reshape(16, 48),
    "matmul": lambda x, w, b: torch.matmul(x, other=w.mT),
    "linalg": lambda x, w, b: torch.linalg.matmul(x, w.permute(1, 0)),
    "method": lambda x, w, b: x.matmul(w.transpose(0, 1).contiguous()),
    "mm": lambda x, w, b: torch.mm(x, w.t()),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.T) - b,
    "scaled addmm": lambda x, w, b: (b.addmm(x, w.T, beta=3, alpha=2) - 3 * b) / 2,
    "addmm that ignores NaN": lambda x, w, b: torch.addmm(b * torch.nan, x, w.T, beta=0),
    "converted": lambda x, w, b: x @ w.double().to(x.dtype).type_as(x).T,
    "reshaped": lambda x, w, b: x @ w.flatten().view(48, 32).T,
    "einsum": lambda x, w, b: torch.einsum("ti,oi->to", x, w),
    "einsum, implicit": lambda x, w, b: torch.einsum("ai, bi", [x, w]),
    "einsum, weight first": lambda x, w, b: torch.einsum("oi,...i->o...", w, x.view(2, 8, 32)).flatten(1).T,
    "einsum to heads": lambda x, w, b: torch.einsum("it,hki->tkh", x.T, w.view(4, 12, 32)).mT.flatten(1),
    "einsum from heads": lambda x, w, b: torch.einsum("thk,okh->to", x.view(16, 4, 8), w.view(48, 4, 8).mT),
    "einsum, sublists": lambda x, w, b: torch.einsum(x, [0, 1], w, [2, 1], [0, 2]),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_each_product_is_a_float8_layer(device, product):
    x, w, b, g = (torch.randn(shape).to(device) for shape in [(16, 32), (48, 32), (48,), (16, 48)])
    torch.testing.assert_close(PRODUCTS[product](x, w, b), x @ w.T, rtol=1e-4, atol=1e-4)
    f, state = started(lambda p, x: PRODUCTS[product](x, p["w"], b), {"w": w}, x)
    y, pullback, _ = torch.func.vjp(lambda x, w: f({"w": w}, state, x), x, w, has_aux=True)
    assert list(state) == ["w"] and type(y) is torch.Tensor
    assert_same_products([y, *pullback(g)], list(oracles.float8_layer(x, w, g, Recipe())[:3]))


def test_a_vector_on_either_side():
    v, w = torch.randn(32), torch.randn(32, 32)
    f, state = started(lambda w: (v @ w.T, w @ v), w)
    assert_identical(f(w, state)[0], (fp8func.linear(v, w, state[""])[0],) * 2)


def test_autocast(device):
    params, x = network(device)
    with torch.autocast(device, torch.bfloat16):
        f, state = started(plain, params, x)
        assert_identical(value_and_grad(f)(params, state, x), value_and_grad(threaded)(params, state, x))


@pytest.mark.parametrize(
    ("pick", "name"),
    [
        (lambda s: s[1][2], "s.1.2"),
        (lambda s: s[-1, -1, :, :], "s.1.2"),
        (lambda s: s.mT.float()[1, ...][1:][1].T, "s.1.2"),
        (lambda s: s.unbind()[1].select(0, 2), "s.1.2"),
        (lambda s: s.flatten(0, 1)[5], "s.5"),
    ],
)
def test_a_matrix_of_a_stack_is_named_by_its_index(pick, name):
    stack, x = torch.randn(2, 3, 16, 16), torch.randn(4, 16)
    f, state = started(lambda p: x @ pick(p["s"]).T, {"s": stack})
    assert list(state) == [name]
    y, expected = fp8func.linear(x, stack[1, 2], state[name])
    assert_identical(f({"s": stack}, state), (y, {name: expected}))


def test_every_other_use_sees_the_plain_tensor():
    w, x, ids = torch.randn(16, 16), torch.randn(4, 16), torch.tensor([3, 1])

    def others(p):
        w = p["w"]
        penalty = sum(leaf.square().sum() for leaf in tree.leaves(p) if isinstance(leaf, torch.Tensor))
        return w, w.T, F.embedding(ids, w), w[ids], w[2], penalty, torch.cat([w, w]), w @ w.T, x @ (2 * w), w.max(0)

    f, state = started(lambda p: (x @ p["w"], others(p)), {"w": w})
    actual = f({"w": w}, state)[0][1]
    assert_identical(actual, others({"w": w}))
    assert {type(leaf) for leaf in tree.leaves(actual)} == {torch.Tensor}


def test_a_weight_that_is_used_twice_has_one_state_with_the_larger_amaxes():
    w, x = torch.randn(16, 16), torch.randn(4, 16)
    f, state = started(lambda w: (8 * x @ w).sum() + 4 * (x @ w.T).sum(), w)
    (_, new), _ = value_and_grad(f)(w, state)
    assert list(new) == [""]
    assert [new[""].input.amax_history[0], new[""].grad_output.amax_history[0]] == [8 * x.abs().max(), 4]


def test_one_tensor_at_two_paths_has_one_state():
    w, x = torch.randn(16, 16), torch.randn(4, 16)

    def by_hand(p, state):
        h, state = fp8func.linear(x, p["a"], state["a"])
        y, state = fp8func.linear(h, p["b"], state)
        return y.sum(), {"a": state}

    params = {"a": w, "b": w}
    f, state = started(lambda p: (x @ p["a"].T @ p["b"].T).sum(), params, rules="dynamic")
    assert list(state) == ["a"]
    assert_identical(value_and_grad(f)(params, state), value_and_grad(by_hand)(params, state))


def test_the_first_rule_that_matches_wins():
    params, x = network()
    f, state = started(plain, params, x, rules={"up": None, "gate": "rowwise", "[gus]*": Recipe.dynamic()})
    dynamic = Recipe.dynamic()
    assert {name: s.recipe for name, s in state.items()} == {
        "gate": Recipe.rowwise(),
        "stack.0": dynamic,
        "stack.1": dynamic,
    }
    exact = fp8func.init_state(Recipe.dynamic(high_precision=("output", "grad_input", "grad_weight")))
    assert_within(f(params, state, x)[0], threaded(params, state | {"up": exact, "down": exact}, x)[0], 1e-6)


@dataclasses.dataclass
class KnownToTorch:
    w: torch.Tensor


@optree.dataclasses.dataclass(namespace="test_transform")
class KnownToOptree:
    w: torch.Tensor


torch.export.register_dataclass(KnownToTorch)
Pair = collections.namedtuple("Pair", "first second")


def test_params_may_be_any_pytree():
    a, b, x = torch.randn(3, 16, 16)
    params = {"blocks": [Pair(KnownToTorch(a), None), KnownToOptree(b)]}
    f, state = started(lambda p, x: remat(lambda p, x: x @ p[0].first.w @ p[1].w)(p["blocks"], x).sum(), params, x)
    assert list(state) == ["blocks.0.0.w", "blocks.1.w"]
    (_, new), grads = value_and_grad(f)(params, state, x)
    assert new["blocks.1.w"].weight.amax_history[0] == b.bfloat16().abs().max()
    assert error(grads["blocks"][0].first.w, grad(lambda a: (x @ a @ b).sum())(a)) < 0.1


def test_a_module_through_torchs_functional_call():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)), torch.randn(4, 16)
    params = dict(model.named_parameters())
    f, state = started(lambda p, x: torch.func.functional_call(model, p, (x,)), params, x)
    assert list(state) == ["0.weight", "2.weight"]
    assert_identical(f(params, state, x)[0], fp8func.convert(model)(x))


def test_aux_and_keywords():
    params, x = network()
    f = transform(lambda p, *, params, state: (plain(p, params), {"state": state, "w": p["up"]}))
    state = f.init(params, params=x, state="mine")
    ((loss, aux), new), grads = value_and_grad(f, has_aux=True)(params, state, params=x, state="mine")
    assert_identical(((loss, new), grads), value_and_grad(threaded)(params, state, x))
    assert aux["state"] == "mine" and torch.equal(aux["w"], params["up"])
    with pytest.raises(TypeError, match="has_aux=True"):
        value_and_grad(f)(params, state, params=x, state="mine")


def test_vmap_outside(device):
    params, x = network(device)
    f, state = started(plain, params, x[0])
    members, states = (
        tree.map(lambda p: torch.stack([p, 2 * p]), params),
        tree.map(lambda t: torch.stack([t, t]), state),
    )
    for dims, args in [((None, None, 0), (params, state, x)), ((0, 0, None), (members, states, x))]:
        assert_identical(vmap(value_and_grad(f), dims)(*args), vmap(value_and_grad(threaded), dims)(*args))


@pytest.mark.parametrize("inner", [block, remat(block)], ids=["plain", "remat"])
def test_vmap_inside_records_the_largest_amax_of_each_outer_member(inner):
    params, x = network()
    xs = torch.stack([x, 4 * x])
    f, state = started(lambda p, x: plain(p, x, vmap(vmap(inner, (None, 0)), (None, 1), 1)), params, x)
    (_, new), grads = vmap(value_and_grad(f), (None, None, 0))(params, state, xs)
    assert torch.equal(new["up"].input.amax_history[:, 0], xs.abs().amax((1, 2, 3)))
    assert new["up"].grad_output.initialized.all()
    # The scales are powers of two, so a row's own scale changes only what underflows.
    assert_within(grads, vmap(value_and_grad(threaded), (None, None, 0))(params, state, xs)[1], 0.01)


def test_grad_inside():
    w, x = torch.randn(2, 16, 16)
    f, state = started(lambda w: grad(lambda x: (x @ w.T).sum())(x), w)
    expected = grad(lambda x: (lambda y, state: (y.sum(), state))(*fp8func.linear(x, w, state[""])), has_aux=True)(x)
    assert_identical(f(w, state), (expected[0], {"": expected[1]}))


@pytest.mark.parametrize("where", ["inside", "outside", "nested"])
def test_remat_changes_nothing(device, where):
    params, x = network(device)

    def fn(p, x):
        return plain(p, x, remat(block))

    f = {"inside": transform(fn), "outside": remat(transform(plain)), "nested": transform(remat(fn))}[where]
    state = transform(fn).init(params, x)
    assert_same_step(value_and_grad(f)(params, state, x), value_and_grad(threaded)(params, state, x))


def counting_casts(counts):
    """A backend that counts each graph's casts of a matrix of 40 tokens by 32, which only inputs are."""

    def count(graph, inputs):
        graph.graph.eliminate_dead_code()
        graph.recompile()
        casts = graph.graph.find_nodes(op="call_function", target=torch.ops.fp8func.cast.default)
        counts.append(sum(node.args[1].meta["val"].shape == (40, 32) and "e4m3" in node.args[0] for node in casts))
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=count, bw_compiler=lambda graph, inputs: make_boxed_func(graph))


@pytest.mark.parametrize("whole", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["step", "loss"])
def test_compiled_products_share_their_inputs_cast_until_it_changes(device, whole):
    params = {name: torch.randn(48, 32).to(device) for name in "qkv"}
    x, counts = torch.randn(2, 20, 32).to(device), []

    def fn(p, x):
        q, k = x @ p["q"].T, torch.einsum("bti,oi->bto", x, p["k"])
        x = x.clone()
        first = F.linear(x, p["v"].detach())
        return (q * k + first * F.linear(x.mul_(3), p["v"].detach())).mean()

    f, state = started(fn, params, x)
    options = {"fullgraph": True, "backend": counting_casts(counts)}
    step = torch.compile(value_and_grad(f), **options) if whole else value_and_grad(torch.compile(f, **options))
    actual = step(params, state, x)
    assert_same_step(actual, value_and_grad(f)(params, state, x))
    assert counts == [3]
    assert actual[0][1]["q"].input.scale.data_ptr() != actual[0][1]["k"].input.scale.data_ptr()


def test_a_compiled_step_with_remat_and_a_loop_over_a_stack(device):
    params, x = network(device)
    f, state = started(remat(plain), params, x)

    def step(f, state):
        (loss, state), grads = value_and_grad(f)(params, state, x)
        return loss, fp8func.update_state(state), grads

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            actual = compiled(f, state)
        assert_same_step(actual, step(threaded, state))
        state = actual[1]


@pytest.mark.slow
@pytest.mark.parametrize("inner", [block, vmap(block, (None, 0)), remat(block)], ids=["plain", "vmap", "remat"])
def test_inductor_with_dynamic_sizes(device, inner):
    params, x = network(device)
    f, state = started(lambda p, x: plain(p, x, inner), params, x)
    compiled = torch.compile(value_and_grad(f), fullgraph=True, dynamic=True)
    for batch in (x, torch.cat([x, x], 1)):
        assert_within(*[as_floats(g(params, state, batch)) for g in (compiled, value_and_grad(f))], 0.05)


@pytest.mark.gpu
def test_a_cuda_graph_replays_a_step():
    params, x = network("cuda")
    f, state = started(plain, params, x)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        value_and_grad(f)(params, state, x)
    with torch.cuda.graph(graph, stream=stream):
        result = value_and_grad(f)(params, state, x)
    x.mul_(100)
    graph.replay()
    assert_identical(result, value_and_grad(threaded)(params, state, x))


@pytest.mark.gpu
@pytest.mark.slow
def test_the_compilers_cuda_graphs():
    params, x = network("cuda")
    f, state = started(plain, params, x)
    step = torch.compile(value_and_grad(f), fullgraph=True, mode="reduce-overhead")
    for factor in (1, 2, 4, 8):
        assert_within(step(params, state, factor * x)[1], value_and_grad(threaded)(params, state, factor * x)[1], 0.05)


def test_state_dict_and_diagnose_fn():
    params, x = network()
    f, fresh = started(plain, params, x)
    state = value_and_grad(f)(params, fresh, x)[0][1]
    saved = fp8func.state_dict(state)
    assert saved["stack.1.input.amax_history"][0] > 0
    assert_identical(fp8func.load_state_dict(fresh, saved), state)
    ours, theirs = (fp8func.diagnostics.diagnose_fn(g, params, state, x, recipes="delayed") for g in (f, threaded))
    assert len(ours.rows) == 5 and str(ours.rows) == str(theirs.rows)


def test_scan_over_a_stack_says_what_to_do():
    params, x = network()
    f = transform(lambda p, x: scan(lambda h, w: (h @ w, h.sum()), x, p["stack"])[0], {"stack": "delayed"})
    with pytest.raises(NotImplementedError, match=r"'stack'.*scan.*loop"):
        f.init(params, x)


def test_a_body_of_cond_may_close_over_a_weight():
    w, x = torch.randn(16, 16), torch.randn(16, 16)
    f, state = started(lambda w, x: torch.cond(x.sum() > -1e9, lambda x: x @ w.T, lambda x: x * 2, (x,)), w, x)
    assert_identical(f(w, state, x)[0], fp8func.linear(x, w, state[""])[0])


@pytest.mark.parametrize("on_meta", [True, False])
def test_init_computes_nothing(on_meta):
    """No machine could hold these activations."""
    w = torch.empty(2**20, 2**20, device="meta") if on_meta else torch.zeros(1).expand(2**20, 2**20)
    x, before = torch.zeros(1).expand(2**20, 2**20), torch.get_rng_state()
    state = transform(lambda p, x: F.dropout(x + torch.arange(2**20)) @ p["w"]).init({"w": w}, x)
    assert list(state) == ["w"] and state["w"].input.scale.device == w.device
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_table_that_the_function_keeps_is_real_after_init(where):
    table = functools.cache(lambda width: torch.ones(width, width).tril_())
    w, x = torch.randn(2, 16, 16)
    f, state = started(lambda w, x: (x * table(16)) @ w.T, w.to(where), x.to(where))
    state = tree.map(lambda t: torch.zeros_like(t, device="cpu"), state)
    assert_identical(f(w, state, x)[0], fp8func.linear(x.tril(), w, state[""])[0])


def test_init_gives_values_to_a_function_that_needs_them():
    w, x = torch.randn(2, 16, 16)
    before = torch.get_rng_state()
    assert list(transform(lambda p, x: F.dropout(x)[x[:, 0] > 0] @ p["w"]).init({"w": w}, x)) == ["w"]
    assert torch.equal(before, torch.get_rng_state())


def test_init_says_which_weights_meet_no_product_and_why():
    params = {name: torch.randn(4, 4) for name in ("used", "table", "idle", "scaled", "a", "b")}
    params |= {name: torch.randn(4, 4, 4) for name in ("heads", "batched", "mapped")}
    x = torch.randn(4, 4)

    def fn(p):
        x @ p["used"], F.embedding(torch.tensor([0]), p["table"]), x @ (2 * p["scaled"]), p["a"] @ p["b"]
        torch.einsum("hi,hoi->ho", x, p["heads"]), x @ p["batched"], vmap(torch.matmul)(x, p["mapped"])

    with pytest.warns(UserWarning, match="rule None") as caught:
        assert list(transform(fn).init(params)) == ["used"]
    reasons = dict(line.strip().split(": ", 1) for line in str(caught[0].message).splitlines()[1:])
    expected = {"table": "embedding", "idle": "does not use", "scaled": "mul", "a": "by a weight", "b": "by a weight"}
    expected |= {"heads": "batch axis", "batched": "3 axes", "mapped": "vmap"}
    assert reasons.keys() == expected.keys()
    assert all(word in reasons[name] for name, word in expected.items()), reasons


def test_bad_input():
    params, x = network()
    f, state = started(plain, params, x)
    for call, kind, message in [
        (lambda: transform(None), TypeError, "function"),
        (lambda: transform(plain, ["up"]), TypeError, "dict from patterns"),
        (lambda: transform(plain, {"up": "fast"}), ValueError, "unknown preset"),
        (lambda: transform(plain, {"blocks.*": None}).init(params, x), ValueError, "'blocks.*matches no weight.*'up'"),
        (lambda: transform(plain, {"bias": "delayed"}).init(params, x), ValueError, "two axes"),
        (lambda: f.init({"a.b": x, "a": {"b": x}}), ValueError, "both called 'a.b'"),
        (lambda: f(params, x), TypeError, "init"),
        (lambda: f(params, {}, x), ValueError, "'gate'.*no entry.*init"),
        (lambda: f(params, state | {"other": state["up"]}, x), ValueError, "'other'"),
        (lambda: f(params, state | {"up": x}, x), TypeError, "'up'"),
        (lambda: transform(lambda p: f(p, state, x)).init(params), TypeError, "enclosing transform"),
    ]:
        with pytest.raises(kind, match=message):
            call()
