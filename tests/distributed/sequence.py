"""Sequences gathered as float8. The reference is torch's own styles, which gather first and cast afterwards."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func import Delayed, Recipe, Static
from fp8func import distributed as ours
from tests.distributed.common import WIDTH, batch, loss_of, mesh_of, shard, whole
from tests.distributed.launch import case
from tests.fusion import models
from tests.helpers import assert_identical, error

CLASSIC = Delayed(guard=False, margin=0, power_of_two=False)
RECIPES = {
    "delayed": {"recipe": Recipe()},
    "dynamic": {"recipe": Recipe.dynamic()},
    "static": {"recipe": Recipe(input=Static(amax=8.0), grad_output=Static(amax=0.01))},
    "classic": {"recipe": Recipe(input=CLASSIC, grad_output=CLASSIC)},
}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64, False), nn.Linear(64, WIDTH, False)

    def forward(self, x):
        return self.down(self.gate(x).relu() * self.up(x))


class Peeking(Gated):
    def forward(self, x):
        return self.down(self.gate(x).relu() * self.up(x) * x.mean())


def split(device, styles, recipe=None, mesh=None, block=Gated):
    """Two layers that share a gather, then one with a gather of its own."""
    torch.manual_seed(0)
    pair = nn.Sequential(nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH))
    model = fp8func.convert(nn.Sequential(block(), pair).to(device), recipe)
    plan = {
        "0": styles.PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True
        ),
        "0.gate": styles.ColwiseParallel(),
        "0.up": styles.ColwiseParallel(),
        "0.down": styles.RowwiseParallel(output_layouts=Shard(1)),
        "1.0": styles.ColwiseParallel(input_layouts=Shard(-2)),
        "1.1": styles.RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallel.parallelize_module(model, mesh or mesh_of(device), plan)


def steps(model, device, call=None, factors=(1.0, 1.0, 1.0), group=None):
    """Outputs, gradients and states. The last rank's data are multiplied by a factor, and the length changes."""
    results = []
    for step, factor in enumerate(factors):
        factor = factor if dist.get_rank() == dist.get_world_size() - 1 else 1.0
        x = (batch(device, step)[:, : 8 - 3 * (step % 2)] * factor).requires_grad_()
        y = (call or model)(x)
        loss_of(y).backward()
        fp8func.update_model(model, group=group or mesh_of(device))
        grads = [whole(p.grad) for p in model.parameters() if p.requires_grad]
        results.append((y.detach() + 0, x.grad + 0, grads, list(fp8func.get_state(model).values())))
        model.zero_grad()
    return results


def assert_alike(actual, expected):
    """Equal casts leave only the order of a sum to differ. A cast with another scale would be off by 0.03."""
    for got, wanted in zip(*map(fp8func.tree.leaves, (actual, expected)), strict=True):
        assert torch.equal(got, wanted) or error(got, wanted) < 2e-3


@case(1, 2, slow=(4,), **RECIPES)
def float8_sequences_match_torchs_styles(device, recipe):
    """From the third step on, one rank alone misses its predictions."""
    factors = (1.0, 1.0, 300.0, 1e-9)
    assert_alike(*(steps(split(device, styles, recipe), device, factors=factors) for styles in (ours, parallel)))


class Traffic(TorchDispatchMode):
    """As `Collectives`, but it also sees those inside a DTensor's operators."""

    def __init__(self):
        super().__init__()
        self.bytes = {"all_gather_into_tensor": [], "all_reduce": [], "reduce_scatter_tensor": []}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = func.name().partition("::")[2]
        if "c10d" in func.namespace and not ("wait" in name or "wrap" in name):
            self.bytes[name].append(args[0].nbytes)
        return func(*args, **(kwargs or {}))


