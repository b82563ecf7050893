import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU with float8 tensor cores")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
