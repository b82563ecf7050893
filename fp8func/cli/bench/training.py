"""Whole optimizer steps. A `Workload` says what is trained, and a `Training` is one entry's way to train it."""

import contextlib
import copy
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import fp8func
from fp8func.cli.bench.harness import Bench, Entry, Outcome, sample
from fp8func.cli.bench.problem import to_torchao
from fp8func.preparation import MIN_WIDTH

Batch = dict[str, Any]  # one microbatch, as the model's keyword arguments
_REUSE_SKIPS = 32  # half of a ragged job's steps, which all have equally many tokens


@contextlib.contextmanager
def seeded(bench: Bench) -> Iterator[None]:
    """Make the same random tensors each time, on the bench's device."""
    with torch.random.fork_rng(), bench.device:
        torch.manual_seed(0)
        yield


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    """The rate is small so that every entry is timed on much the same weights, however many steps it takes."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-7, fused=True)


def with_liger(model: Any) -> Any:
    """Liger also replaces globals of the model's Python module. They hold only inside the context that this makes."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    scope = vars(sys.modules[type(model).__module__])
    with mock.patch.dict(scope):
        before = dict(scope)
        _apply_liger_kernel_to_instance(model)
        changed = {name: value for name, value in scope.items() if before.get(name) is not value}
    return lambda: mock.patch.multiple(sys.modules[type(model).__module__], **changed)


class Workload:
    """A model's weights, optimizer and batches. All entries share them, or no GPU would hold them all.

    A method that takes a `model` gets one entry's copy of the modules. `kind` is the first word of that entry's name.
    """

    autocast = False
    ragged = False  # the lengths change at every step
    dynamic = False  # compiled code must serve any token count
    min_width = MIN_WIDTH

    def __init__(self, bench: Bench, model: Any, batches: list[Batch]) -> None:
        self.bench = bench
        self.model = model.train()
        self.batches = batches  # the step whose results are checked
        self.optimizer = adamw(model)

    def copy_of_model(self) -> Any:
        """New modules with the same parameters."""
        return copy.deepcopy(self.model, {id(p): p for p in self.model.parameters()})

    def running(self) -> AbstractContextManager[Any]:
        """The context in which entries are built and run."""
        return contextlib.nullcontext()

    def warm_up_steps(self) -> Iterable[list[Batch]]:
        return ()

    def timed_steps(self) -> Iterator[list[Batch]]:
        return itertools.repeat(self.batches)

    def blocks(self, model: Any) -> nn.ModuleList:
        """The modules that are compiled one by one, and converted where `prepare` does not choose."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch).loss

    def convert(self, model: Any, kind: str) -> None:
        if kind == "torchao":
            to_torchao(self.bench, self.blocks(model), pad_inner_dim=self.ragged)
        if kind == "converted":
            fp8func.convert(self.blocks(model), experts=True)
        if kind == "fused":
            self.prepare(model)

    def prepare(self, model: Any, freeze: bool = False) -> None:
        fp8func.prepare(model, min_width=self.min_width if self.bench.full_size else 0, freeze=freeze)

    def compile(self, model: Any, kind: str) -> None:
        for block in self.blocks(model):
            block.compile(**self.bench.compiler_options | {"dynamic": self.dynamic})
        self.compile_loss(model, kind)

    def compile_loss(self, model: Any, kind: str) -> None:
        model.loss_function = self.bench.compile(model.loss_function)

    def finish(self, model: Any) -> torch.optim.Optimizer:
        """The last step in setting a model up. It gives the model's optimizer."""
        return self.optimizer

    def update_scales(self, model: Any, kind: str) -> None:
        if kind == "converted":  # a prepared model ends its own steps
            fp8func.update_model(model)

    def checked(self, model: Any) -> AbstractContextManager[list[Tensor]]:
        """The tensors whose gradients are checked, once a step has run inside: one from each end of the model."""
        blocks = self.blocks(model)
        return contextlib.nullcontext([_last_trained_matrix(blocks[0]), _last_trained_matrix(blocks[-1])])


