import json
import math
import sys

import pytest
import torch
import torch.nn.functional as F

from fp8func.cli.bench import SUITES, decoder, job, layer
from fp8func.cli.bench.harness import TINY, Bench
from fp8func.cli.bench.problem import Problem, randn
from fp8func.cli.main import main

QUICK = ["--tiny", "--lap", "0.001", "--rounds", "1"]
# One figure of each suite that exists only if its entries built, gave right results and were timed.
EXPECTED = {
    "model": [("llama-1b", name) for name in ("converted-compiled", "fused-eager", "fused-compiled-head")],
    "widths": [("32", "width 32"), ("64", "width 32")],
    "head": [("64x32", "exact-logits over bf16-compiled")],
    "experts": [("qwen3", "ours over the fastest peer"), ("qwen3-64", "ours over bf16-compiled")],
    "linear": [("geomean", f"fp8func over {peer}") for peer in ("bf16", "torchao-compiled", "torchao-eager")],
    "lora": [("llama-8b", name) for name in ("frozen", "frozen-fused", "blockwise")],
    "cast": [("128x64", "cast-graphed, of copy's bandwidth")],
    "recipes": [
        ("geomean", "rowwise over torchao-rowwise"),
        ("geomean", "blockwise over bf16"),
        ("cast-once", "microbatches' speed over bf16"),
        ("inference-16", "fp8func-graphed over bf16-graphed"),
    ],
    "vmap": [("3x16x32", "fp8func-vmap over fp8func-loop")],
    "update": [("2-layers", "update_state"), ("4-layers", "update_model")],
    "update-compiled": [("4-layers", "update_state-compiled"), ("4-layers", "first call")],
    "block": [(name, "over torchao-compiled") for name in ("converted-compiled", "fused-eager", "fused-compiled")],
    "transform": [("transformed-compiled", f"over {peer}-compiled") for peer in ("threaded", "torchao")],
    "step": [("fused-compiled", "over torchao-compiled")],
    "host": [
        ("function", "of nn.Linear's time"),
        ("module", "of nn.Linear's time"),
        ("fused-changing", "fp8func's time"),
        ("backward", "fused-eager-checkpointed"),
        ("llama-layer", "fused-eager, of bf16-compiled's time"),
        ("llama-layer", "fused-eager-new-lengths, of fused-eager's time"),
    ],
    "sizes": [("64", "fp8func over bf16")],
    "gather": [("fp8func-precompute", "unshard and reshard"), ("torchao", "unshard and reshard")],
}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Run the command on the CPU; gives its exit status and its JSON."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(*arguments):
        path = tmp_path / "bench.json"
        status = main(["bench", *arguments, *QUICK, "--device", "cpu", "--json", str(path)])
        return status, json.loads(path.read_text())

    return run


def values(document, suite):
    return {(f["case"], f["name"]): f["value"] for f in document["suites"][suite]["figures"]}


@pytest.mark.parametrize(
    "command",
    [
        *(suite for suite in SUITES if suite not in ("model", "job", "transform", "widths")),
        "widths --skip bf16-compiled",
        pytest.param("widths", marks=pytest.mark.slow),
        "model --only llama-1b",
        pytest.param("model", marks=pytest.mark.slow),
        pytest.param("transform", marks=pytest.mark.slow),
    ],
)
def test_suite_checks_and_times_its_entries(bench, command, capsys):
    suite, *options = command.split()
    status, document = bench(suite, *options)
    assert (status, document["suites"][suite]["failures"]) == (0, [])
    figures, printed = values(document, suite), capsys.readouterr().out
    for case, name in EXPECTED[suite]:
        assert 0 < figures[case, name] < math.inf
        assert name in printed
    assert document["system"]["torch"] == torch.__version__


