"""A tiny model, a training loop, and a record of collectives."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fp8func
from fp8func.distributed import float8_all_gather
from tests.helpers import assert_identical

WIDTH = 32


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down, self.recompute = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH), False

    def branch(self, x):
        return self.down(self.up(x).relu())

    def forward(self, x):
        return x + (checkpoint(self.branch, x, use_reentrant=False) if self.recompute else self.branch(x))


def build(device, recipe=None, hidden=(64, 64), seed=0):
    torch.manual_seed(seed)
    return fp8func.convert(nn.Sequential(*map(Block, hidden)).to(device), recipe)


@functools.cache
def mesh_of(device, *axes):
    """All ranks, on one axis or on two named ones."""
    size = dist.get_world_size()
    inner = min(size, 2)
    return init_device_mesh(device, (size // inner, inner) if axes else (size,), mesh_dim_names=axes or None)


def shard(model, mesh, gather=None, dtype=torch.bfloat16, **options):
    """FSDP2 on each child and on the root. `gather` is None, "float8" or "precompute"."""
    if gather:
        float8_all_gather(model, precompute=gather == "precompute")
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype), **options)
    return model


def batch(device, step, rank=None):
    """Each rank's data have a magnitude of their own, so that amaxes differ."""
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(100 * step + rank)
    return (torch.randn(2, 8, WIDTH, generator=generator) * (1 + rank)).to(device)


def loss_of(y):
    return y.float().square().mean()


def whole(tensor):
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):  # NCCL cannot gather a shard that is offloaded to the CPU
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.clone()


def train(model, device, group, steps=range(3), optimizer=None, micro=1, autocast=False, rank=None):
    """The losses, and the final weights and float8 state."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.02)
    losses = []
    with fp8func.update_after_step(model, optimizer, group=group):
        for step in steps:
            for part in range(micro):
                with torch.autocast(device, torch.bfloat16, autocast):
                    loss = loss_of(model(batch(device, step * micro + part, rank)))
                loss.backward()
                losses.append(loss.detach())
            optimizer.step()
            optimizer.zero_grad()
    assert torch.stack(losses).isfinite().all()
    weights = [whole(tensor) for name, tensor in model.state_dict().items() if "fp8_" not in name]
    return {"losses": losses, "weights": weights, "state": list(fp8func.get_state(model).values())}


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, fp8func.tree.map(lambda tensor: tensor.cpu(), value))
    return values


def assert_same_on_all_ranks(value):
    first, *others = from_all_ranks(value)
    for other in others:
        assert_identical(first, other)


class Collectives(TorchDispatchMode):
    """The bytes that this rank contributes to each collective, as the dispatcher sees them."""

    def __init__(self):
        super().__init__()
        self.all_reduce, self.all_gather, self.other = [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.name()
        if "c10d" in func.namespace and not ("wait" in name or "wrap" in name):
            kind = name.replace("_", "")
            log = self.all_reduce if "allreduce" in kind else self.all_gather if "allgather" in kind else self.other
            log.append(min(leaf.nbytes for leaf in fp8func.tree.leaves(args) if torch.is_tensor(leaf)))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def silence():
    with Collectives() as seen:
        yield
    assert not (seen.all_reduce or seen.all_gather or seen.other)
