"""Frozen layers under DDP and both FSDPs. The reference is the same model, unwrapped."""

import copy
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func import Dynamic, Recipe, hf
from tests.distributed.common import WIDTH, Collectives, batch, build, loss_of, mesh_of, shard, whole
from tests.distributed.launch import case, folder
from tests.helpers import assert_identical
from tests.nn import frozen_files
from tests.nn.test_frozen_weight import WEIGHTS, frozen, frozen_llama

NARROW_BLOCKS = Recipe.blockwise(weight=Dynamic(granularity=(1, 128)))


def mixed(device, recipe, seed=0):
    """Uneven shards of every kind of weight, then an empty one, and then even ones that need no padding."""
    torch.manual_seed(seed)
    rest = nn.Sequential(nn.Linear(16, 1), nn.Linear(1, 128), nn.Linear(128, 256), nn.Linear(256, 16))
    model = fp8func.convert(nn.Sequential(frozen_files.Model(), rest), recipe, experts=True)
    return fp8func.to_inference(model if device == "meta" else model.to(device))


def passes(model, device, call=None, count=2, width=16, dtype=torch.float32):
    """The outputs and the inputs' gradients of a few steps."""
    results = []
    for step in range(count):
        x = batch(device, step)[0, :, :width].to(dtype).requires_grad_()
        y = (call or model)(x)
        loss_of(y).backward()
        fp8func.update_model(model, group=dist.group.WORLD)
        results.append((y.detach(), x.grad))
    return results


def saved(model):
    return {key: whole(tensor).cpu() for key, tensor in model.state_dict().items()}


@case(
    1, 2, slow=(4,),
    delayed={"recipe": "delayed"}, dynamic={"recipe": "dynamic"}, rowwise={"recipe": "rowwise"},
    blockwise={"recipe": "blockwise"}, narrow_blocks={"recipe": NARROW_BLOCKS}, mxfp8={"recipe": "mxfp8"},
)  # fmt: skip
def fsdp2_shards_frozen_weights(device, recipe):
    model, plain = shard(mixed(device, recipe), mesh_of(device)), mixed(device, recipe)
    assert_identical(saved(model), saved(plain))
    for name, parameter in plain.named_parameters():
        assert_identical(whole(model.get_parameter(name)), parameter.detach().clone())
    held = model[1][2].weight.to_local().fp8_bytes
    assert held.untyped_storage().nbytes() == 256 * 128 // dist.get_world_size()
    options = {"dtype": torch.bfloat16}
    assert_identical(passes(model, device, **options), passes(plain.bfloat16(), device, **options))


@case(2)
def fsdp2_gathers_frozen_bytes_and_frees_them(device):
    model = nn.Sequential(*(nn.Linear(WIDTH, rows, bias=False) for rows in (WIDTH, 6))).to(device)
    model, gathered = shard(fp8func.to_inference(fp8func.convert(model, "rowwise")), mesh_of(device)), []
    for layer in model:
        layer.register_forward_pre_hook(lambda layer, _: gathered.append(layer.weight))
    with Collectives() as seen:
        model(batch(device, 0))
    assert seen.all_gather == [WIDTH * WIDTH // 2, 6 * WIDTH // 2] and not seen.all_reduce
    assert not any(t.untyped_storage().nbytes() for weight in gathered for t in (weight.fp8_rows, weight.fp8_scales))


def by_columns(parameter):
    return Shard(1) if parameter.shape == (256, 128) else None


@case(1, 2, checkpoint={}, compiled={"backend": "aot_eager"}, offloaded={"offloaded": True}, columns={"by": by_columns})
def fsdp2_options_for_frozen_weights(device, backend=None, offloaded=False, by=None):
    model, plain = mixed(device, "delayed")[1], mixed(device, "delayed")[1]
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda")} if offloaded else {}
    if backend:
        model[2].compile(backend=backend)
    shard(model, mesh_of(device), dtype=None, shard_placement_fn=by, **options)

    def call(x):
        return checkpoint(model, x, use_reentrant=False)

    assert_identical(passes(model, device, call), passes(plain, device))
    assert_identical(saved(model), saved(plain))


@case(4)
def hsdp_with_frozen_weights(device):
    model = shard(mixed(device, "blockwise"), mesh_of(device, "copies", "shards"), dtype=None)
    plain = mixed(device, "blockwise")
    assert_identical((saved(model), passes(model, device)), (saved(plain), passes(plain, device)))


@case(1, 2)
def frozen_checkpoints_under_fsdp2(device):
    mesh, plain, path = mesh_of(device), mixed(device, "rowwise"), folder() / "frozen"
    dcp.save(get_model_state_dict(shard(mixed(device, "rowwise"), mesh)), checkpoint_id=path)
    with torch.device("meta"):
        models = [shard(mixed("meta", "rowwise"), mesh, dtype=None).to_empty(device=device)]
    models += [shard(mixed(device, "rowwise", seed), mesh, dtype=None) for seed in (1, 2)]
    models += [mixed(device, "rowwise", 3)]
    for model in (models[0], models[3]):
        dcp.load(tensors := get_model_state_dict(model), checkpoint_id=path)
        set_model_state_dict(model, tensors)
    biases = {key: tensor for key, tensor in models[0].state_dict().items() if key.endswith("bias")}
    models[1].load_state_dict(plain.state_dict() | biases)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(models[2], saved(plain) if dist.get_rank() == 0 else {}, options=options)
    wanted = saved(plain), passes(plain, device, count=1)
    for model in models:
        assert_identical((saved(model), passes(model, device, count=1)), wanted)


@case(1, 2)
def frozen_shards_load_by_assignment(device):
    with torch.device("meta"):
        model = shard(mixed("meta", "rowwise"), mesh_of(device), dtype=None)
    plain = mixed(device, "rowwise")
    model.load_state_dict(shard(mixed(device, "rowwise"), mesh_of(device)).state_dict(), assign=True)
    assert_identical(passes(model, device, count=1), passes(plain, device, count=1))


@case(1, 2, delayed={"recipe": "delayed"}, blockwise={"recipe": "blockwise"})
def a_merge_into_frozen_shards(device, recipe):
    base = fp8func.to_inference(build(device, recipe, hidden=(131,)))
    plain = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up", "down"]))
    for parameter in (p for p in plain.parameters() if p.requires_grad):  # whole numbers add up alike in any order
        parameter.data = torch.randint_like(parameter, -1, 2)
    model, before = copy.deepcopy(plain), saved(plain)
    fully_shard(model, mesh=mesh_of(device), reshard_after_forward=True)
    for action in ("merge_adapter", "unmerge_adapter"):
        for each in (model, plain):
            getattr(each, action)()
        assert_identical(saved(model), saved(plain))
        with torch.no_grad():
            assert_identical(model(batch(device, 0)), plain(batch(device, 0)))
    assert_identical(saved(model), before)
    with pytest.raises(ValueError, match="sharded"):
        fp8func.revert(model)
    model.unshard()
    with pytest.raises(RuntimeError, match="reshard"):
        model.base_model.model[0].up.weight.data += torch.ones(131, WIDTH, device=device)


@case(1, 2)
def save_quantized_from_frozen_shards(device):
    model, plain = frozen_llama().to(device), frozen_llama().to(device)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of(device))
    assert_identical(*(dict(hf.quantized_weights(each, scheme="channel")) for each in (model, plain)))


