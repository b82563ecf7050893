"""How every suite is run: build the entries, check their results, then time them in turns."""

import gc
import importlib.util
import itertools
import math
import operator
import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Step = Callable[[], Any]
Results = Callable[[], Sequence[Tensor]]


class Sizes(NamedTuple):
    tokens: int
    shapes: tuple[tuple[int, int], ...]  # (in, out)
    inference_tokens: tuple[int, ...]
    vmap: tuple[int, int, int]  # samples, tokens, width
    layers: tuple[int, ...]
    cubes: tuple[int, ...]
    block: tuple[int, int, int, int, int, int]  # batch, length, width, hidden, heads, key-value heads
    head: tuple[int, int, tuple[int, ...]]  # tokens, classes, widths


LLAMA = Sizes(
    tokens=16384,
    shapes=((4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)),
    inference_tokens=(16, 4096),
    vmap=(64, 128, 2048),
    layers=(200, 1000),
    cubes=(1024, 1536, 2048, 3072, 4096, 8192),
    block=(4, 4096, 4096, 14336, 32, 8),
    head=(8192, 128256, (2048, 4096)),
)
TINY = Sizes(
    128, ((32, 48), (64, 32)), (16, 32), (3, 16, 32), (2, 4), (32, 64), (2, 16, 64, 96, 4, 2), (64, 272, (32, 64))
)


class Entry(NamedTuple):
    """One contestant, ready to run."""

    step: Step
    results: Results | None = None  # what is checked, if not what `step` returns
    slow: bool = False  # lets the chip cool, so it would flatter whichever entry came next
    prepare: Step | None = None  # must precede each step, and is not timed
    model: Any = None
    calls: int | None = None  # steps in a lap, for an entry whose inputs depend on how many it has taken


@dataclass
class Outcome:
    """Figures by entry. An entry that did not run reads as NaN, and so does whatever is computed from it."""

    entries: dict[str, Entry] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(lambda: math.nan))
    first_call: dict[str, float] = field(default_factory=lambda: defaultdict(lambda: math.nan))

    def speedup(self, entry: str, baseline: str) -> float:
        return self.seconds[baseline] / self.seconds[entry]


