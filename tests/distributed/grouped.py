"""`GroupedLinear` on several ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import fp8func
from tests.distributed.common import WIDTH, batch, mesh_of, shard, whole
from tests.distributed.launch import case
from tests.helpers import assert_identical, error


@case(slow=(2,))
def grouped_linear_over_ranks(device):
    """Split by group, as in expert parallelism; and gathered by FSDP2."""

    def layer():
        torch.manual_seed(0)
        return fp8func.GroupedLinear(4, WIDTH, 48, device=device)

    def split(dim):
        def place(_, module, mesh):
            for name, parameter in list(module.named_parameters()):
                setattr(module, name, nn.Parameter(distribute_tensor(parameter, mesh, [Shard(dim)])))

        return distribute_module(layer(), mesh, place)

    mesh, x, plain = mesh_of(device), batch(device, 0, 0).flatten(0, 1), layer()
    offsets, own = torch.tensor([3, 8, 11, 16], device=device), slice(8 * mesh.get_rank(), 8 * mesh.get_rank() + 8)
    expected, parallel = plain(x, offsets), split(0)
    y = parallel(x[own], offsets[:2])
    for output in (y, expected):
        output.square().sum().backward()
    pairs = [(whole(p.grad), q.grad) for p, q in zip(parallel.parameters(), plain.parameters(), strict=True)]
    assert max(error(*pair) for pair in [(y, expected[own]), *pairs]) < 0.01
    with pytest.raises(NotImplementedError, match="only by group"):
        split(1)(x, offsets)
    gathered = shard(layer(), mesh, "float8", dtype=torch.float32)
    assert_identical(gathered(x, offsets), expected)
    assert fp8func.diagnostics.describe(gathered).rows[0]["gather"] == "float8"
