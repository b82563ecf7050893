"""Every distributed case, on gloo ranks over loopback and under NCCL on one GPU."""

import pickle

import pytest
from filelock import FileLock

from tests.distributed.launch import Launch, names

LAUNCHES = {
    "two_ranks": ("cpu", 2, names(2), ()),
    "four_ranks": ("cpu", 4, names(4), ()),
    "one_rank": ("cpu", 1, names(1), pytest.mark.slow),
    "two_ranks_more": ("cpu", 2, names(2, slow=True), pytest.mark.slow),
    "four_ranks_more": ("cpu", 4, names(4, slow=True), pytest.mark.slow),
    "nccl": ("cuda", 1, names(1), pytest.mark.gpu),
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
                result.write_bytes(pickle.dumps(Launch(tmp_path_factory.mktemp(launch), *LAUNCHES[launch][:2], cases)))
        return pickle.loads(result.read_bytes())

    return get


@pytest.mark.parametrize(
    ("launch", "name"),
    [pytest.param(launch, name, marks=marks) for launch, (_, _, cases, marks) in LAUNCHES.items() for name in cases],
)
def test_case(launched, launch, name):
    launched(launch).check(name)
