"""Whole objects as earlier releases pickled them, with the results that those releases computed from them.

The files are never written again: they stand for the files that users have. To add a release's, run this module with
only that release's package importable, on the oldest torch that we support: `python -m tests.nn.pickles NAME`.
"""

import gzip
import io
import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import fp8func

WIDTH = 16


class Mixer(nn.Module):
    """A norm whose output two layers read. The pickles name this class."""

    def __init__(self):
        super().__init__()
        self.norm, self.left, self.right = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        hidden = self.norm(x)
        return x + self.left(hidden) * self.right(hidden).tanh()


class LanguageModel(nn.Module):
    """It has something for each kind of patch that `fuse` makes. The pickles name this class."""

    def __init__(self):
        super().__init__()
        self.embedding, self.mixer = nn.Embedding(24, WIDTH), Mixer()
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, 24)

    def forward(self, ids, targets=None):
        logits = self.head(self.mlp(self.mixer(self.embedding(ids))))
        return logits if targets is None else nn.functional.cross_entropy(logits, targets)


def small_model():
    """Its last layer is a subclass, for which `convert` makes a class."""
    last = nn.modules.linear.NonDynamicallyQuantizableLinear(WIDTH, WIDTH, bias=False)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), last)


def loss(model, x):
    return model(x).square().mean() if x.is_floating_point() else model(x, x.flip(0))


def step(model, x):
    """One step of training: the loss, the gradients and the float8 state after it."""
    value = loss(model, x)
    value.backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    fp8func.update_model(model)
    return value.detach(), grads, fp8func.state_dict(fp8func.get_state(model))


def through_quantized(weight, state, x):
    x = x.clone().requires_grad_()
    y, state = fp8func.linear(x, weight, state)
    return y.detach(), torch.autograd.grad(y.square().sum(), x)[0], fp8func.state_dict(fp8func.update_state(state))


def path(release):
    return Path(__file__).with_name(f"pickles_{release}.gz")


def load(release, name):
    """An object, an input, and what the release computed from them."""
    entries = pickle.loads(gzip.decompress(path(release).read_bytes()))
    return tuple(torch.load(io.BytesIO(part), weights_only=False) for part in entries[name])


def _saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _write(release):
    torch.manual_seed(0)
    x, ids, entries = torch.randn(8, WIDTH), torch.randint(24, (8,)), {}
    # Only the later releases round a weight to bfloat16 before its cast, so these weights are rounded already.
    weight = torch.randn(WIDTH, WIDTH).bfloat16().float()
    models = {"converted": (fp8func.convert(small_model().bfloat16().float()), x)}
    if hasattr(fp8func, "fuse"):
        models["fused"] = fp8func.fuse(fp8func.convert(LanguageModel())), ids
    for name, (model, inputs) in models.items():
        step(model, inputs)
        entries[name] = _saved(model), _saved(inputs), _saved(step(model, inputs))
    frozen = fp8func.to_inference(models["converted"][0])
    entries["frozen"] = _saved(frozen), _saved(x), _saved(frozen(x).detach())
    quantized = fp8func.quantize_weight(weight, fp8func.init_state())
    entries["quantized"] = _saved(quantized), _saved(x), _saved(through_quantized(*quantized, x))
    path(release).write_bytes(gzip.compress(pickle.dumps(entries), mtime=0))


if __name__ == "__main__":
    from tests.nn import pickles  # so that the classes are not pickled as __main__'s

    pickles._write(sys.argv[1])
