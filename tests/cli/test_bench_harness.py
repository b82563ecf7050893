import itertools
import math

import pytest
import torch

from fp8func.cli.bench import report
from fp8func.cli.bench.harness import TINY, Bench, Entry, restoring_tf32, sample
from fp8func.cli.bench.report import Figure, Target

ONES = torch.ones(4, 4)


class Simulated(Bench):
    """A bench whose clock moves only when an entry runs."""

    def __init__(self, **options):
        super().__init__(torch.device("cpu"), TINY, lap=8, **options)
        self.now, self.calls = 0.0, []

    def clock(self):
        return self.now

    def entry(self, name, seconds, result=ONES, **options):
        def step():
            self.now += seconds
            self.calls.append(name)
            return [result]

        return lambda: Entry(step, **options)

    def race(self, **builders):
        return self.measure("case", builders, lambda: [ONES])


def test_fast_entries_take_turns_and_slow_ones_wait():
    bench = Simulated(rounds=2)
    outcome = bench.race(a=bench.entry("a", 1), s=bench.entry("s", 4, slow=True), b=bench.entry("b", 2))
    assert outcome.seconds == {"a": 1, "b": 2, "s": 4}
    assert outcome.speedup("a", "s") == 4
    laps = [(name, len(list(calls))) for name, calls in itertools.groupby(bench.calls[3:])]
    assert laps == [("a", 1), ("b", 1), *[("a", 8), ("b", 4)] * 3, ("s", 7)]


def test_preparation_precedes_each_step_and_is_not_timed():
    bench = Simulated(rounds=1)
    outcome = bench.race(a=bench.entry("a", 1, prepare=bench.entry("prepare", 100)().step))
    assert outcome.seconds["a"] == 1
    assert bench.calls[1:] == ["prepare", "a"] * 3


def test_entries_that_fix_their_calls_take_equally_many_steps():
    bench = Simulated(rounds=2)
    bench.race(a=bench.entry("a", 1, calls=3), b=bench.entry("b", 4, calls=3))
    assert bench.calls.count("a") == bench.calls.count("b") == 2 + 3 * 3


def test_an_entry_that_raises_while_timed_loses_no_other_result():
    bench = Simulated()
    outcome = bench.race(broken=lambda: Entry(lambda: 1 / 0, lambda: [ONES]), right=bench.entry("right", 2))
    assert outcome.seconds == {"right": 2}
    assert list(outcome.entries) == ["right"]
    assert [failure.split(": ")[0] for failure in bench.failures] == ["case/broken"]


@pytest.mark.parametrize("factor", [1.2, 0, math.nan])
def test_an_entry_with_wrong_results_is_not_timed(factor):
    bench = Simulated()
    outcome = bench.race(wrong=bench.entry("wrong", 1, ONES * factor), right=bench.entry("right", 2))
    assert bench.calls.count("wrong") == 1
    assert math.isnan(outcome.speedup("wrong", "right"))
    assert outcome.seconds["right"] == 2
    assert [failure.split(": ")[0] for failure in bench.failures] == ["case/wrong"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["a", "ab", "torchao"]),
        ({"only": ["case"]}, ["a", "ab", "torchao"]),
        ({"only": ["a"]}, ["a"]),
        ({"only": ["case/a*"]}, ["a", "ab"]),
        ({"only": ["other/a"]}, []),
        ({"skip": ["ab"]}, ["a", "torchao"]),
        ({"has_torchao": False}, ["a", "ab"]),
    ],
)
def test_warming_runs_each_selected_entry_once(options, expected):
    bench = Simulated(warm=True, **options)
    bench.race(**{name: bench.entry(name, 1) for name in ("a", "ab", "torchao")})
    assert bench.calls == expected


def test_a_sample_is_small_and_meets_every_row_of_a_tile():
    rows = sample(torch.arange(16384).view(4, 4096, 1))
    assert len(rows) <= 256
    assert set((rows % 128).flatten().tolist()) == set(range(128))


def test_a_mean_needs_every_case():
    values = {"whole": (2, 8), "part": (2, math.nan)}
    figures = [Figure(str(i), name, v, "x") for name, row in values.items() for i, v in enumerate(row)]
    whole, part = list(report.with_means(figures, {"whole": Target(5)}))[-2:]
    assert (whole.value, whole.as_dict()["met"]) == (4, False)
    assert math.isnan(part.value)


def test_a_table_shows_each_target_beside_its_figure():
    figures = [
        Figure("a", "speed", 1.5, "x", Target(1.62)),
        Figure("b", "peak", 2.04, "MiB", Target(3, at_most=True)),
    ]
    text = report.render("title", figures)
    assert "1.500 (target >= 1.62: MISSED)" in text
    assert "2.0 (target <= 3: met)" in text


def test_both_of_torchs_tf32_settings_are_restored():
    matmul = torch.backends.cuda.matmul
    with restoring_tf32():
        torch.backends.fp32_precision = "tf32"
        matmul.allow_tf32 = True
    assert (torch.backends.fp32_precision, matmul.fp32_precision, matmul.allow_tf32) == ("none", "none", False)
    assert torch.get_float32_matmul_precision() == "highest"
