import math

import torch

from fp8func.cli.bench import job
from fp8func.cli.bench.finetune import LENGTHS, FineTune, timed_lengths, warm_up_lengths
from fp8func.cli.bench.harness import TINY, Bench, Outcome


def test_no_length_of_a_fine_tune_recurs():
    steps = [LENGTHS, *warm_up_lengths(LENGTHS), *timed_lengths(LENGTHS)]
    lengths = [length for step in steps for length in step]
    assert len(set(lengths)) == len(lengths)


def test_timed_steps_have_equally_many_tokens():
    assert {sum(step) for step in timed_lengths(LENGTHS)} == {sum(LENGTHS)}


def test_warming_up_meets_every_remainder_of_16():
    assert {length % 16 for step in warm_up_lengths(LENGTHS) for length in step} == set(range(16))


def test_padding_is_masked_and_has_no_label():
    batches = next(FineTune(Bench(torch.device("cpu"), TINY)).timed_steps())
    assert len(batches) == 4
    for batch in batches:
        padding = batch["attention_mask"] == 0
        assert padding.any(dim=1).tolist() == [False, True, True, True]
        assert torch.equal(batch["labels"] == -100, padding)


def speed(seconds):
    outcome = Outcome(entries=dict.fromkeys(seconds))
    outcome.seconds.update(seconds)
    (figure,) = [f for f in job._speeds("sft", outcome) if (f.name, f.unit) == ("fused-eager", "x")]
    return figure.value, figure.target and figure.target.bound


def test_a_target_applies_only_beside_compiled_bf16():
    eager = {"fused-eager": 2, "bf16-eager": 8}
    assert speed(eager | {"bf16-compiled": 4, "torchao-compiled": 3, "fused-compiled": 1}) == (1.5, 1.10)
    assert speed(eager) == (4, None)
    assert math.isnan(speed({"fused-eager": 2})[0])
