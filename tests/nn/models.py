"""Small models and training loops for the module tests."""

import torch
from torch import nn

import fp8func


def mlp(device="cpu", seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16, bias=False)).to(device)


def converted(device="cpu", recipe=None, seed=0):
    return fp8func.convert(mlp(device, seed), recipe)


def batch(step=0, device="cpu"):
    """Its magnitude changes from step to step, so that the scales do."""
    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(step))
    return (x * 3.0 ** (step % 3)).to(device)


def loss_of(y):
    return (y.float() - 1).square().mean()


def sgd(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    fp8func.update_after_step(model, optimizer)
    return optimizer


def train(model, steps=range(3), call=None):
    optimizer, device = sgd(model), next(model.parameters()).device
    for step in steps:
        loss_of((call or model)(batch(step, device))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def recorded(layer, slot=0):
    """A layer's amaxes for input, weight and grad_output, in one slot of the history."""
    state = fp8func.get_state(layer)[""]
    return [operand.amax_history[slot].item() for operand in (state.input, state.weight, state.grad_output)]


def conv1d(out_features, in_features):
    from transformers.pytorch_utils import Conv1D

    layer = Conv1D(out_features, in_features)
    nn.init.normal_(layer.bias, std=0.02)
    return layer
