"""torch.distributed.checkpoint. The reference is the run that was never interrupted."""

import io

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fp8func
from tests.distributed.common import batch, build, mesh_of, shard, train, whole
from tests.distributed.fsdp2 import UNEVEN, collectives_of_a_step
from tests.distributed.launch import case, folder
from tests.distributed.tensor_parallel import split
from tests.helpers import assert_identical


def with_optimizer(model):
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)


def contents(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load(model, optimizer, path, **options):
    saved = contents(model, optimizer)
    dcp.load(saved, checkpoint_id=path, **options)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])


def assert_resumes(make, device, mesh, path, rank=None):
    """Returns what was saved. `make(seed)` builds the model."""
    model, optimizer = with_optimizer(make(0))
    saved = train(model, device, mesh, range(2), optimizer, rank=rank)
    dcp.save(contents(model, optimizer), checkpoint_id=path)
    resumed, its_optimizer = with_optimizer(make(1))
    load(resumed, its_optimizer, path)
    assert_identical(
        train(resumed, device, mesh, range(2, 4), its_optimizer, rank=rank),
        train(model, device, mesh, range(2, 4), optimizer, rank=rank),
    )
    return saved


@case(1, 2, 4)
def resume_and_reshard(device):
    mesh, path = mesh_of(device), folder() / "resume"
    saved = assert_resumes(
        lambda seed: shard(build(device, hidden=UNEVEN, seed=seed), mesh, "precompute"), device, mesh, path
    )
    assert not any(b"fp8func" in file.read_bytes().replace(bytes(path), b"") for file in path.iterdir())
    half = mesh_of(device, "replicate", "shard")["replicate"]
    plain, fewer = (build(device, hidden=UNEVEN, seed=2) for _ in range(2))
    load(*with_optimizer(plain), path, no_dist=True)
    load(*with_optimizer(shard(fewer, half, "float8")), path, process_group=half.get_group())
    for model in (plain, fewer):
        assert_identical([whole(parameter) for parameter in model.parameters()], saved["weights"])
        assert_identical(list(fp8func.get_state(model).values()), saved["state"])


@case(1, 4)
def resume_on_a_two_dimensional_mesh(device):
    def make(seed):
        return shard(split(build(device, hidden=(64,), seed=seed), mesh["tp"]), mesh["dp"], "precompute")

    mesh = mesh_of(device, "dp", "tp")
    assert_resumes(make, device, mesh, folder() / "mesh", mesh["dp"].get_local_rank())


@case(1, 2)
def no_wrapper_is_saved_and_assigning_keeps_float8(device):
    mesh = mesh_of(device)
    model, optimizer = with_optimizer(shard(build(device, hidden=UNEVEN), mesh, "precompute"))
    train(model, device, mesh, range(1), optimizer)
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    assert b"fp8func" not in file.getvalue()
    with torch.device("meta"):
        loaded = build("meta", hidden=UNEVEN)
    shard(loaded, mesh, "precompute").load_state_dict(
        {name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True
    )
    assert_identical(*(each(batch(device, 1)).detach() for each in (loaded, model)))
    sent = [collectives_of_a_step(each, device, dist.group.WORLD) for each in (loaded, model)]
    assert sent[0].all_gather == sent[1].all_gather
    assert len(sent[0].all_reduce) > len(sent[1].all_reduce) == 1
