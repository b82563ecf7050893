"""Every distributed case, on gloo ranks over loopback and on one and two NCCL ranks on one GPU."""

import pickle

import pytest
from filelock import FileLock

from tests.distributed.launch import CASES, Launch, names

# Ranks that share a GPU take turns on it, so the cases that only add a compiler or another library are apart.
CORE_MODULES = ("sync", "engines", "fsdp2", "tensor_parallel", "sequence", "functions")
EAGER = [name for name in names(2) if "compiled" not in name]
CORE = [name for name in EAGER if CASES[name][0].__module__.split(".")[-1] in CORE_MODULES]
# The device, the world's size, the cases, the marks, and how many worlds share the cases.
LAUNCHES = {
    "two_ranks": ("cpu", 2, names(2), (), 1),
    "four_ranks": ("cpu", 4, names(4), (), 1),
    "one_rank": ("cpu", 1, names(1), pytest.mark.slow, 1),
    "two_ranks_more": ("cpu", 2, names(2, slow=True), pytest.mark.slow, 1),
    "four_ranks_more": ("cpu", 4, names(4, slow=True), pytest.mark.slow, 1),
    "nccl": ("cuda", 1, names(1), pytest.mark.gpu, 4),
    "nccl_pair_core": ("cuda", 2, CORE, pytest.mark.gpu, 3),
    "nccl_pair_rest": ("cuda", 2, [name for name in names(2) if name not in CORE], pytest.mark.gpu, 4),
}


@pytest.fixture(scope="module")
def launched(request, tmp_path_factory):
    """Starts each launch when first asked, with those of its cases that were selected. xdist's workers share it."""
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base

    def get(launch):
        result = shared / f"{launch}.pickle"
        with FileLock(shared / f"{launch}.lock"):
            if not result.exists():
                cases = [params["name"] for params in selected if params["launch"] == launch]
                device, size, _, _, worlds = LAUNCHES[launch]
                result.write_bytes(pickle.dumps(Launch(tmp_path_factory.mktemp(launch), device, size, cases, worlds)))
        return pickle.loads(result.read_bytes())

    return get


@pytest.mark.parametrize(
    ("launch", "name"),
    [pytest.param(launch, name, marks=marks) for launch, (_, _, cases, marks, _) in LAUNCHES.items() for name in cases],
)
def test_case(launched, launch, name):
    launched(launch).check(name)
