"""Compiled code runs a stage's passes as two operators, which must give the bits of their parts."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fp8func
from fp8func import Recipe, tracing
from fp8func.ops import library
from fp8func.runtime import compiled, literals
from fp8func.runtime.packing import Place
from tests.functional.layer import ORDINARY, Calls, assert_within
from tests.helpers import assert_identical, randn


def block(device="cpu", recipe=None):
    mlp = fp8func.SwiGLUMLP(nn.Linear(64, 192, False), nn.Linear(96, 64), nn.RMSNorm(64))
    return fp8func.convert(nn.Sequential(mlp, nn.Linear(64, 48)).to(device, torch.bfloat16), recipe)


def train(model, forward, inputs):
    results = []
    for x in inputs:
        y = forward(x := x.detach().requires_grad_())
        y.backward(y)
        results.append((y, x.grad, [parameter.grad for parameter in model.parameters()]))
        model.zero_grad()
        fp8func.update_model(model)
    return results, fp8func.get_state(model)


def recording(function, **options):
    backend = AotEagerAndRecordGraphs()
    return torch.compile(function, backend=backend, fullgraph=True, **options), backend


def operators(graphs):
    """The names of ours, in the only graph."""
    (graph,) = graphs
    return [name.split(".")[1] for node in graph.graph.nodes if (name := str(node.target)).startswith("fp8func.")]


def forward_operators(function):
    function, backend = recording(function)
    function(randn(32, 64, device="cpu"))
    return operators(backend.fw_graphs)


@pytest.mark.parametrize("recipe, whole", [("delayed", 2), ("rowwise", 1)])  # a plain rowwise input may be shared
def test_modules(device, recipe, whole):
    model, inputs = block(device, recipe), [randn(3, 11, 64, device=device) * f for f in (1, 1, 1000, 1e-3)]
    twin = copy.deepcopy(model)
    with Calls():
        expected = train(twin, twin, inputs)
    forward, backend = recording(model)
    assert_identical(train(model, forward, inputs), expected)
    assert operators(backend.fw_graphs).count("forward") == whole
    assert operators(backend.bw_graphs).count("backward") == 2 and "matmul" not in operators(backend.bw_graphs)


def test_functions_renew_their_states(device):
    def forward(p, states):
        (q, k), first = fp8func.rms_norm_linear(p["x"], p["gain"], (p["q"], p["k"]), states[0])
        w, second = fp8func.quantize_weight(p["o"], states[1])
        y, second = fp8func.linear(q * k, w, second)
        return y.float().square().sum(), (first, second)

    def run(forward):
        torch.manual_seed(0)
        shapes = {"x": (32, 64), "gain": (64,), "q": (48, 64), "k": (48, 64), "o": (16, 48)}
        q, k, o = (fp8func.init_state(device=device) for _ in range(3))
        states, results, step = ((q, k), o), [], fp8func.value_and_grad(forward)
        for factor in (1, 1, 1000):
            results.append(step({name: randn(*s, device=device) * factor for name, s in shapes.items()}, states))
            states = fp8func.update_state(results[-1][0][1])
        return results

    traced, backend = recording(forward)
    assert_identical(run(traced), run(forward))
    assert operators(backend.fw_graphs).count("forward") == 2


def test_one_graph_and_its_plans_serve_every_token_count(device):
    model = fp8func.Linear(64, 48, True, device, torch.bfloat16)
    twin, (forward, backend) = copy.deepcopy(model), recording(model, dynamic=True)
    passes, plans = (compiled._forward_pass, compiled._backward_pass), []
    for counts in [(37, 21), (45, 53)]:  # torch runs a graph's first call under a mode, which gets a plan of its own
        inputs = [randn(tokens, 64, device=device) for tokens in counts]
        assert_identical(train(model, forward, inputs), train(twin, twin, inputs))
        plans.append(
            {key[0]: [plan.run for plan in own] for key, own in tracing.plans.cache.items() if key[0] in passes}
        )
    assert len(backend.fw_graphs) == 1 and plans[0] == plans[1] and all(all(plans[0][each]) for each in passes)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_layers_on_one_input_add_their_gradients_on_every_call(backend):
    device = "cuda" if backend == "inductor" else "cpu"
    ws, state = tuple(randn(rows, 64, device=device) for rows in (64, 32, 32)), (fp8func.init_state(device=device),) * 3
    layers = torch.compile(lambda x: fp8func.linear(x, ws, state)[0], fullgraph=True, backend=backend)
    for _ in range(3):
        x, grads = randn(48, 64, device=device).requires_grad_(), [randn(48, len(w), device=device) for w in ws]
        got, eager = (torch.autograd.grad(ys, x, grads) for ys in (layers(x), fp8func.linear(x, ws, state)[0]))
        assert_identical(got, eager)
        assert_within(got, torch.cat(grads, 1).float() @ torch.cat(ws).float(), ORDINARY)


def test_torch_s_checks_of_an_operator_and_its_flops():
    """The schema says that results are new tensors, and the fake function gives the compiler their layouts."""
    calls = []

    class Noting(Calls):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (compiled._forward, compiled._backward):
                calls.append((func, (args[0], [tensor.detach().clone() for tensor in args[1]])))
            return func(*args, **(kwargs or {}))

    def backend(graph, inputs):
        def run(*args):
            with Noting():
                return graph(*args)

        return make_boxed_func(run)

    model, x = block(), randn(7, 64, device="cpu")
    train(model, torch.compile(model, backend=aot_autograd(fw_compiler=backend), fullgraph=True), [x])
    with FlopCounterMode(display=False) as counter:
        for operator, (text, tensors) in calls:
            before, results = [tensor.clone() for tensor in tensors], operator(text, tensors)
            assert_identical(tensors, before)
            assert not {t.untyped_storage().data_ptr() for t in tensors} & {t.data_ptr() for t in results}
    assert counter.get_total_flops() == 3 * 2 * 7 * (64 * 192 + 96 * 64 + 64 * 48)
    for operator, arguments in calls:
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


def test_without_gradients_there_is_one_operator_for_each_stage():
    with torch.no_grad():
        assert forward_operators(block().eval()) == ["forward"] * 2


def test_a_checkpoint_s_policy_still_sees_each_gemm():
    model = block()
    found = forward_operators(lambda x: checkpoint(model, x, use_reentrant=False))
    assert found.count("matmul") == 3 and "forward" not in found


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs torch 2.14")
def test_a_region_s_memory_budget_sees_each_gemm():
    model = block()

    def forward(x):
        with torch.autograd.graph.region_activation_memory_budget(0.5):
            return model(x)

    assert forward_operators(forward).count("matmul") == 3


def test_the_compiler_merges_the_casts_of_a_weight_that_comes_again():
    found = forward_operators(nn.Sequential(*[fp8func.Linear(64, 64, False, dtype=torch.bfloat16)] * 4))
    assert [found.count(name) for name in ("forward", "matmul", "cast")] == [1, 3, 3 + 1]


def test_an_operator_s_text_can_stand_in_a_c_string():
    tree = ((Recipe().key, torch.bfloat16), [1e-6, None, Place(3)])
    text = library.as_text(literals.untyped(tree))
    assert not {'"', "\\"} & set(text)
    assert repr(literals.typed(library.from_text(text))) == repr(tree)


def test_every_operator_is_called_through_torch_s_dispatcher():
    model = fp8func.Linear(64, 48, dtype=torch.bfloat16)
    for forward in (model, recording(model)[0]):
        train(model, forward, [randn(8, 64, device="cpu")] * 3)
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fp8func::")]
    assert {"fp8func::forward", "fp8func::backward", "fp8func::matmul", "fp8func::cast"} <= set(names)
    for name in names:
        packet = getattr(torch.ops.fp8func, name.removeprefix("fp8func::"))
        assert type(packet._op) is type(packet.default._op) is type(torch.ops.aten.add.Tensor._op), name