@case(1, 2, rowwise={"recipe": "rowwise"}, blockwise={"recipe": "blockwise"}, delayed={"recipe": "delayed"})
def ddp_sends_frozen_weights_once(device, recipe):
    model, plain = frozen(recipe, device, seed=dist.get_rank()), frozen(recipe, device)
    wrapped = DistributedDataParallel(model)
    assert_identical(*([each.get_parameter(name).clone() for name in WEIGHTS] for each in (model, plain)))
    assert_identical(passes(model, device, wrapped), passes(plain, device))
    with Collectives() as seen:
        passes(model, device, wrapped, count=1)
    assert sum(seen.other) <= sum(buffer.nbytes for buffer in model.buffers()) < 1500  # the weights have 10752 or more
    other = frozen(recipe, device, seed=7)
    set_model_state_dict(wrapped, get_model_state_dict(other))  # which must add DDP's prefix to each key
    assert_identical(saved(model), saved(other))


@case(2)
def ddp_sends_a_frozen_weight_that_has_a_bucket_to_itself(device):
    def make(seed):
        torch.manual_seed(seed)
        return fp8func.to_inference(fp8func.Linear(16, 16, bias=False, device=device, dtype=torch.bfloat16))

    layer = make(dist.get_rank())
    DistributedDataParallel(nn.Sequential(layer, nn.LayerNorm(16, device=device)))
    assert_identical(layer.weight.clone(), make(0).weight.clone())


@case(1, 2, original_parameters={"use_orig_params": True}, flat={"use_orig_params": False})
def fsdp1_leaves_frozen_weights_whole(device, **options):
    model, plain = (fp8func.to_inference(build(each, "blockwise")) for each in ("cpu", device))
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    precision = MixedPrecision(buffer_dtype=torch.bfloat16)
    model = FullyShardedDataParallel(model, device_id=place, mixed_precision=precision, **options)
    assert_identical(passes(model, device, width=WIDTH), passes(plain, device, width=WIDTH))
    assert_identical(saved(model), saved(plain))


@case(2, loaded={"is_empty": False}, on_meta={"is_empty": True})
def fsdp1_sends_frozen_weights_from_rank_0(device, is_empty):
    model, plain = (mixed(device, "rowwise", seed) for seed in (dist.get_rank(), 0))
    model = copy.deepcopy(model)
    if is_empty and dist.get_rank():  # FSDP1 will find the first part's biases on meta, but nothing in the second
        model[0].to("meta")
        for layer in model[1]:
            layer.weight = nn.Parameter(layer.weight.to("meta"), False)
    options = {"device_id": torch.empty(0, device=device).device, "sync_module_states": True}
    options["param_init_fn"] = lambda module: module.to_empty(device=device, recurse=False)
    with mock.patch("torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states"):  # for a GPU
        model[1] = FullyShardedDataParallel(model[1], **options)
        model = FullyShardedDataParallel(model, **options)
    assert_identical((saved(model), passes(model, device)), (saved(plain), passes(plain, device)))


@case(1, 2)
def frozen_shards_stay_frozen_when_all_parameters_are_switched_on(device):
    model, plain = shard(mixed(device, "rowwise"), mesh_of(device), dtype=None), mixed(device, "rowwise")
    with pytest.warns(UserWarning, match="stay frozen.*revert"):
        results = passes(model.requires_grad_(), device)
    assert_identical((results, saved(model)), (passes(plain, device), saved(plain)))
    for ours, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.requires_grad, ours.grad is None) == (wanted.requires_grad, wanted.grad is None)
