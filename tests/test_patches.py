"""When torch's compiler is patched. Each case needs a process in which nothing else has run."""

import pickle
import subprocess
import sys

import pytest

import fp8func

PRELUDE = """
import pickle, sys
import torch
from torch import nn
from torch._dynamo.variables import higher_order_ops
from torch._functorch import partitioners

def partitioner():
    return partitioners.get_default_op_list

def control_flow():
    return higher_order_ops.find_mismatched_vars, higher_order_ops.trace_hop_function

def wrapped(function):
    return [cell.cell_contents for cell in function.__closure__]

torch_partitioner, torch_control_flow = partitioner(), control_flow()
import fp8func
"""

MODULES = """
model = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
fp8func.fuse(fp8func.convert(model))
optimizer = torch.optim.SGD(model.parameters())
fp8func.update_after_step(model, optimizer)
for _ in range(2):
    model(torch.randn(4, 16)).sum().backward()
    optimizer.step()
model.load_state_dict(model.state_dict())
assert (partitioner(), control_flow()) == (torch_partitioner, torch_control_flow)

for tokens in (4, 8):
    torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)(torch.randn(tokens, 16))
assert wrapped(partitioner()) == [torch_partitioner]
assert all(operator.overloadpacket in partitioner()().compute_intensive_ops for operator in fp8func.GEMM_OPS)
assert control_flow() == torch_control_flow
"""

COND = """
def branch(x, state):
    return x + state.input.scale

@torch.compile(backend="eager", fullgraph=True)
def choose(x, state):
    return torch.cond(x.sum() > 0, branch, lambda x, state: -branch(x, state), (x, state))

assert choose(torch.ones(2), state).tolist() == [1, 1]
patched = control_flow()
assert torch_control_flow[0] in wrapped(patched[0])

state = fp8func.init_state()
w = torch.ones(2, 2, requires_grad=True)
fp8func.linear(w, w, state)[0].sum().backward()
assert (partitioner(), control_flow()) == (torch_partitioner, patched)
"""


def assert_passes(program, given=b""):
    result = subprocess.run([sys.executable, "-c", PRELUDE + program], input=given, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_modules_patch_nothing_until_they_are_compiled_and_then_once():
    assert_passes(MODULES)


@pytest.mark.parametrize(
    "source",
    [
        "fp8func.init_state()",
        "torch.compile(lambda x: (x + 1, fp8func.init_state()), backend='eager', fullgraph=True)(torch.ones(1))[1]",
        "fp8func.get_state(fp8func.Linear(2, 2))['']",
        "pickle.load(sys.stdin.buffer)",
        "fp8func.LinearState(*[fp8func.ScaleState(torch.zeros(16), torch.zeros(()), torch.tensor(False))"
        " for _ in range(3)], fp8func.Recipe())",
    ],
    ids=["init_state", "compiled", "get_state", "pickle", "by hand"],
)
def test_a_first_state_can_enter_cond_before_any_layer_is_traced(source):
    assert_passes(f"state = {source}\n{COND}", pickle.dumps(fp8func.init_state()))
