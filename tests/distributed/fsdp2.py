"""FSDP2. The reference for float8 all-gather is the same run with weights gathered in high precision."""

import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import fp8func
from fp8func import Delayed, Recipe, Static, tracing
from fp8func.distributed import float8_all_gather, fsdp
from fp8func.distributed.tensors import GatheredWeight, ShardedWeight
from fp8func.nn import update
from fp8func.ops import support
from fp8func.ops.casts import operators
from tests.distributed.common import (
    WIDTH,
    Collectives,
    assert_same_on_all_ranks,
    batch,
    build,
    from_all_ranks,
    loss_of,
    mesh_of,
    shard,
    train,
    whole,
)
from tests.distributed.launch import case
from tests.fusion.models import stages
from tests.helpers import assert_identical, error

RECIPES = {
    "delayed": {"recipe": Recipe()},
    "dynamic": {"recipe": Recipe.dynamic()},
    "static": {"recipe": Recipe(weight=Static(amax=0.15))},
    "classic": {"recipe": Recipe(weight=Delayed(guard=False, margin=0, power_of_two=False))},
}
UNEVEN = (37, 1)  # one row leaves every rank but the first with an empty shard


def assert_parity(run, modes=("float8", "precompute")):
    """`run(gather)` gives the same bits in each mode, and really took its weights from a float8 gather."""
    expected = run(None)
    for mode in modes:
        hook = ShardedWeight.fsdp_post_all_gather
        with mock.patch.object(ShardedWeight, "fsdp_post_all_gather", autospec=True, side_effect=hook) as spy:
            assert_identical(run(mode), expected)
        assert spy.call_count
    return expected


@case(1, 2, slow=(4,), **RECIPES)
def gather_parity(device, recipe):
    mesh = mesh_of(device)
    result = assert_parity(lambda mode: train(shard(build(device, recipe, (64, *UNEVEN)), mesh, mode), device, mesh))
    assert_same_on_all_ranks(result["state"])


@case(
    1, 2,
    float32={"master": torch.float32, "dtype": None},
    bf16={"master": torch.bfloat16, "dtype": torch.bfloat16},
    fp16={"master": torch.float32, "dtype": torch.float16},
    fp16_master={"master": torch.float16, "dtype": torch.float16},
)  # fmt: skip
def precomputed_scales_are_the_layers_own(device, master, dtype):
    mesh, recipe = mesh_of(device), Recipe.dynamic()
    model = build(device, recipe, UNEVEN).to(master)
    with torch.no_grad():
        model[0].up.weight[-1, :2] = torch.tensor([torch.nan, torch.inf])
    expected = [
        fp8func.quantize(layer.weight.to(dtype or master).bfloat16(), recipe.weight)
        for block in model
        for layer in (block.up, block.down)
    ]
    fp8func.update_model(shard(model, mesh, "precompute", dtype), group=mesh)
    with Collectives() as seen:
        for block in model:
            block.unshard()
    assert not seen.all_reduce
    weights = [layer.weight for block in model for layer in (block.up, block.down)]
    for weight, cast in zip(weights, expected, strict=True):
        assert_identical((weight.fp8_data.float(), weight.fp8_scale), (cast.data.float(), cast.scale))


@case(1, 2)
def fsdp2_matches_one_process(device):
    """With the same data on every rank, the mean gradient is each rank's own."""
    mesh, plain = mesh_of(device), build(device, hidden=UNEVEN)
    model = shard(copy.deepcopy(plain), mesh, "precompute", None)
    results = [
        train(each, device, group, optimizer=torch.optim.SGD(each.parameters(), 0.125), autocast=True, rank=0)
        for each, group in ((model, mesh), (plain, None))
    ]
    assert_identical(*results)


@case(1, 4)
def gather_parity_under_hsdp(device):
    mesh = mesh_of(device, "replicate", "shard")
    assert_parity(lambda mode: train(shard(build(device, hidden=UNEVEN), mesh, mode), device, mesh, range(2)))


@case(1, 2)
def gather_parity_from_the_meta_device(device):
    def run(mode):
        with torch.device("meta"):
            model = build("meta", hidden=UNEVEN)
        shard(model, mesh, mode).to_empty(device=device)
        for parameter, values in zip(model.parameters(), build(device, hidden=UNEVEN).parameters(), strict=True):
            with torch.no_grad():
                parameter.copy_(torch.distributed.tensor.distribute_tensor(values, mesh, [Shard(0)]))
        return train(model, device, mesh)

    mesh = mesh_of(device)
    assert_identical(assert_parity(run), train(shard(build(device, hidden=UNEVEN), mesh), device, mesh))


