"""Fine-tuning as it is usually run: padded rows whose length keeps changing, autocast, and checkpointing."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from fp8func.cli.bench.harness import Bench, require, without_cudnn_attention
from fp8func.cli.bench.language import LLAMA_1B, LLAMA_8B, LanguageJob
from fp8func.cli.bench.training import Batch, Workload, adamw, seeded
from fp8func.compat import private

LENGTHS = (389, 742, 515, 951)  # of a step's four microbatches
_TINY_LENGTHS = (69, 70, 67, 71)
_FILLED = (1.0, 0.9, 0.75, 0.6)  # the part of each row that is not padding


def timed_lengths(centers: Sequence[int]) -> list[list[int]]:
    """64 steps' lengths, within 32 of `centers`. Two rise as far as two fall, so all steps have as many tokens."""
    shifts = [shift for shift in range(-32, 33) if shift]
    random.Random(0).shuffle(shifts)
    signs = (1, -1, -1, 1)
    return [[center + sign * shift for center, sign in zip(centers, signs, strict=True)] for shift in shifts]


def warm_up_lengths(centers: Sequence[int]) -> list[list[int]]:
    """Four steps' lengths, just above and just below the timed ones.

    Compilers specialize on whether 8 or 16 divides a size, so each remainder of 16 occurs once.
    """
    steps = []
    for step, distance in enumerate((48, -48, 48, -48)):
        multiples = [center // 16 * 16 + distance for center in centers]
        remainders = [4 * step + (step + microbatch) % 4 for microbatch in range(4)]
        steps.append([multiple + remainder for multiple, remainder in zip(multiples, remainders, strict=True)])
    return steps


class FineTune(LanguageJob):
    """All weights train, in float32."""

    autocast = True
    ragged = dynamic = True

    def __init__(self, bench: Bench, options: dict[str, Any] = LLAMA_1B, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(bench, options, shape=(0, 0), microbatches=0, dtype=dtype)  # padded ones are made below
        centers = LENGTHS if bench.full_size else _TINY_LENGTHS
        with seeded(bench):
            self.batches = self._step(centers)
            self._warm_up = [self._step(lengths) for lengths in warm_up_lengths(centers)]
            self._timed = [self._step(lengths) for lengths in timed_lengths(centers)]

    def _step(self, lengths: Sequence[int]) -> list[Batch]:
        return [self._padded(length) for length in lengths]

    def _padded(self, length: int) -> Batch:
        ids = torch.randint(self.model.config.vocab_size, (len(_FILLED), length))
        ends = torch.tensor([round(length * part) for part in _FILLED])
        padding = torch.arange(length) >= ends[:, None]
        return {
            "input_ids": ids.masked_fill(padding, 0),
            "attention_mask": (~padding).long(),
            "labels": ids.masked_fill(padding, -100),
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        # Newer releases of transformers checkpoint inside the compiled block. There the compiler would refuse the
        # variable that the `kernels` package sets, and then restores, around attention.
        config = private("_dynamo.config:", "a job with checkpointing")
        allow_side_effects = config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
        with without_cudnn_attention(), allow_side_effects:
            yield

    def warm_up_steps(self) -> Iterable[list[Batch]]:
        return self._warm_up

    def timed_steps(self) -> Iterator[list[Batch]]:
        return itertools.cycle(self._timed)

    def finish(self, model: Any) -> torch.optim.Optimizer:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return self.optimizer


class LoRA(FineTune):
    """peft's float32 adapters on a frozen bf16 model. Each entry has its own, with the same values."""

    def __init__(self, bench: Bench) -> None:
        require("the lora job", "peft")
        super().__init__(bench, LLAMA_8B, torch.bfloat16)
        self.model.requires_grad_(False)

    def convert(self, model: Any, kind: str) -> None:
        import peft

        if kind != "fused":
            super().convert(model, kind)
        # peft would start one matrix of each pair at zero, which leaves the other with no gradient to check.
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            peft.get_peft_model(model, config)  # in place
        if kind == "fused":
            self.prepare(model, freeze=True)

    def finish(self, model: Any) -> torch.optim.Optimizer:
        super().finish(model)
        return adamw(model)

    def checked(self, model: Any) -> AbstractContextManager[list[Tensor]]:
        """Adapters, since the weights that a language model checks are frozen."""
        return Workload.checked(self, model)
