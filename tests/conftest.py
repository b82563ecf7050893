import os
import sys

import hypothesis
import pytest
import torch

import fp8func
from fp8func import tracing
from fp8func.cli.bench.harness import restoring_tf32
from fp8func.ops.casts import reference as cast_reference
from fp8func.ops.gemm import reference as gemm_reference

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

# Process groups in the tests and the manual stay on loopback.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU with float8 tensor cores")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def reference_needs_memory():
    """Hold the reference path to what the kernels need, so that the CPU finds tensors with no memory too."""

    def checked(function):
        def run(*args):
            for leaf in fp8func.tree.leaves(args):
                assert not isinstance(leaf, torch.Tensor) or leaf.data_ptr() or not leaf.numel()
            return function(*args)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cast_reference, "cast", checked(cast_reference.cast))
        patch.setattr(gemm_reference, "matmul", checked(gemm_reference.matmul))
        yield


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    with restoring_tf32():
        yield
    torch.compiler.reset()
    tracing.forget()  # a test may have patched what its plans were traced from
    if state := sys.modules.get("accelerate.state"):  # every Trainer and Accelerator leaves its settings there
        state.AcceleratorState._reset_state(reset_partial_state=True)
