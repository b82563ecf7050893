import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ops.cases import SPECS

pytest.importorskip("triton")


def run(mode, **env):
    command = [sys.executable, "-m", "tests.ops.without_gpu", mode]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_every_kernel_compiles_for_sm_90():
    casts = {"first_pass", "guard", "transpose", "measure_lines", "cast_blocks"}
    assert run("compile") == casts | {
        "_grouped",
        "_sum_rows",
        "_scale",
        "_matmul",
        "_rotate",
        "softmax_sums",
        "produce",
    }


def test_interpreted_kernels_index_as_the_reference_does():
    pytest.importorskip("triton", "3.7", reason="older interpreters fail with current NumPy")
    assert run("interpret", TRITON_INTERPRET="1") == set(SPECS)