@case(1, 2)
def gather_parity_with_checkpointing_and_accumulation(device):
    def run(mode, recompute=True):
        model = build(device)
        for block in model:
            block.recompute = recompute
        optimizer = torch.optim.AdamW(shard(model, mesh, mode).parameters(), lr=0.02, fused=True)
        return train(model, device, mesh, optimizer=optimizer, micro=2)

    mesh = mesh_of(device)
    assert_identical(assert_parity(run), run(None, False))


@case(1, 2, kept={"reshard_after_forward": False}, columns={"shard_placement_fn": lambda p: Shard(p.ndim - 1)})
def gather_parity_with_options(device, **options):
    def run(mode):
        model = build(device)
        model[1].up.weight.requires_grad_(False)
        optimizer = torch.optim.AdamW(shard(model, mesh, mode, **options).parameters(), lr=0.02, foreach=True)
        return train(model, device, mesh, optimizer=optimizer)

    mesh = mesh_of(device)
    assert_parity(run)


def compiled_run(device, mode, backend):
    model = build(device)
    for block in model if backend else ():
        block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
    return train(shard(model, mesh_of(device), mode), device, mesh_of(device), autocast=True)


@case(1, 2)
def fsdp2_with_autocast_and_compiled_blocks(device):
    expected = assert_parity(lambda mode: compiled_run(device, mode, "aot_eager"), ("precompute",))
    assert_identical(expected, compiled_run(device, None, None))
    assert all(layer.grad_output.initialized for layer in expected["state"])


@case(slow=(2,), dynamic=RECIPES["dynamic"], static=RECIPES["static"])
def gather_parity_with_module_compile(device, recipe):
    def run(mode):
        model = build(device, recipe, (37,))
        model[0].recompute = True
        model[0].compile(backend="aot_eager")
        return train(shard(model, mesh_of(device), mode), device, mesh_of(device))

    assert_parity(run, ("float8",))


@case(slow=(2,))
def gather_parity_under_inductor(device):
    assert_parity(lambda mode: compiled_run(device, mode, "inductor"), ("precompute",))


@case(1, 2, rowwise={"recipe": "rowwise"}, blockwise={"recipe": "blockwise"}, mxfp8={"recipe": "mxfp8"})
def other_granularities_are_reported_and_right(device, recipe):
    plain = build(device, recipe)
    with pytest.warns(UserWarning, match=f"(?s)high precision.*0.up: .*{recipe}.*1.down"):
        model = shard(copy.deepcopy(plain), mesh_of(device), "precompute", None)
    results = [
        train(each, device, None, range(2), torch.optim.SGD(each.parameters(), 0.125), autocast=True, rank=0)
        for each in (model, plain)
    ]
    assert_identical(*results)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH)
        self.first, self.second, self.head = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.second.weight, self.head.weight = self.first.weight, self.table.weight

    def forward(self, x):
        return self.head(self.second(self.first(self.table(x.argmax(-1)))))


@case(1, 2)
def tied_weights_stay_tied(device):
    def run(mode):
        torch.manual_seed(0)
        model = fp8func.convert(Tied().to(device))
        if mode:
            with pytest.warns(UserWarning, match="precision:\n  head: its weight is tied to Embedding"):
                float8_all_gather(model, precompute=mode == "precompute")
        result = train(fully_shard(model, mesh=mesh), device, mesh)
        assert model.second.weight is model.first.weight and model.head.weight is model.table.weight
        return result

    mesh = mesh_of(device)
    assert_parity(run)


def fused_model(device):
    torch.manual_seed(0)
    norms = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
    mlp = fp8func.SwiGLUMLP(nn.Linear(WIDTH, 64, False), nn.Linear(32, WIDTH), norms[1])
    return fp8func.convert(nn.Sequential(fp8func.RMSNormLinear(norms[0], nn.Linear(WIDTH, WIDTH)), mlp).to(device))


@case(1, 2)
def fused_modules_stay_fused(device):
    def run(mode):
        with stages() as counts:
            result = train(shard(fused_model(device), mesh, mode), device, mesh)
        assert counts == {"norm+1": 3, "norm+silu": 3}
        return result

    mesh = mesh_of(device)
    assert_parity(run)


def bare(device, recipe=None):
    torch.manual_seed(0)
    return fp8func.convert(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False) for _ in range(3))).to(device), recipe)


