import os
import subprocess
import sys
from pathlib import Path

import pytest

from fp8func.ops import support
from tests.ops.cases import SPECS

pytest.importorskip("triton")


def run(*arguments, **env):
    command = [sys.executable, "-m", "tests.ops.without_gpu", *arguments]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


@pytest.mark.parametrize("variants", ["3", pytest.param("inf", marks=pytest.mark.slow)])
def test_every_kernel_compiles_for_sm_90(variants):
    casts = {"first_pass", "guard", "transpose", "measure_lines", "cast_blocks"}
    in_gluon = {"_grouped_on_hopper"} if support.triton_release() in support.GLUON_RELEASES else set()
    assert run("compile", variants) == casts | in_gluon | {
        "_joint",
        "_regroup",
        "_products",
        "_grouped",
        "_fill_slots",
        "_sum_rows",
        "_scale",
        "_count",
        "_measure_weights",
        "_split_weights",
        "_record",
        "_advance",
        "_foresee",
        "_matmul",
        "_rotate",
        "_gated_pass",
        "measure_weighted",
        "cast_weighted",
        "_norm_rows",
        "_add_parts",
        "_softmax_sums",
        "_produce",
        "_low_rank",
        "_count_targets",
        "_read_targets",
        "_mean_row",
    }


def test_interpreted_kernels_index_as_the_reference_does():
    pytest.importorskip("triton", "3.7", reason="older interpreters fail with current NumPy")
    assert run("interpret", TRITON_INTERPRET="1") == set(SPECS)


def test_a_gpu_s_plans_train_as_the_reference_does():
    pytest.importorskip("triton", "3.7", reason="older interpreters fail with current NumPy")
    assert run("simulate", TRITON_INTERPRET="1") == {
        "first_pass",
        "guard",
        "joint_first_pass",
        "joint_guard",
        "products",
        "gated_pass",
        "norm_rows",
        "add_parts",
        "gemm",
        "gradients",  # torch's, for adapters on a merged gate and up
        "product",  # torch's GEMM, for a bias in float32
    }


@pytest.mark.slow
def test_a_gpu_s_plans_for_experts_leave_no_activation_to_torch():
    pytest.importorskip("triton", "3.7", reason="older interpreters fail with current NumPy")
    assert run("experts", TRITON_INTERPRET="1") == {"produce"}
