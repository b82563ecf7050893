"""The kernels that end a step beside torch's operators, for the tests that compile, interpret and run them."""

import itertools

import torch

from fp8func import scaling
from fp8func.functional.grad import record_probes
from fp8func.ops import probe, step
from fp8func.state.stack import Group
from fp8func.state.update import advance, step_amax
from tests.ops.cases import GRADIENT, GUARDED, JUNK, Rule

CASES = [(GUARDED, 16), (GRADIENT, 1), (Rule("delayed", "e4m3"), 600)]


def operands(rule, length, device):
    """Sound states and junk; each with probes that report nothing, one amax, or a sum of several."""
    reports = [[0.0], [3.3], [1e-40], [3e38, 3e38], [2.1, 2.2, 0.4]]
    rows = list(itertools.product((None, *JUNK), reports))
    history, scale = torch.rand(len(rows), length) * 4, torch.rand(len(rows))
    for i, (junk, _) in enumerate(rows):
        if junk is not None:
            history[i, :: 1 + i % 3], scale[i] = junk, junk
    probes = torch.stack([probe.encode(torch.tensor(amaxes)).sum(0) for _, amaxes in rows])
    return rule, [leaf.to(device) for leaf in (history, scale, torch.rand(len(rows)) < 0.7)], probes.to(device)


def by_reference(rule, leaves, probes):
    group = record_probes(Group(rule, [], tuple(leaf.cpu() for leaf in leaves)), probes.cpu())
    after = advance(group, step_amax(group)).leaves
    return [*after, torch.zeros(probes.shape), scaling.prediction(*after[1:])]


def by_kernels(rule, leaves, probes):
    part = step.InPlace(rule, [list(leaf.unbind()) for leaf in leaves], list(probes.unbind()))
    foreseen = part.foresee(amaxes := part.record())
    part.advance(amaxes)
    return [tensor.cpu() for tensor in (*leaves, probes, foreseen)]
