"""`python -m fp8func train`: one model, trained in high precision and in float8 from the same seed."""

import argparse
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from fp8func.cli import options, report
from fp8func.cli.errors import UsageError
from fp8func.cli.loop import Plan, Result, Trainer
from fp8func.cli.text import Text, read_file, read_source, standard_library
from fp8func.ops import describe_path

CPU = options.Sizes(width=64, expansion=3.5, layers=2, context=64, batch=16, steps=200)
GPU = options.Sizes(width=4096, expansion=3.5, layers=2, context=512, batch=32, steps=80)
LAP = 10  # the steps that one run takes before it is the other's turn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--recipe", choices=options.RECIPES, default="delayed", help="how to scale (default: delayed)")
    add("--text", type=Path, metavar="FILE", help="what to learn (default: the standard library's source)")
    add("--plot", type=Path, metavar="FILE", help="save the loss curves, as .png, .svg or .pdf")
    add("--seed", type=options.seed, default=0, help="for the weights and the text's order (default: 0)")
    options.add_run_arguments(parser, CPU, GPU)


@contextmanager
def _process_group(device: torch.device, batch: int) -> Iterator[Any]:
    """All of torchrun's ranks, or None without torchrun."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield None
        return
    if batch % (ranks := int(os.environ["WORLD_SIZE"])):
        raise UsageError(f"--batch {batch} cannot be shared equally by {ranks} ranks; give a multiple of {ranks}")
    on_gpu = device.type == "cuda"
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    yield dist.group.WORLD
    # This is skipped after an error, when it would wait for ranks that are themselves waiting for this one.
    dist.destroy_process_group()


def _read_text(path: Path | None, context: int, device: torch.device) -> Text:
    if path is not None:
        return read_file(path, context, device)
    return read_source("the Python standard library", [standard_library()], context, device)


def _train(trainers: dict[str, Trainer], plan: Plan, seed: int, quiet: bool) -> dict[str, Result]:
    """The runs take turns, so that a GPU that heats up, or a busy machine, slows them alike."""
    with tqdm(total=plan.steps, unit="step", disable=quiet) as bar:
        for trainer in trainers.values():
            trainer.warm_up()
            trainer.reset(seed)
        for done in range(0, plan.steps, LAP):
            steps = min(LAP, plan.steps - done)
            for trainer in trainers.values():
                trainer.advance(steps)
            latest = (f"{name} {run.losses[done + steps - 1]:.3f}" for name, run in trainers.items())
            bar.set_postfix_str(", ".join(latest), refresh=False)
            bar.update(steps)
    return {name: trainer.result() for name, trainer in trainers.items()}


def run(args: argparse.Namespace) -> None:
    device = options.select_device(args.device)
    plan = options.make_plan(args, GPU if device.type == "cuda" else CPU)
    if args.plot:
        report.check_plot(args.plot)
    text = _read_text(args.text, plan.context, device)
    recipe = options.RECIPES[args.recipe]
    with _process_group(device, plan.batch) as group, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp8func is emulating")  # the heading says so
        baseline, float8 = Trainer(plan, None, text, group), Trainer(plan, recipe, text, group)
        if baseline.rank == 0:
            ranks = f", {baseline.ranks} ranks" if baseline.ranks > 1 else ""
            print(f"Text:   {text.describe()}")
            print(report.describe_plan(plan, sum(w.numel() for w in baseline.weights)))
            print(f"Device: {report.device_name(device)}{ranks}")
            print(f"Float8: {args.recipe} recipe, {describe_path(recipe, device)}", flush=True)
        trainers = {report.baseline_name(device): baseline, f"float8 {args.recipe}": float8}
        results = _train(trainers, plan, args.seed, quiet=baseline.rank != 0)
    if baseline.rank == 0:
        entropy = text.entropy()
        print(f"\n{report.comparison(results, entropy)}")
        if args.plot:
            report.save_plot(args.plot, results, entropy)
            print(f"Saved the loss curves to {args.plot}.")
