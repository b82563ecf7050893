"""A workload through transformers' `Trainer` or TRL's `SFTTrainer`. Compiled means `torch_compile=True`.

A trainer owns its loop, so the entries cannot take turns. Each trains once. Its timed steps have as many tokens as
the others', but lengths of their own, so that no entry finds a length that another has paid for.
"""

import itertools
import statistics
import tempfile
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

import fp8func
from fp8func.cli.bench.harness import Entry, Outcome, require, restoring_tf32
from fp8func.cli.bench.training import Batch, Workload

CASES = ("trainer", "trl")
ENTRIES = ("bf16-eager", "bf16-compiled", "fused-eager", "fused-eager-reuse", "fused-compiled")
_STEPS_IN_ROUND = 4
_TOLERANCE = 0.02  # of the first step's loss


def _library(case: str) -> tuple[Any, Any, dict[str, Any]]:
    """The classes of the trainer and of its arguments, and what else that trainer must be given."""
    import transformers

    if case == "trainer":
        return transformers.Trainer, transformers.TrainingArguments, {}
    import datasets
    import pyarrow
    import tokenizers
    import trl

    # `SFTTrainer` asks for a tokenizer and a dataset, though it will get the workload's batches instead.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<pad>")
    dataset = datasets.Dataset(pyarrow.table({"input_ids": [[0]], "labels": [[0]]}), fingerprint="unused")
    arguments = partial(trl.SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
    return trl.SFTTrainer, arguments, {"processing_class": tokenizer, "train_dataset": dataset}


def _arguments(workload: Workload, steps: list[list[Batch]], is_compiled: bool) -> dict[str, Any]:
    bench = workload.bench
    return dict(
        max_steps=len(steps),
        gradient_accumulation_steps=len(steps[0]),
        bf16=workload.autocast,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        torch_compile=is_compiled,
        torch_compile_backend=bench.compiler_options["backend"] if is_compiled else None,
        lr_scheduler_type="constant",
        use_cpu=not bench.on_gpu,
        logging_first_step=True,
        logging_steps=len(steps) + 1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )


def _train(case: str, workload: Workload, name: str, steps: list[list[Batch]]) -> tuple[float, list[float]]:
    """The first step's loss, and the seconds of each later step."""
    import transformers

    kind, mode, *options = name.split("-")
    base, make_arguments, given = _library(case)
    model, ends = workload.copy_of_model(), []
    workload.convert(model, kind)
    workload.optimizer.zero_grad()

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(workload.bench.clock())

    class Trainer(base):  # type: ignore[misc, valid-type]
        def get_train_dataloader(self) -> Any:
            batches: Any = list(itertools.chain(*steps))
            return DataLoader(batches, batch_size=None)

    callbacks = [Stopwatch(), *[fp8func.hf.Callback(reuse_weights=True)] * ("reuse" in options)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = make_arguments(folder, **_arguments(workload, steps, mode == "compiled"))
        trainer = Trainer(model, arguments, callbacks=callbacks, optimizers=(workload.optimizer, None), **given)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.state.log_history[0]["loss"], [end - start for start, end in itertools.pairwise(ends)]


def measure(case: str, workload: Workload) -> Outcome:
    """Check each entry's first loss against eager bf16's, and take the median of its steps after the warm-up."""
    require(f"the {case} job", "accelerate", *["trl"] * (case == "trl"))
    bench, outcome = workload.bench, Outcome()
    count = 0 if bench.warm else bench.rounds * _STEPS_IN_ROUND if bench.full_size else 1
    untimed, timed = [workload.batches, *workload.warm_up_steps()], workload.timed_steps()
    expected, _ = _train(case, workload, "bf16-eager", untimed[:1])
    for name in filter(lambda name: bench.wants(case, name), ENTRIES):
        with restoring_tf32(), bench.surviving(f"{case}/{name}"):
            loss, seconds = _train(case, workload, name, [*untimed, *itertools.islice(timed, count)])
            if not abs(loss / expected - 1) <= _TOLERANCE:
                raise ArithmeticError(f"wrong results: a loss of {loss:.4g}, and {expected:.4g} in eager bf16")
            if count:
                outcome.entries[name], outcome.seconds[name] = Entry(lambda: None), statistics.median(seconds[-count:])
        bench.free()
    return outcome
