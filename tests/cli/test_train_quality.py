"""`python -m fp8func quality`, and its statistics."""

import argparse
import json
import math
import statistics
from pathlib import Path

import pytest
import torch

import fp8func
from fp8func.cli import evidence, model, options, quality, text
from fp8func.cli.loop import Result, Trainer
from fp8func.cli.main import main

TINY = ["quality", "--width", "32", "--layers", "1", "--context", "16", "--batch", "2", "--steps", "4"]


def runs(*losses):
    return {seed: Result([loss], loss, 1.0, None) for seed, loss in enumerate(losses)}


def test_differences_are_paired_by_seed():
    summaries = evidence.summarize({"bf16": runs(1.0, 2.0, 4.0), "float8": runs(1.01, 2.04, 4.12)})
    assert summaries["bf16"].spread == pytest.approx(statistics.stdev([1, 2, 4]))
    row = summaries["float8"]
    assert (row.difference, row.difference_spread) == pytest.approx((0.02, 0.01))
    assert row.interval == pytest.approx(0.02484, rel=1e-3)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((1.001, 0.999, 1.0), "within 0.5%, and so is the interval; these runs cannot tell it from bf16"),
        ((1.01, 0.99, 1.0), "within 0.5%, the interval is not; these runs cannot tell it from bf16"),
        ((1.02, 1.021, 1.022), "outside 0.5%; measurably worse"),
        ((0.98, 0.981, 0.982), "outside 0.5%; measurably better"),
        ((1.0,), "one seed shows no spread"),
        ((1.0, math.nan, 1.0), "a run diverged"),
    ],
)
def test_the_verdict_claims_only_what_the_runs_show(losses, expected):
    assert expected in evidence.describe(evidence.summarize({"bf16": runs(1, 1, 1), "float8": runs(*losses)}))


def test_every_recipe_runs_on_the_same_seeds(device, tmp_path, capsys):
    assert main([*TINY, "--device", device, "--seeds", "4", "7", "--json", str(tmp_path / "out.json")]) == 0
    saved, output = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr().out
    baseline, *recipes = saved["summary"]
    assert recipes == ["delayed", "dynamic", "rowwise", "blockwise", "mxfp8", "classic"]
    loss = {(run["recipe"], run["seed"]): run["validation_loss"] for run in saved["runs"]}
    # Where nothing underflows, powers of two round alike: MXFP8 gives what rowwise scales give.
    assert len({value for (name, _), value in loss.items() if name != "mxfp8"}) == 12
    for name in recipes:
        difference = statistics.mean(loss[name, seed] / loss[baseline, seed] - 1 for seed in (4, 7))
        assert saved["summary"][name]["difference"] == pytest.approx(difference)
        assert abs(difference) < 0.02
        assert f"{difference:+.2%}" in output
    assert saved["summary"]["classic"]["miss_rate"] > saved["summary"]["delayed"]["miss_rate"]
    high = {(run["recipe"], run["seed"]): run["high_precision_loss"] for run in saved["runs"]}
    assert all(high[key] == pytest.approx(loss[key], rel=1e-6) for key in loss if key[0] == baseline)
    for name in recipes:
        difference = statistics.mean(high[name, seed] / loss[baseline, seed] - 1 for seed in (4, 7))
        assert saved["high_precision_summary"][name]["difference"] == pytest.approx(difference, abs=1e-6)
        assert f"{difference:+.2%}" in output.partition("The same weights")[2]


def test_ablations_are_compared_with_the_default_recipe(tmp_path, capsys):
    args = ["--device", "cpu", "--seeds", "4", "7", "--json", str(tmp_path / "out.json")]
    assert main([*TINY, *args, "--recipes", "exact-scales", "no-margin", "delayed", "no-guard"]) == 0
    runs = {(run["recipe"], run["seed"]): run for run in json.loads((tmp_path / "out.json").read_text())["runs"]}
    ratios = [
        runs["exact-scales", seed]["validation_loss"] / runs["delayed", seed]["validation_loss"] for seed in (4, 7)
    ]
    table = capsys.readouterr().out.partition("Against the default recipe")[2].splitlines()[2:6]
    assert [line.split()[0] for line in table] == ["delayed", "no-margin", "exact-scales", "no-guard"]
    assert table[2].split()[3] == f"{statistics.mean(ratios) - 1:+.2%}"
    assert runs["no-margin", 4]["miss_rate"] > runs["delayed", 4]["miss_rate"]


def test_the_second_loss_is_that_of_the_trained_weights_without_float8(tmp_path, monkeypatch):
    trainers, result = [], Trainer.result
    monkeypatch.setattr(Trainer, "result", lambda trainer: trainers.append(trainer) or result(trainer))
    args = ["--device", "cpu", "--recipes", "delayed", "--seeds", "0", "--json", str(tmp_path / "out.json")]
    assert main([*TINY, *args]) == 0
    (baseline, float8), run = trainers, json.loads((tmp_path / "out.json").read_text())["runs"][1]
    baseline.params = float8.params
    assert run["high_precision_loss"] == baseline.validate() != run["validation_loss"]


def test_an_interrupted_experiment_keeps_its_runs(tmp_path, monkeypatch):
    reset = Trainer.reset

    def interrupt(trainer, seed):
        if seed == 2:
            raise KeyboardInterrupt
        reset(trainer, seed)

    monkeypatch.setattr(Trainer, "reset", interrupt)
    assert main([*TINY, "--device", "cpu", "--json", str(tmp_path / "out.json")]) == 130
    assert [run["seed"] for run in json.loads((tmp_path / "out.json").read_text())["runs"]] == [0, 1]


def test_a_run_that_diverges_is_saved_as_null(tmp_path, capsys):
    args = ["--device", "cpu", "--lr", "1e30", "--recipes", "classic", "--seeds", "0"]
    assert main([*TINY, *args, "--json", str(tmp_path / "out.json")]) == 0
    assert json.loads((tmp_path / "out.json").read_text())["runs"][1]["validation_loss"] is None
    assert "classic: a run diverged" in capsys.readouterr().out


def test_repeated_seeds_are_refused(capsys):
    assert main([*TINY, "--seeds", "1", "1"]) == 2
    assert "--seeds repeats a value" in capsys.readouterr().err


def test_the_gpu_experiment_has_20m_parameters_and_20m_unrepeated_tokens():
    parser, cpu = argparse.ArgumentParser(), torch.device("cpu")
    quality.add_arguments(parser)
    plan = options.make_plan(parser.parse_args([]), quality.GPU)
    assert sum(w.numel() for w in fp8func.tree.leaves(model.init_params(plan.shape, 0, cpu))) >= 20e6
    source = text.read_source("source", [text.standard_library(), Path(torch.__file__).parent], 256, cpu)
    assert 20e6 <= plan.tokens < len(source.train)