@case(2)
def a_sequence_travels_in_half_the_bytes(device):
    def traffic(styles, recipe=None):
        model = split(device, styles, recipe).bfloat16()
        with Traffic() as seen:
            loss_of(model(x)).backward()
        return list(seen.bytes.values())

    x = batch(device, 0)[:, :5].bfloat16().requires_grad_()
    scatters = [2 * x.nbytes] * 4
    assert traffic(parallel)[0] == [x.nbytes] * 4
    assert traffic(ours) == traffic(ours, "dynamic") == [[x.nbytes // 2] * 4, [4] * 4, scatters]
    assert traffic(ours, **RECIPES["static"]) == [[x.nbytes // 2] * 4, [], scatters]


@case(1, 2, compiled={"how": "aot_eager"}, checkpointed={"how": "checkpoint"}, frozen={"how": "frozen"})
def float8_sequences(device, how):
    def run(styles):
        model, call = split(device, styles), None
        if how == "frozen":
            for layer in (model[0].gate, model[1][1]):
                layer.requires_grad_(False)
        elif how == "checkpoint":
            call = lambda x: checkpoint(model, x, use_reentrant=False)  # noqa: E731
        elif styles is ours:
            call = torch.compile(model, backend=how, fullgraph=True)
        return steps(model, device, call, (1.0,) if how == "aot_eager" else (1.0, 300.0))

    assert_alike(run(ours), run(parallel))


@case(1, 2)
def float8_sequences_without_a_backward_pass(device):
    """Under autocast. A frozen model in training mode records its amaxes at once, and evaluation records none."""

    def run(styles):
        model, results = split(device, styles).requires_grad_(False), []
        for is_training in (True, False):
            with torch.autocast(device, torch.bfloat16), torch.no_grad():
                results.append(model.train(is_training)[0](batch(device, is_training)) + 0)
            fp8func.update_model(model, group=mesh_of(device))
            results.append(fp8func.get_state(model)["0.up"].input.amax_history)
        return results

    actual = run(ours)
    assert_alike(actual, run(parallel))
    assert actual[0].dtype == torch.bfloat16 and actual[-1].count_nonzero() == 1


@case(slow=(2,))
def float8_sequences_under_inductor(device):
    model = split(device, ours)
    assert_alike(steps(model, device, torch.compile(model, fullgraph=True)), steps(split(device, parallel), device))


@case(slow=(2,))
def float8_sequences_in_a_compiled_checkpoint(device):
    model = split(device, ours)
    call = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager", fullgraph=True)
    assert_alike(steps(model, device, call, (1.0,)), steps(split(device, parallel), device, factors=(1.0,)))


@case(2)
def ranks_with_junk_share_a_sequences_scale(device):
    model, expected = split(device, ours), steps(split(device, parallel), device, factors=(1.0,))
    for name, buffer in model.named_buffers():
        if name.endswith(("_scale", "_initialized")):
            buffer.to_local().fill_([torch.nan, 2.0**-20][dist.get_rank()] if name.endswith("_scale") else True)
    for got, wanted in zip(steps(model, device, factors=(1.0,))[0][:2], expected[0], strict=False):
        assert error(got, wanted) < 0.05


@case(
    1, 2,
    rowwise={"reason": "input has rowwise scales", "recipe": "rowwise"},
    exact={"reason": "high_precision", "recipe": Recipe(high_precision=("grad_weight",))},
    peeking={"reason": "may read the input of Peeking", "block": Peeking},
)  # fmt: skip
def a_sequence_in_high_precision_is_reported_and_right(device, reason, **options):
    with pytest.warns(UserWarning, match=f"gathered in high precision.*{reason}"):
        actual = steps(split(device, ours, **options), device, factors=(1.0,))
    assert_alike(actual, steps(split(device, parallel, **options), device, factors=(1.0,)))


@case(1, 2)
def the_styles_are_torchs_for_other_layers(device):
    results = []
    for styles in (ours, parallel):
        x, model = batch(device, 0).requires_grad_(), fp8func.revert(split(device, styles))
        loss_of(y := model(x)).backward()
        results.append((y.detach() + 0, x.grad + 0, [whole(p.grad) for p in model.parameters()]))
    assert_identical(*results)


@case(1, 4)
def float8_sequences_under_fsdp2(device):
    def run(styles, gather):
        model = shard(split(device, styles, mesh=mesh["tp"]), mesh["dp"], gather, None)
        return steps(model, device, factors=(1.0, 1.0), group=mesh)

    mesh = mesh_of(device, "dp", "tp")
    assert_alike(run(ours, "precompute"), run(parallel, None))


@case(2)
def float8_sequences_in_a_fused_llama_layer(device):
    def run(styles):
        layer = copy.deepcopy(model.model.layers[0])
        plan = {f"self_attn.{name}_proj": styles.ColwiseParallel() for name in "qkv"}
        plan |= {f"mlp.{name}_proj": styles.ColwiseParallel() for name in ("gate", "up")}
        plan |= {name: styles.RowwiseParallel(output_layouts=Shard(1)) for name in ("*.o_proj", "*.down_proj")}
        plan["mlp"] = styles.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        plan["self_attn"] = styles.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        )
        parallel.parallelize_module(layer, mesh_of(device), plan)
        with Traffic() as seen, warnings.catch_warnings():
            warnings.filterwarnings("error", "a sharded sequence")
            loss_of(y := layer(x, position_embeddings=tables)).backward()
        return (y.detach() + 0, whole(layer.self_attn.v_proj.weight.grad)), seen.bytes["all_gather_into_tensor"]

    model = fp8func.fuse(fp8func.convert(models.build("llama", num_key_value_heads=2).to(device)))
    x = torch.randn(2, 4, 2, model.config.hidden_size, device=device)[:, :, dist.get_rank()].requires_grad_()
    tables = model.model.rotary_emb(x, torch.arange(8, device=device)[None])
    (actual, sent), (expected, before) = run(ours), run(parallel)
    assert_alike(actual, expected)
    assert (sent, before) == ([x.numel()] * 4, [x.nbytes] * 4)


@case(1, 2)
def linear_takes_dtensors(device):
    """The reference is `linear` on whole tensors."""

    def loss_fn(params, states, x):
        gate, up, down, bias = params
        (a, b), first = fp8func.linear(x, (gate, up), states[:2])
        y, last = fp8func.linear(a * b, down, states[2], bias=bias)
        return loss_of(y.full_tensor() if isinstance(y, DTensor) else y), [*first, last]

    mesh, states = mesh_of(device), [fp8func.init_state(device=device)] * 3
    params = [torch.randn(shape, device=device) for shape in ((48, WIDTH), (48, WIDTH), (WIDTH, 48), (WIDTH,))]
    placements = Shard(0), Shard(0), Shard(1), Replicate()
    pieces = [distribute_tensor(each, mesh, [at]).requires_grad_() for each, at in zip(params, placements, strict=True)]
    x = batch(device, 0, 0)
    (wanted, after), grads = fp8func.value_and_grad(loss_fn)(params, states, x)
    for placement, gathers in ((Replicate(), []), (Shard(1), [x.numel() // mesh.size()])):
        given = distribute_tensor(x, mesh, [placement])
        with Traffic() as seen:
            loss_fn(pieces, states, given)
        assert seen.bytes["all_gather_into_tensor"] == gathers
        (loss, own), own_grads = fp8func.value_and_grad(loss_fn)(pieces, states, given)
        assert error(loss, wanted) < 0.01 and max(map(error, map(whole, own_grads), grads)) < 0.01
        assert_alike(fp8func.update_state(own, group=mesh), fp8func.update_state(after))
    with pytest.raises(TypeError, match="input must be one"):
        fp8func.linear(x, pieces[0], states[0])
    with pytest.raises(TypeError, match="all must be"):
        fp8func.linear(given, (pieces[0], params[1]), states[:2])
    if mesh.size() > 1:
        with pytest.warns(UserWarning, match="no multiple of the number of ranks"):
            y = fp8func.linear(distribute_tensor(x[:, :7], mesh, [Shard(1)]), pieces[0], states[0])[0]
        assert error(whole(y), fp8func.linear(x[:, :7], params[0], states[0])[0]) < 0.01


@case(2)
def linear_takes_a_bias_of_any_placement(device):
    """The reference is `linear` on whole tensors."""

    def placed(tensor, placement):
        if placement.is_partial():
            return DTensor.from_local(tensor / mesh.size(), mesh, [placement]).requires_grad_()
        return distribute_tensor(tensor, mesh, [placement]).requires_grad_()

    def outcome(x, w, bias):
        y = fp8func.linear(x, w, fp8func.init_state(device=device), bias=bias)[0]
        y = y.full_tensor() if isinstance(y, DTensor) else y
        return [y, *map(whole, torch.autograd.grad(y, (x, w, bias), g))]

    mesh, g = mesh_of(device), batch(device, 1, 0)
    tensors = batch(device, 0, 0), torch.randn(WIDTH, WIDTH, device=device), torch.randn(WIDTH, device=device)
    expected = outcome(*[tensor.clone().requires_grad_() for tensor in tensors])
    for placements in (
        (Shard(1), Shard(0), Replicate()),
        (Shard(1), Replicate(), Shard(0)),
        (Replicate(), Replicate(), Partial()),
        (Replicate(), Shard(1), Shard(0)),
    ):
        assert max(map(error, outcome(*map(placed, tensors, placements)), expected)) < 0.01


@case(2)
def a_dtensor_elsewhere_is_refused(device):
    x, w = batch(device, 0, 0), torch.randn(WIDTH, WIDTH, device=device)
    state = fp8func.init_state(device=device)
    split_x, split_w, split_bias = (distribute_tensor(each, mesh_of(device), [Shard(0)]) for each in (x, w, w[0]))
    with pytest.raises(TypeError, match="the input is a DTensor"):
        fp8func.Linear(WIDTH, WIDTH, device=device)(split_x)
    with pytest.raises(TypeError, match="a weight is a DTensor"):
        fp8func.rms_norm_linear(x, None, split_w, state)
    with pytest.raises(TypeError, match="a bias is a DTensor"):
        fp8func.linear(x, w, state, bias=split_bias)
    with pytest.raises(NotImplementedError, match="quantize_weight takes no DTensor"):
        fp8func.quantize_weight(split_w, state)
    with pytest.raises(NotImplementedError, match="a DTensor cannot be quantized"):
        fp8func.fake_quantize(split_w, fp8func.Dynamic())


@case(2)
def fused_functions_take_dtensors_in_high_precision(device):
    torch.manual_seed(0)
    state = fp8func.init_state(Recipe(high_precision=("output", "grad_input", "grad_weight")), device=device)
    shapes = (8, WIDTH), (WIDTH,), (WIDTH, WIDTH), (2 * WIDTH, WIDTH), (WIDTH, WIDTH)
    plain = [torch.randn(shape).div(4).to(device).requires_grad_() for shape in shapes]
    placements = [Shard(0), *[Replicate()] * 4]
    split = [distribute_tensor(each, mesh_of(device), [at]) for each, at in zip(plain, placements, strict=True)]

    def by_fp8func(x, gain, w, gate_up, down):
        return fp8func.swiglu_mlp(
            fp8func.rms_norm_linear(x, gain, w, state, eps=1e-5)[0], gate_up, down, (state, state)
        )[0]

    def by_torch(x, gain, w, gate_up, down):
        gate, up = (nn.functional.rms_norm(x, (WIDTH,), gain, 1e-5) @ w.T @ gate_up.T).chunk(2, -1)
        return (nn.functional.silu(gate) * up) @ down.T

    def outcome(function, leaves):
        y = function(*leaves)
        return y, *torch.autograd.grad(y.square().sum(), leaves)

    for function in (by_fp8func, torch.compile(by_fp8func, fullgraph=True, backend="aot_eager")):
        for got, wanted in zip(outcome(function, split), outcome(by_torch, plain), strict=True):
            assert error(got.full_tensor(), wanted) < 1e-5


@case(2)
def sequences_travel_as_float8_after_revert_and_convert(device):
    model = fp8func.convert(fp8func.revert(split(device, ours)))
    x = batch(device, 0).requires_grad_()
    with Traffic() as seen:
        loss_of(model(x)).backward()
    assert seen.bytes["all_gather_into_tensor"] == [x.numel()] * 4


def with_doubling_hook(device, styles):
    def double(_, args):
        args[0].mul_(2)

    block = split(device, styles)[0]
    block.register_forward_pre_hook(double)
    return block


@case(2, no_grad={"mode": torch.no_grad}, inference={"mode": torch.inference_mode})
def a_hook_may_write_to_a_gathered_sequence(device, mode):
    blocks = [with_doubling_hook(device, styles) for styles in (ours, parallel)]
    with mode():
        assert_alike(*(block(batch(device, 0)) + 0 for block in blocks))


@case(slow=(2,))
def a_hook_may_write_to_a_gathered_sequence_when_compiled(device):
    actual, expected = (with_doubling_hook(device, styles) for styles in (ours, parallel))
    call = torch.compile(lambda x: actual(x + 0), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_alike(call(batch(device, 0)) + 0, expected(batch(device, 0)) + 0)