def collectives_of_a_step(model, device, group):
    with Collectives() as seen:
        loss_of(model(batch(device, 0))).backward()
        fp8func.update_model(model, group=group)
    return seen


@case(2)
def bytes_on_the_wire_halve(device):
    mesh = mesh_of(device)
    bf16, float8 = (collectives_of_a_step(shard(bare(device), mesh, m), device, mesh) for m in (None, "float8"))
    assert bf16.all_gather == [WIDTH * WIDTH * 2 // mesh.size()] * 6
    assert float8.all_gather == [WIDTH * WIDTH // mesh.size()] * 6


@case(1, 2)
def all_reduces_per_step(device):
    def counts(mode, recipe=None):
        model = shard(bare(device, recipe), mesh, mode)
        steps = [collectives_of_a_step(model, device, mesh) for _ in range(2)]
        model.load_state_dict(model.state_dict())
        steps += [collectives_of_a_step(model, device, mesh) for _ in range(2)]
        return [len(seen.all_reduce) for seen in steps]

    mesh = mesh_of(device)
    assert counts(None) == [1] * 4
    assert counts("float8") == [7] * 4
    assert counts("precompute") == counts("precompute", "dynamic") == [7, 1, 7, 1]
    assert counts("precompute", Recipe.dynamic(weight=Static(amax=1.0))) == [0] * 4


def held_by(node):
    """What the layers up to this node keep for the backward pass without showing it to autograd."""
    held = list(node.pending.held) if hasattr(node, "pending") else []
    return held + [tensor for before, _ in node.next_functions if before is not None for tensor in held_by(before)]


@case(1, 2)
def no_gathered_weight_is_held_until_backward(device):
    model, seen, saved = shard(bare(device), mesh_of(device), "float8"), [], []
    for layer in model:
        layer.register_forward_pre_hook(lambda module, _: seen.append(module.weight))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = loss_of(model(batch(device, 0)))
    assert [type(weight) for weight in seen] == [GatheredWeight] * 3
    assert [weight.fp8_data.untyped_storage().nbytes() for weight in seen] == [0] * 3
    square = [tensor for tensor in saved + held_by(loss.grad_fn) if tensor.shape == (WIDTH, WIDTH)]
    assert square and not any(tensor.untyped_storage().nbytes() for tensor in square)
    loss.backward()


@case(1, 2)
def the_hook_is_pure(device):
    mesh = mesh_of(device)
    model = shard(bare(device), mesh, "precompute")
    collectives_of_a_step(model, device, mesh)
    layer, state = model[0], fp8func.get_state(model)
    before = [{key: id(value) for key, value in vars(each).items()} for each in (layer, layer.fp8_gather)]
    wrapper, policy = layer.weight.to_local(), torch.distributed.fsdp.MixedPrecisionPolicy()
    first, second = (wrapper.fsdp_pre_all_gather(mesh, layer.weight.shape, None, layer, policy) for _ in range(2))
    assert_identical((first[0], first[1][2:]), (second[0], second[1][2:]))
    assert before == [{key: id(value) for key, value in vars(each).items()} for each in (layer, layer.fp8_gather)]
    assert_identical(state, fp8func.get_state(model))
    assert [name for name in vars(wrapper) if not name.startswith("_")] == ["fp8_shard"]
    assert not torch.overrides.has_torch_function((wrapper,))


@case(2)
def ranks_with_different_states_share_one_scale(device):
    plain = bare(device)
    model = shard(copy.deepcopy(plain), mesh_of(device), "float8", None)
    for layer in model:  # both are within the guard's range
        layer.fp8_weight_scale.fill_(2.0 ** (dist.get_rank() - 10))
        layer.fp8_weight_initialized.fill_(True)
    outputs = from_all_ranks(model(batch(device, 0, 0)).detach())
    assert_identical(*outputs)
    assert error(outputs[0].to(device), fp8func.revert(plain)(batch(device, 0, 0))) < 0.1


@case(1, 2, guarded=RECIPES["delayed"], classic=RECIPES["classic"])
def shards_that_miss_alone_get_the_whole_weights_scale(device, recipe):
    """Each half of a weight in turn fits the prediction, overflows it, or is far below it."""
    mesh, plain = mesh_of(device), bare(device, recipe)[:1]
    loss_of(plain(batch(device, 0, 0))).backward()
    fp8func.update_model(plain)
    (state,) = fp8func.get_state(plain).values()
    for factors in itertools.product((1.0, 1e3, 1e-9), repeat=2):
        model = copy.deepcopy(plain)
        model[0].weight.data *= torch.tensor(factors, device=device).repeat_interleave(WIDTH // 2)[:, None]
        expected = fp8func.quantize_weight(model[0].weight, state)[0].rows
        amax = model[0].weight.detach().bfloat16().abs().max().float()
        shard(model, mesh, "float8", None)[0].unshard()
        weight = model[0].weight
        assert_identical((weight.fp8_data, weight.fp8_scale, weight.fp8_amax), (*expected, amax))


@case(1, 2, float8={"mode": "float8"}, precompute={"mode": "precompute"})
def a_sharded_step_runs_on_the_plans_that_it_has(device, mode):
    model = shard(fused_model(device), mesh := mesh_of(device), mode)
    train(model, device, mesh, range(2))
    with (
        mock.patch.object(tracing.plans, "Trace", side_effect=AssertionError("a new plan")),
        mock.patch.object(operators.CastCall, "layouts", side_effect=AssertionError("a cast outside a plan")),
        mock.patch.object(operators.CastCall, "run", side_effect=AssertionError("a cast outside a plan")),
        mock.patch.object(fsdp.ShardGroup, "receive", lambda *_: None),  # its one cast serves all the layers
    ):
        loss_of(model(batch(device, 2))).backward()
        fp8func.update_model(model, group=mesh)


@case(1, 2, gather={"captured": fsdp}, update={"captured": update})
def a_cuda_graph_holds_no_precomputed_scale(device, captured):
    """A replay runs no Python, so the gather must measure the weights as they are then. The capture is pretended."""
    model = shard(bare(device)[:1], mesh := mesh_of(device), "precompute")
    fp8func.update_model(model, group=mesh)
    with mock.patch.object(captured, "is_capturing", lambda: True), mock.patch.object(update, "_captured", []):
        fp8func.update_model(model, group=mesh)
        model[0].weight.detach().mul_(64)
        expected = whole(model[0].weight)
        model[0].unshard()
    assert error(model[0].weight.fp8_data.float() * model[0].weight.fp8_scale, expected) < 0.04


@case(1, 2, float8={"mode": "float8"}, precompute={"mode": "precompute"})
def each_gather_brings_the_scale_of_its_own_bytes(device, mode):
    model = shard(bare(device)[:1], mesh := mesh_of(device), mode)
    for factor in (1.0, 64.0, 1.0, 2.0**-40):
        model[0].weight.detach().mul_(factor)
        fp8func.update_model(model, group=mesh)
        expected = whole(model[0].weight)
        for _ in range(2):
            model[0].unshard()
            assert error(model[0].weight.fp8_data.float() * model[0].weight.fp8_scale, expected) < 0.04
            model[0].reshard()


@case(1, 2)
def validation_changes_nothing(device):
    def run(validate):
        model = shard(build(device), mesh, "precompute")
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        train(model, device, mesh, range(1), optimizer)
        for mode in (torch.no_grad, torch.inference_mode) if validate else ():
            with mode():
                model(batch(device, 9) * 100)
        return train(model, device, mesh, range(1, 3), optimizer)

    mesh = mesh_of(device)
    assert_identical(run(True), run(False))


@case(1, 2)
def edited_weights_are_right_after_an_update(device):
    def run(mode):
        model = shard(bare(device), mesh, mode)
        collectives_of_a_step(model, device, mesh)
        with torch.no_grad():
            model[0].weight.mul_(1000)
        fp8func.update_model(model, group=mesh)
        return model(batch(device, 1)).detach(), whole(model[0].weight)

    mesh = mesh_of(device)
    assert_parity(run)


@case(1, 2)
def misuse_is_named(device):
    mesh = mesh_of(device)
    model = shard(build(device), mesh, "precompute")
    with pytest.raises(ValueError, match="pass group=mesh"):
        fp8func.update_model(model)
    with pytest.raises(ValueError, match="pass group=mesh"):
        fp8func.update_after_step(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="before FSDP2's fully_shard"):
        float8_all_gather(model)
    with pytest.raises(TypeError, match="call the module that fully_shard got"):
        model[0].up(batch(device, 0))
    if mesh.size() > 1:
        with pytest.raises(ValueError, match="must include every rank"):
            fp8func.update_model(model, group=dist.new_subgroups(1)[0])
    model[0].unshard()
    with pytest.raises(RuntimeError, match="only its own layer can use"):
        model[0].up.weight.sum()
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="converted again"):
        shard(fp8func.convert(float8_all_gather(bare(device)), "rowwise"), mesh)(batch(device, 0))


@case(1, 2, **{name: RECIPES[name] for name in ("delayed", "dynamic")})
def gathers_round_a_weight_as_its_layer_does(device, recipe):
    """A float32 copy of bfloat16 values, barely moved, with float32's largest value on the last rank."""
    mesh = mesh_of(device)
    for mode, dtype in itertools.product(("float8", "precompute"), (None, torch.float16)):
        model = bare(device, recipe).bfloat16().float()
        with torch.no_grad():
            model[0].weight.add_(1e-5)
            model[1].weight[-1, -1] = torch.finfo(dtype or torch.float32).max
        state = fp8func.init_state(recipe, device=device)
        expected = [fp8func.quantize_weight(layer.weight.to(dtype), state)[0].rows for layer in model]
        fp8func.update_model(shard(model, mesh, mode, dtype), group=mesh)
        for layer, cast in zip(model, expected, strict=True):
            layer.unshard()
            assert_identical((layer.weight.fp8_data, layer.weight.fp8_scale), (cast.data, cast.scale))
            assert cast.data.float().isfinite().all()


@case(2)
def a_model_can_be_converted_again_after_its_gathers_were_reverted(device):
    mesh = mesh_of(device)
    again = fp8func.convert(fp8func.revert(float8_all_gather(build(device, "dynamic"))))
    assert_identical(*(train(shard(model, mesh, "float8"), device, mesh) for model in (again, build(device))))


@case(1, 2)
def junk_that_differs_by_rank_leaves_shards_one_scale(device):
    mesh, plain, x = mesh_of(device), fp8func.revert(bare(device)), batch(device, 0, 0)
    for mode in ("float8", "precompute"):
        model = shard(bare(device), mesh, mode, None)
        for layer, junk in zip(model, ([torch.nan, 0.3], [0.25, 0.6], [-1.0, torch.inf]), strict=True):
            layer.fp8_weight_amax_history.fill_(junk[dist.get_rank()])
            layer.fp8_weight_scale.fill_(junk[dist.get_rank()] / 448)
            layer.fp8_weight_initialized.fill_(True)
        for _ in range(3):
            fp8func.update_model(model, group=mesh)
            y = model(x)
            assert error(y, plain(x)) < 0.1
            loss_of(y).backward()


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.always(x) if dist.get_rank() else self.sometimes(self.always(x))


@case(2)
def a_weight_that_some_ranks_do_not_use(device):
    def run(mode):
        torch.manual_seed(0)
        model = shard(fp8func.convert(nn.Sequential(Sometimes()).to(device)), mesh, mode)
        model.set_reduce_scatter_unused_params(True)
        result = train(model, device, mesh)
        return result["losses"], result["weights"]

    mesh = mesh_of(device)
    if hasattr(torch.distributed.fsdp.FSDPModule, "set_reduce_scatter_unused_params"):  # later than torch 2.11
        assert_parity(run)


@case(1)
def offloaded_shards_are_measured_without_a_warning(device):
    def run(mode):
        offload = torch.distributed.fsdp.CPUOffloadPolicy(pin_memory=device == "cuda")
        return train(shard(build(device), mesh, mode, offload_policy=offload), device, mesh)["losses"]

    mesh = mesh_of(device)
    support.is_native.cache_clear()
    support._warn_once.cache_clear()
    with warnings.catch_warnings():
        if device == "cuda":
            warnings.filterwarnings("error", "fp8func is emulating")
        assert_parity(run)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 101)

    def forward(self, x):
        target, head = x.argmax(-1), self.head
        state = fp8func.init_state(head.recipe, device=x.device)
        return fp8func.linear_cross_entropy(x, head.weight, target, state, bias=head.bias, reduction="none")[0]


@case(1, 2)
def the_loss_takes_a_gathered_weight(device):
    torch.manual_seed(0)
    plain, x = fp8func.convert(WithLoss().to(device)), batch(device, 0, 0)
    plain(x).sum().backward()
    for mode in (None, "float8"):
        model = copy.deepcopy(plain)
        model.zero_grad()
        model = fully_shard(
            float8_all_gather(model) if mode else model, mesh=mesh_of(device), reshard_after_forward=True
        )
        losses = model(x)
        losses.sum().backward()
        assert error(losses, plain(x)) < 0.01 and error(whole(model.head.weight.grad), plain.head.weight.grad) < 0.03
    with pytest.raises(NotImplementedError, match="no DTensor"):
        model.forward(x)