def _last_trained_matrix(block: nn.Module) -> Tensor:
    return [p for p in block.parameters() if p.requires_grad and p.ndim == 2][-1]


class Training:
    """The entry named KIND-MODE, such as "fused-eager". The kind "fused" is `prepare`.

    With "-head" after that, the head is all in float8. With "-reuse", each weight is cast once in a step.
    """

    def __init__(self, workload: Workload, name: str) -> None:
        kind, mode, *options = name.split("-")
        model = workload.copy_of_model()
        self.context = with_liger(model) if kind == "liger" else contextlib.nullcontext
        if "head" in options:
            fp8func.convert(model.lm_head)
        workload.convert(model, kind)
        if mode == "compiled":
            workload.compile(model, kind)
        self.optimizer = workload.finish(model)
        if "reuse" in options:  # the hook needs an optimizer of its own, which can still share the moments
            moments, self.optimizer = self.optimizer.state, adamw(model)
            self.optimizer.state = moments
            fp8func.update_after_step(model, self.optimizer, reuse_weights=True)
        self.optimizer.zero_grad()  # an entry that failed may have left gradients on the shared weights
        self.workload = workload
        self.model = model
        self.kind = kind
        self.reuses_weights = "reuse" in options
        # Our two eager entries share their plans. On the same lengths, the first would prepare each for the second.
        self.steps = itertools.islice(workload.timed_steps(), _REUSE_SKIPS if self.reuses_weights else 0, None)
        self.may_recompile = not (workload.ragged and mode == "compiled")

    def forward(self, batch: Batch) -> Tensor:
        autocast = torch.autocast(self.workload.bench.device.type, torch.bfloat16, enabled=self.workload.autocast)
        with self.context(), autocast:
            return self.workload.loss(self.model, batch)

    def accumulate(self, batches: list[Batch]) -> list[Tensor]:
        """Add up the microbatches' gradients, and give their losses."""
        losses = []
        for batch in batches:
            loss = self.forward(batch)
            (loss / len(batches)).backward()
            losses.append(loss.detach())
        return losses

    def update(self, weights: bool = True) -> None:
        if weights:
            self.optimizer.step()
        elif self.reuses_weights:  # another entry's step may change the weights next
            fp8func.update_model(self.model)
        self.workload.update_scales(self.model, self.kind)
        self.optimizer.zero_grad()

    def warm_up(self) -> None:
        for batches in self.workload.warm_up_steps():
            self.accumulate(batches)
            self.update(weights=False)

    def step(self) -> None:
        with torch.compiler.set_stance("default" if self.may_recompile else "fail_on_recompile"):
            self.accumulate(next(self.steps))
        self.update()

    def results(self) -> list[Any]:
        """The losses, and the gradients that the workload checks."""
        with self.workload.checked(self.model) as tensors:
            losses = self.accumulate(self.workload.batches)
        grads = [tensor.grad for tensor in tensors]
        self.update(weights=False)
        return [torch.stack(losses), *grads]


def measure(case: str, workload: Workload, names: Iterable[str]) -> Outcome:
    """Check these entries against eager bf16, and time them."""
    bench = workload.bench
    # The entries meet the same lengths only if they take the same number of steps. A ragged step takes about 0.4 s.
    calls = bench.calls_in_lap(0.4) if workload.ragged else None

    def build(name: str) -> Entry:
        training = Training(workload, name)
        training.warm_up()
        return Entry(training.step, training.results, model=training, calls=calls)

    def reference() -> list[Tensor]:
        return list(map(sample, Training(workload, "bf16-eager").results()))

    # Float8's error grows through the layers of a random model; a wrong gradient is off by 1 or more.
    return bench.measure(case, {name: partial(build, name) for name in names}, reference, 0.75)
