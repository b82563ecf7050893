"""The flags that `train` and `quality` share, and their checks."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from fp8func.cli.errors import UsageError
from fp8func.cli.loop import Plan
from fp8func.cli.model import TOP, Shape
from fp8func.recipe import NAMED, OPERANDS, Delayed, Recipe, as_recipe

DEVICE_HELP = "cpu, cuda or cuda:N (default: cuda if there is one)"


def _for_all_operands(scaling: Delayed) -> Recipe:
    return Recipe.delayed(**dict.fromkeys(OPERANDS, scaling))


RECIPES = {name: as_recipe(name) for name in NAMED}
RECIPES["classic"] = _for_all_operands(Delayed(guard=False, margin=0, power_of_two=False))
# The default recipe, without one of its three differences from classic scaling.
ABLATIONS = {
    "no-margin": _for_all_operands(Delayed(margin=0)),
    "exact-scales": _for_all_operands(Delayed(power_of_two=False)),
    "no-guard": _for_all_operands(Delayed(guard=False)),
}


class Sizes(NamedTuple):
    """A command's defaults."""

    width: int
    expansion: float  # hidden / width
    layers: int
    context: int
    batch: int
    steps: int


def _number(kind: type, accepts: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def parse(word: str) -> float:
        try:
            if accepts(value := kind(word)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {word!r}")

    return parse


count = _number(int, lambda n: 0 < n < 2**31, "a positive integer below 2**31")
seed = _number(int, lambda n: 0 <= n < 2**32, "an integer from 0 to 2**32 - 1")
_width = _number(int, lambda n: 0 < n < 2**31 and n % 16 == 0, "a positive multiple of 16")
_experts = _number(int, lambda n: TOP <= n <= 1024, f"an integer from {TOP} to 1024")
_EXPERTS = f"replace each MLP with N experts (8 if not given), of which a token takes {TOP}"
_rate = _number(float, lambda x: 0 < x < math.inf, "a positive number")


def add_run_arguments(parser: argparse.ArgumentParser, cpu: Sizes, gpu: Sizes) -> None:
    def default(name: str, unit: str = "") -> str:
        here, there = getattr(cpu, name), getattr(gpu, name)
        return f"(default: {here}{unit})" if here == there else f"(default: {here} on a CPU, {there} on a GPU)"

    add = parser.add_argument
    add("--device", help=DEVICE_HELP)
    add("--width", type=_width, help=f"the model's width {default('width')}")
    add("--hidden", type=count, help=f"the MLP's width {default('expansion', ' x --width')}")
    add("--experts", type=_experts, nargs="?", const=8, default=0, metavar="N", help=_EXPERTS)
    add("--layers", type=count, help=f"transformer blocks {default('layers')}")
    add("--context", type=count, help=f"bytes in a sequence {default('context')}")
    add("--batch", type=count, help=f"sequences in a step {default('batch')}")
    add("--steps", type=count, help=f"optimizer steps {default('steps')}")
    add("--lr", type=_rate, help="the peak learning rate (default: 0.5 / --width, at most 0.005)")


def make_plan(args: argparse.Namespace, sizes: Sizes) -> Plan:
    width = args.width or sizes.width
    shape = Shape(width, args.hidden or round(sizes.expansion * width), args.layers or sizes.layers, args.experts)
    context = args.context or sizes.context
    batch = args.batch or sizes.batch
    steps = args.steps or sizes.steps
    return Plan(shape, context, batch, steps, args.lr or min(0.5 / width, 0.005))


def select_device(name: str | None) -> torch.device:
    """The device that `--device` names, made current. Under torchrun, plain "cuda" is the rank's own GPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, number = name.partition(":")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise UsageError(f"unknown --device {name!r}; choose cpu, cuda or cuda:N")
    if colon and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
        raise UsageError(f"--device {name} would put every rank on one GPU; use --device cuda")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    found = torch.cuda.device_count()
    if index >= found:
        raise UsageError(f"there is no cuda:{index}, as torch finds {found} GPUs; use one of those or --device cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def check_writable(flag: str, path: Path) -> None:
    """Refuse an output file before the run rather than after it."""
    if os.path.isdir(path):
        raise UsageError(f"{flag} {path} is a folder; give a file's name")
    if not os.path.isdir(path.parent):
        raise UsageError(f"cannot write {flag} {path}: there is no folder {path.parent}; create it first")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise UsageError(f"cannot write {flag} {path}: permission denied; choose another place")
