"""Frozen models as earlier releases pickled and saved them, with the results that those releases computed.

The files are never written again: they stand for the files that users have. To add a release's, run this module with
only that release's package importable, on the oldest torch that we support: `python -m tests.nn.frozen_files NAME`.
"""

import functools
import gzip
import inspect
import io
import sys
from pathlib import Path

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import fp8func


class Experts(nn.Module):
    """Three experts with the flags that transformers gives its own. The pickles name this class."""

    def __init__(self, transposed=False, width=16, hidden=24):
        super().__init__()
        self.has_gate, self.has_bias, self.is_transposed, self.act_fn = True, False, transposed, nn.SiLU()
        stacks = torch.randn(3, 2 * hidden, width) / 4, torch.randn(3, width, hidden) / 4
        self.gate_up_proj, self.down_proj = (nn.Parameter(w.mT.contiguous() if transposed else w) for w in stacks)

    def _apply_gate(self, inner):
        gate, up = inner.chunk(2, -1)
        return self.act_fn(gate) * up

    @functools.wraps(nn.Module.forward)
    def forward(self, x, index, weights):
        first, second = (w if self.is_transposed else w.mT for w in (self.gate_up_proj, self.down_proj))
        each = self._apply_gate(x @ first) @ second
        return (each[index, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)


class Model(nn.Module):
    """Each kind of frozen layer, in sizes that need padding. The pickles name this class."""

    def __init__(self, experts=True):
        super().__init__()
        self.linear, self.conv = nn.Linear(16, 21), Conv1D(16, 21)
        self.experts = nn.ModuleList([Experts(), Experts(transposed=True)] if experts else [])

    def forward(self, x):
        x = self.conv(self.linear(x).tanh()) * 8
        index = (torch.arange(len(x), device=x.device)[:, None] + torch.arange(2, device=x.device)) % 3
        for experts in self.experts:
            x = x + experts(x, index, torch.full(index.shape, 0.5, dtype=x.dtype, device=x.device))
        return x


def converted(recipe=None, experts=True):
    return fp8func.convert(Model(experts), recipe, **({"experts": True} if experts else {}))


def path(release):
    return Path(__file__).with_name(f"frozen_{release}.gz")


def load(release):
    """By recipe: a model, its `state_dict`, an input and the output."""
    return torch.load(io.BytesIO(gzip.decompress(path(release).read_bytes())), weights_only=False)


def _write(release):
    torch.manual_seed(0)
    x, entries, file = torch.randn(8, 16), {}, io.BytesIO()
    for recipe in fp8func.recipe.PRESETS:
        model = converted(recipe, "experts" in inspect.signature(fp8func.convert).parameters)
        model(x).square().mean().backward()
        fp8func.update_model(model)
        model.zero_grad()
        fp8func.to_inference(model)
        entries[recipe] = model, {key: t.clone() for key, t in model.state_dict().items()}, x, model(x).detach()
    torch.save(entries, file)
    path(release).write_bytes(gzip.compress(file.getvalue(), mtime=0))


if __name__ == "__main__":
    from tests.nn import frozen_files  # so that the classes are not pickled as __main__'s

    frozen_files._write(sys.argv[1])
