"""The training loop. A step reads and writes only buffers on the device, so a CUDA graph can replay it."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

import fp8func
from fp8func import compat
from fp8func.cli import model
from fp8func.cli.text import Text, shuffled_starts, spaced_starts, windows
from fp8func.recipe import Recipe

WARM_UP_STEPS = 2
VALIDATION_BATCHES = 16


@dataclass(frozen=True)
class Plan:
    shape: model.Shape
    context: int
    batch: int  # sequences in a step, over all ranks
    steps: int
    learning_rate: float

    @property
    def tokens(self) -> int:
        return self.steps * self.batch * self.context


class Result(NamedTuple):
    losses: list[float]  # one for each step
    validation_loss: float
    tokens_per_second: float
    miss_rate: float | None  # None if no cast had a predicted scale
    high_precision_loss: float | None = None  # the validation loss of the same weights without float8, if measured

    @property
    def training_loss(self) -> float:
        """The mean over the last tenth of the steps."""
        last = self.losses[-max(1, len(self.losses) // 10) :]
        return sum(last) / len(last)


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def schedule(plan: Plan) -> Tensor:
    """Each step's learning rate: linearly up for a fifth of the run, then linearly down."""
    step, rising = torch.arange(plan.steps), max(1, plan.steps // 5)
    return plan.learning_rate * torch.minimum((step + 1) / rising, (plan.steps - step) / (plan.steps - rising + 1))


class Trainer:
    """Trains one model with one recipe, or in high precision if that is None.

    `reset` starts another run in the same buffers. With a process group, each rank takes its share of every batch.
    """

    def __init__(self, plan: Plan, recipe: Recipe | None, text: Text, group: Any = None) -> None:
        self.plan, self.text, self.group = plan, text, group
        self.device = device = text.train.device
        self.rank: int = 0 if group is None else group.rank()
        self.ranks: int = 1 if group is None else group.size()
        self.rope = model.rotations(plan.context, plan.shape.head_size).to(device, compute_dtype(device))
        self.rates = schedule(plan).to(device)

        self.params = model.init_params(plan.shape, 0, device)
        self.state = model.init_state(plan.shape, recipe, device)
        self.weights: list[Tensor] = fp8func.tree.leaves(self.params)
        self.means = [torch.zeros_like(w) for w in self.weights]
        self.squares = [torch.zeros_like(w) for w in self.weights]
        self.adam_steps = [torch.zeros((), device=device) for _ in self.weights]

        self.starts = torch.zeros(plan.steps, plan.batch // self.ranks, dtype=torch.long, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.losses = torch.zeros(plan.steps, device=device)
        self.misses = torch.zeros(2, dtype=torch.long, device=device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.seconds = 0.0

    def reset(self, seed: int) -> None:
        """Start afresh. The seed decides the weights and the order of the text."""
        plan = self.plan
        compat.copy_all_(self.weights, fp8func.tree.leaves(model.init_params(plan.shape, seed, self.device)))
        starts = shuffled_starts(len(self.text.train), plan.context, plan.steps * plan.batch, seed)
        self.starts.copy_(starts.view(plan.steps, self.ranks, -1)[:, self.rank])
        counters = [*self.adam_steps, self.position, self.losses, self.misses]
        compat.zero_all_([*self.means, *self.squares, *fp8func.tree.leaves(self.state), *counters])
        self.seconds = 0.0

    def step(self) -> None:
        tokens = windows(self.text.train, self.starts.index_select(0, self.position)[0], self.plan.context)
        (loss, state), grads = fp8func.value_and_grad(model.loss_fn)(self.params, self.state, tokens, self.rope)
        with torch.no_grad():
            self._optimize([grad.contiguous() for grad in fp8func.tree.leaves(grads)])
            if fp8func.tree.leaves(state):
                totals = fp8func.diagnostics.metrics(self.state, state)
                self.misses += torch.stack([totals["misses"], totals["predictions"]]).long()
            state = fp8func.update_state(state, group=self.group)
            compat.copy_all_(fp8func.tree.leaves(self.state), fp8func.tree.leaves(state))
            self.losses.index_copy_(0, self.position, loss[None])
            self.position.add_(1).remainder_(self.plan.steps)

    def _optimize(self, grads: list[Tensor]) -> None:
        if self.group is not None:
            for work in [dist.all_reduce(grad, group=self.group, async_op=True) for grad in grads]:
                work.wait()
        # The fused kernel divides the gradients by this. That turns their sum over the ranks into a mean, and clips it
        # to a norm of 1.
        divisor = torch.nn.utils.get_total_norm(grads).clamp(min=self.ranks)
        adamw(
            self.weights,
            grads,
            self.means,
            self.squares,
            [],
            self.adam_steps,
            fused=True,
            capturable=self.device.type == "cuda",
            grad_scale=divisor,
            amsgrad=False,
            beta1=0.9,
            beta2=0.95,
            lr=self.rates.index_select(0, self.position)[0],
            weight_decay=0.01,
            eps=1e-8,
            maximize=False,
        )

    def warm_up(self) -> None:
        """Compile the kernels and fill the allocator's cache. Call `reset` afterwards."""
        self.reset(0)
        for _ in range(WARM_UP_STEPS):
            self.step()

    def capture(self) -> None:
        """Warm up, then record the step as a CUDA graph for `advance` to replay. Call `reset` afterwards."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.warm_up()
        torch.cuda.current_stream().wait_stream(stream)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.step()

    def advance(self, steps: int) -> None:
        """Take some steps, and count their time."""
        step = self.step if self.graph is None else self.graph.replay
        start = self._clock()
        for _ in range(steps):
            step()
        self.seconds += self._clock() - start

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    @torch.no_grad()
    def validate(self, high_precision: bool = False) -> float:
        """The loss on held-out windows, which are the same for every run. With `high_precision`, float8 is not used."""
        state = model.init_state(self.plan.shape, None, self.device) if high_precision else self.state
        data, context, batch = self.text.validation, self.plan.context, self.starts.shape[1]
        starts = spaced_starts(len(data), context, VALIDATION_BATCHES * self.plan.batch).to(self.device)
        sums = [
            model.loss_fn(self.params, state, windows(data, part, context), self.rope)[0] * len(part)
            for part in starts.split(batch)
        ]
        return torch.stack(sums).sum().item() / len(starts)

    def result(self) -> Result:
        """Sum up a finished run. All ranks must call this."""
        losses, counts = self.losses / self.ranks, self.misses.clone()
        if self.group is not None:
            dist.all_reduce(losses, group=self.group)
            dist.all_reduce(counts, group=self.group)
        misses, casts = counts.tolist()
        miss_rate = misses / casts if casts else None
        return Result(losses.tolist(), self.validate(), self.plan.tokens / self.seconds, miss_rate)
