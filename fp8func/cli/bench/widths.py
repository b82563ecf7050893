"""From which width, and from how many tokens in a microbatch, `prepare` pays."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fp8func.cli.bench.harness import Bench
from fp8func.cli.bench.language import LanguageJob
from fp8func.cli.bench.report import Figure
from fp8func.cli.bench.training import measure, seeded

_WIDTHS, _TINY_WIDTHS = (512, 768, 1024, 1536, 2048, 4096), (32,)
_TOKENS, _TINY_TOKENS = (512, 2048, 8192, 32768), (32, 64)
_MOST_VALUES = 1024 * 32768  # tokens times width. A larger microbatch takes long, and shows nothing new.
_PEERS = ("bf16-eager", "bf16-compiled")
_OURS, _REUSE = "fused-eager", "fused-eager-reuse"
_ENTRIES = (*_PEERS, _OURS, _REUSE)
_MICROBATCHES = 4


def _llama(width: int) -> dict[str, Any]:
    """Llama 3's proportions. The vocabulary is cut like the depth, or the head would be most of the model."""
    heads = max(4, width // 64)
    return {
        "model_type": "llama", "hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": 4,
        "num_attention_heads": heads, "num_key_value_heads": heads // 4, "vocab_size": 16384,
    }  # fmt: skip


class _Widths(LanguageJob):
    """Rows keep their length and change their number, so the peer compiles once for each width."""

    dynamic = True
    min_width = 0

    def __init__(self, bench: Bench, width: int) -> None:
        super().__init__(bench, _llama(width), shape=(0, 0), microbatches=0)

    def set_tokens(self, tokens: int) -> None:
        length = 256 if self.bench.full_size else 16  # the compiler would specialize on a single row
        with seeded(self.bench):
            batches = torch.randint(self.model.config.vocab_size, (_MICROBATCHES, tokens // length, length))
        self.batches = [{"input_ids": ids, "labels": ids} for ids in map(torch.clone, batches)]


def _figures(bench: Bench, width: int, counts: list[int]) -> Iterator[Figure]:
    workload, row = _Widths(bench, width), f"width {width}"
    for tokens in counts:
        workload.set_tokens(tokens)
        outcome = measure(f"{width}x{tokens}", workload, _ENTRIES)
        for peer in _PEERS:
            yield Figure(str(tokens), row, outcome.speedup(_OURS, peer), "x", section=f"over {peer}, by tokens")
        yield Figure(str(tokens), row, outcome.speedup(_REUSE, _OURS), "x", section="with reuse_weights, over without")
        for name in outcome.entries:
            yield Figure(str(tokens), row, outcome.seconds[name] * 1e3, "ms", section=name)


def widths(bench: Bench) -> Iterable[Figure]:
    """a step of 4 microbatches through 4 Llama layers: prepare with no compiler, by width and a microbatch's tokens"""
    for width in _WIDTHS if bench.full_size else _TINY_WIDTHS:
        counts = [
            tokens
            for tokens in (_TOKENS if bench.full_size else _TINY_TOKENS)
            if tokens * width <= _MOST_VALUES and any([bench.wants(f"{width}x{tokens}", name) for name in _ENTRIES])
        ]
        if counts:
            with bench.surviving(f"width {width}"):
                yield from _figures(bench, width, counts)
            bench.free()