@pytest.mark.parametrize("case", ["short", "sft", "fsdp", "vit", "flux", pytest.param("lora", marks=pytest.mark.slow)])
def test_a_job_runs_without_the_compiler(bench, case):
    if case == "flux":
        pytest.importorskip("diffusers")
    status, document = bench("job", "--only", f"{case}/fused-eager")
    assert (status, document["suites"]["job"]["failures"]) == (0, [])
    assert values(document, "job")[case, "fused-eager"] > 0
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("case", ["short", "trainer", "trl"])
def test_a_job_runs_with_reused_weights(bench, case):
    status, document = bench("job", "--only", f"{case}/fused-eager-reuse")
    assert (status, document["suites"]["job"]["failures"]) == (0, [])
    assert values(document, "job")[case, "fused-eager-reuse"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("case", job.JOBS)
def test_a_job_runs_every_entry(bench, case):
    if case == "flux":
        pytest.importorskip("diffusers")
    status, document = bench("job", "--only", case)
    assert (status, document["suites"]["job"]["failures"]) == (0, [])
    assert set(values(document, "job")) == {(case, name) for name in job.entries(case)}


def test_a_missing_package_fails_only_its_job(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    status, document = bench("job", "--only", "flux", "--only", "short/bf16-eager")
    (failure,) = document["suites"]["job"]["failures"]
    assert status == 1
    assert failure.endswith("pip install diffusers")
    assert ("short", "bf16-eager") in values(document, "job")


def test_a_profiled_job_adds_up_its_kernels(bench):
    figures = bench("job", "--only", "short/bf16-eager", "--profile")[1]["suites"]["job"]["figures"]
    (total,) = [f["value"] for f in figures if f.get("section") == "time in kernels"]
    assert total == pytest.approx(sum(f["value"] for f in figures if f.get("section") == "short bf16-eager by kernel"))


def test_changing_token_counts_never_recur(bench, monkeypatch):
    counts, forward = [], torch.nn.RMSNorm.forward
    monkeypatch.setattr(torch.nn.RMSNorm, "forward", lambda norm, x: counts.append(len(x)) or forward(norm, x))
    assert bench("host", "--only", "fused-changing/bf16")[0] == 0
    changing = [count for count in counts if count != 128]  # results are checked on 128
    assert len(set(changing)) == len(changing) > 16


def test_a_layers_new_lengths_never_recur(bench, monkeypatch):
    lengths = []
    run = decoder.Stack.run
    monkeypatch.setattr(decoder.Stack, "run", lambda stack, length: lengths.append(length) or run(stack, length))
    assert bench("host", "--only", "llama-layer/*new-lengths")[0] == 0
    changing = [length for length in lengths if length != 128]
    assert len(set(changing)) == len(changing) > 16


def test_errors_show_what_finer_scales_are_for(bench):
    figures = values(bench("recipes", "--only", "errors")[1], "recipes")
    assert figures["bf16", "ordinary, output"] < 0.5
    for recipe in ("delayed", "dynamic", "rowwise", "blockwise"):
        assert 3 < figures[recipe, "ordinary, output"] < 4.5
        assert (figures[recipe, "outlier, output"] < 4.5) == (recipe in ("rowwise", "blockwise"))


def test_saved_bytes_tell_activations_from_the_weight():
    problem = Problem(Bench(torch.device("cpu"), TINY), 64, 32, 48)
    assert layer.saved_bytes(problem, F.linear) == (64 * 32 * 2, 0)
    assert layer.saved_bytes(problem, lambda x, w: F.linear(x.float(), w.float())) == (
        64 * 32 * 4,
        32 * 48 * 4,
    )


def test_miss_rate_counts_the_casts_that_outgrow_their_scale(monkeypatch):
    problem = Problem(Bench(torch.device("cpu"), TINY), 64, 32, 48)
    assert layer.miss_rate(problem) == 0
    growth = (100.0**step for step in range(1, 99))

    def growing_input(bench, *shape, seed):
        return randn(bench, *shape, seed=seed, std=next(growth) if shape == (64, 32) else 0)

    monkeypatch.setattr(layer, "randn", growing_input)
    assert layer.miss_rate(problem) >= 1 / 3


def test_profile_lists_time_by_kernel(bench):
    status, document = bench("block", "--only", "fused-compiled", "--profile")
    kernels = [f for f in document["suites"]["block"]["figures"] if f.get("section") == "fused-compiled by kernel"]
    assert status == 0
    assert any("attention" in kernel["name"] for kernel in kernels)


def test_plot_is_written(bench, tmp_path):
    assert bench("sizes", "--plot", str(tmp_path / "sizes.png"))[0] == 0
    assert (tmp_path / "sizes.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_suite_loses_no_other_result(bench, monkeypatch, capsys):
    def broken(bench):
        raise RuntimeError("no luck")

    monkeypatch.setattr(layer, "cast", broken)
    status, document = bench("cast", "sizes")
    assert status == 1
    assert document["suites"]["cast"]["failures"] == ["cast: RuntimeError: no luck"]
    assert values(document, "sizes")["32", "fp8func"] > 0
    assert "cast: RuntimeError: no luck" in capsys.readouterr().err


def test_without_torchao_it_says_how_to_get_it(bench, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torchao", None)
    status, document = bench("linear")
    names = {name for _, name in values(document, "linear")}
    assert status == 0
    assert "fp8func over bf16" in names
    assert not any("torchao" in name for name in names)
    assert "pip install torchao" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs a GPU"),
        ("--device cpu", "add --tiny"),
        ("linaer", "choose from model, linear"),
        ("--lap 0", "--lap must be above 0"),
        ("--lap nan", "--lap must be above 0"),
        ("--rounds 0", "--rounds at least 1"),
        ("--json no/such/folder.json", "folder that exists"),
        ("linear --plot a.png", "add sizes"),
        ("sizes --plot a.txt", ".png"),
        ("linear --profile", "add block"),
        ("sizes --device cpu --tiny --only 33", "choose from 32/bf16"),
    ],
)
def test_mistakes_are_explained(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