def sample(tensor: Tensor) -> Tensor:
    """A few hundred rows, so that references stay small. An odd stride meets every position in a tile."""
    rows = tensor.detach().flatten(0, -2) if tensor.ndim > 1 else tensor.detach()
    return rows[:: len(rows) // 256 | 1].to(torch.float32, copy=True)


def requested(statistic: str) -> float:
    """MiB that tensors asked for. What they were given depends on which blocks the allocator had cached."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"] / 2**20


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def require(user: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"{user} needs {package}: pip install {package}")


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """cuDNN builds a plan for each new length, at the cost of whichever entry meets that length first."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@contextmanager
def restoring_tf32() -> Iterator[None]:
    """With `torch_compile`, transformers switches TF32 on by torch's newer setting, and accelerate by its older one."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul
    general, own, older = backends.fp32_precision, matmul.fp32_precision, matmul.allow_tf32
    try:
        yield
    finally:
        matmul.allow_tf32 = older  # this sets `matmul.fp32_precision` too, so it comes first
        backends.fp32_precision, matmul.fp32_precision = general, own


@dataclass
class Bench:
    """One run's settings, and what has failed so far."""

    device: torch.device
    sizes: Sizes
    lap: float = 0.15
    rounds: int = 3
    warm: bool = False
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    profile: bool = False
    has_torchao: bool = field(default_factory=lambda: importlib.util.find_spec("torchao") is not None)
    has_liger: bool = field(default_factory=lambda: importlib.util.find_spec("liger_kernel") is not None)
    failures: list[str] = field(default_factory=list)
    offered: dict[str, bool] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def full_size(self) -> bool:
        return self.sizes == LLAMA

    def calls_in_lap(self, seconds: float) -> int:
        """How many steps of this length fill a lap."""
        return max(1, round(self.lap / seconds))

    def wants(self, case: str, entry: str) -> bool:
        def matches(patterns: Sequence[str]) -> bool:
            return any(fnmatchcase(name, p) for p in patterns for name in (case, entry, f"{case}/{entry}"))

        if ("torchao" in entry and not self.has_torchao) or ("liger" in entry and not (self.has_liger and self.on_gpu)):
            return False
        wanted = self.offered[f"{case}/{entry}"] = (not self.only or matches(self.only)) and not matches(self.skip)
        return wanted

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Record a failure and go on, so that it costs no other result."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            headline = str(error).partition("\n")[0]
            self.failures.append(f"{what}: {type(error).__name__}: {headline}")

    @property
    def compiler_options(self) -> dict[str, Any]:
        """With `fullgraph`, a graph break or too many recompilations is an error, not a slower peer."""
        return {"fullgraph": True, "dynamic": False, "backend": "inductor" if self.on_gpu else "aot_eager"}

    def compile(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(fn, **self.compiler_options)

    def free(self) -> None:
        """Compiled code and reference cycles keep a finished case's tensors alive."""
        torch.compiler.reset()
        gc.collect()

    def graphed(self, entry: Entry) -> Entry:
        """The entry replayed from a CUDA graph, which takes the host out of its time."""
        if not self.on_gpu:
            return entry
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            entry.step()
        with torch.cuda.graph(graph, stream=stream):
            outputs = entry.step()

        def replay() -> Any:
            graph.replay()
            return outputs

        return Entry(replay, model=entry)  # the graph reads tensors that only `entry` keeps alive

    def peak(self, step: Step) -> float:
        """The MiB that one step needs above what is held before it."""
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = requested("current")
        step()
        return round(requested("peak") - before, 1)

    def kernels(self, step: Step, seconds: float) -> dict[str, float]:
        """Milliseconds a step by kernel. A few steps would run on a rested chip, so this takes a second of them."""
        kinds, steps = torch.profiler.ProfilerActivity, math.ceil(1 / seconds) if self.on_gpu and seconds > 0 else 1
        with torch.profiler.profile(activities=[kinds.CUDA if self.on_gpu else kinds.CPU]) as profiler:
            for _ in range(steps):
                step()
            self.clock()
        spent = operator.attrgetter("self_device_time_total" if self.on_gpu else "self_cpu_time_total")
        events = sorted(filter(spent, profiler.key_averages()), key=spent, reverse=True)
        return {f"{event.count / steps:g} x {event.key}": spent(event) / steps / 1e3 for event in events}

    def idle(self, step: Step) -> float:
        """Seconds a step in which no kernel runs, in steady state. Tracing the launches adds a little to them."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in range(3):
                step()
            self.clock()
        events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        spans = sorted((event.time_range.start, event.time_range.end) for event in events)
        spans = spans[len(spans) // 3 - 1 :]  # the first step starts with an empty queue
        ends = itertools.accumulate((end for _, end in spans), max)
        return sum(max(0, start - end) for (start, _), end in zip(spans[1:], ends, strict=False)) / 2e6

    def clock(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def measure(
        self,
        case: str,
        builders: Mapping[str, Callable[[], Entry]],
        reference: Results,
        tolerance: float = 0.1,
    ) -> Outcome:
        """Time the entries whose results are within `tolerance` of `reference`, which gives sampled rows."""
        outcome, wanted = Outcome(), [name for name in builders if self.wants(case, name)]
        expected = reference() if wanted else ()
        for name in wanted:
            with self.surviving(f"{case}/{name}"):
                entry = builders[name]()
                start = self.clock()
                error = _worst_error(entry, expected)
                if not error <= tolerance:
                    raise ArithmeticError(f"wrong results: relative error {error:.3g}, above {tolerance}")
                outcome.entries[name], outcome.first_call[name] = entry, self.clock() - start
                if self.warm:
                    print(f"{case}/{name}: relative error {error:.3g}", flush=True)
        if not self.warm:
            for slow in (False, True):
                entries = {name: entry for name, entry in outcome.entries.items() if entry.slow == slow}
                outcome.seconds.update(self._race(case, entries))
            outcome.entries = {name: entry for name, entry in outcome.entries.items() if name in outcome.seconds}
        return outcome

    def _lap(self, entry: Entry, calls: int) -> float:
        if entry.prepare:
            entry.prepare()
            calls = 1
        step, start = entry.step, self.clock()
        for _ in range(calls):
            step()
        return (self.clock() - start) / calls

    def _race(self, case: str, entries: dict[str, Entry]) -> dict[str, float]:
        """Median seconds per step. Laps run back to back: a GPU is faster after a pause than in training."""
        laps: dict[str, list[float]] = {name: [] for name in entries}
        for _ in range(2 + self.rounds):
            for name in list(laps):
                entry = entries[name]
                times = laps.pop(name)  # an entry that raises is not put back, and so leaves the race
                calls = (entry.calls or self.calls_in_lap(times[-1])) if times else 1
                with self.surviving(f"{case}/{name}"):
                    laps[name] = [*times, self._lap(entry, calls)]
        return {name: statistics.median(times[2:]) for name, times in laps.items()}


def _worst_error(entry: Entry, expected: Sequence[Tensor]) -> float:
    pairs = zip((entry.results or entry.step)(), expected, strict=True)
    # torch's max keeps a NaN, and Python's may not.
    return float(torch.tensor([relative_error(sample(actual), wanted) for actual, wanted in pairs]).max())
