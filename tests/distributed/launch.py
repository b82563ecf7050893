"""Run many cases in one launch of real ranks, and report each on its own.

A case is a function of the device's name that every rank calls. `python -m tests.distributed.launch FOLDER DEVICE
SIZE RANK CASE...` is one rank.
"""

import datetime
import importlib
import json
import os
import subprocess
import sys
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[2]
MODULES = (
    "sync",
    "engines",
    "fsdp2",
    "tensor_parallel",
    "sequence",
    "functions",
    "checkpoints",
    "fused",
    "experts",
    "serving",
    "frozen",
    "prepared",
    "zero",
    "grouped",
    "lost_gathers",
    "in_torchtitan",
    "in_transformers",
)
COLLECTIVE_SECONDS, LAUNCH_SECONDS = 120, 800
CASES = {}
# NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk through sockets.
TWO_HOSTS = {"NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1"}


def case(*sizes, slow=(), **variants):
    """Register a case for these world sizes, and for those in `slow`. A GPU also runs sizes 1 and 2.

    Each keyword names a variant, and holds its keyword arguments.
    """

    def register(function):
        for label, kwargs in (variants or {"": {}}).items():
            CASES[function.__name__ + (label and f"-{label}")] = (function, kwargs, sizes, slow)
        return function

    return register


def names(size, slow=False):
    for module in MODULES:
        importlib.import_module(f"tests.distributed.{module}")
    return [name for name, (*_, quick, rest) in CASES.items() if size in (rest if slow else quick)]


def folder():
    """A folder that all ranks of the launch share."""
    return Path(sys.argv[1])


class Launch:
    """The outcome of every case on every rank. The cases are dealt out to `worlds` that run side by side."""

    def __init__(self, path, device, size, cases, worlds=1):
        self.outcomes, self.size = {}, size
        with ThreadPoolExecutor(worlds) as pool:
            list(pool.map(lambda i: self._finish(path / f"world{i}", device, cases[i::worlds]), range(worlds)))

    def _finish(self, path, device, pending):
        """The first failure on several ranks ends their processes."""
        while pending:
            attempt = path / str(len(pending))
            attempt.mkdir(parents=True)
            self._run(attempt, device, pending)
            # Ranks are out of step after a failure, so the remaining cases get new ones.
            pending = [name for name in pending if name not in self.outcomes]

    def _run(self, path, device, cases):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        command = [sys.executable, "-m", "tests.distributed.launch", str(path), device, str(self.size)]
        shares_gpu = device == "cuda" and self.size > 1
        envs = [env | TWO_HOSTS | {"NCCL_HOSTID": f"rank{rank}"} if shares_gpu else env for rank in range(self.size)]
        with (path / "log").open("a") as log:
            ranks = [
                subprocess.Popen([*command, str(rank), *cases], cwd=ROOT, env=own, stdout=log, stderr=log)
                for rank, own in enumerate(envs)
            ]
        deadline = time.monotonic() + LAUNCH_SECONDS
        try:
            while time.monotonic() < deadline:
                codes = [rank.poll() for rank in ranks]
                if any(codes) or None not in codes:
                    break
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        self._collect(path, cases)

    def _collect(self, path, cases):
        for name in cases:
            reports = [json.loads(file.read_text()) for file in sorted(path.glob(f"{name}.*.json"))]
            errors = "\n".join(report["error"] for report in reports if report["error"])
            if not errors and len(reports) < self.size:
                errors = "a rank hung or died:\n" + (path / "log").read_text()[-4000:]
            self.outcomes[name] = (errors, max((report["seconds"] for report in reports), default=0))
            if len(reports) < self.size or (errors and self.size > 1):
                return

    def check(self, name):
        errors, seconds = self.outcomes[name]
        print(f"{name} took {seconds:.1f} s")
        if errors:
            pytest.fail(errors, pytrace=False)


def main(path, device, size, rank, *cases):
    warnings.filterwarnings("ignore", "fp8func is emulating")
    names(0)
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(f"{path}/store", int(size)),
        rank=int(rank),
        world_size=int(size),
        timeout=datetime.timedelta(seconds=COLLECTIVE_SECONDS),
    )
    for name in cases:
        function, kwargs, *_ = CASES[name]
        start, error = time.monotonic(), ""
        try:
            torch.manual_seed(0)
            function(device, **kwargs)
        except (Exception, pytest.fail.Exception):
            error = f"rank {rank}: {traceback.format_exc()}"
        draft = Path(path, f"draft.{rank}")
        draft.write_text(json.dumps({"error": error, "seconds": time.monotonic() - start}))
        draft.rename(Path(path, f"{name}.{rank}.json"))
        if int(size) > 1:
            if error:
                os._exit(1)
            dist.barrier()
        torch.compiler.reset()
    dist.destroy_process_group()


if __name__ == "__main__":
    # The cases register with the importable copy of this module.
    importlib.import_module("tests.distributed.launch").main(*sys.argv[1:])
