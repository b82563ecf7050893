"""`python -m fp8func quality`: each recipe against high precision, on the same seeds."""

import argparse
import dataclasses
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

import fp8func
from fp8func.cli import evidence, options, report
from fp8func.cli.errors import UsageError
from fp8func.cli.loop import Plan, Result, Trainer
from fp8func.cli.model import init_params
from fp8func.cli.text import Text, read_source, standard_library
from fp8func.ops import describe_path

# On a GPU, 20.7M parameters and 20.1M tokens. Wide and shallow spends the most of a step in float8 GEMMs.
GPU = options.Sizes(width=1024, expansion=2.375, layers=2, context=256, batch=128, steps=612)
CPU = options.Sizes(width=64, expansion=2.375, layers=2, context=64, batch=16, steps=200)
_CHOICES = options.RECIPES | options.ABLATIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, recipes = parser.add_argument, list(options.RECIPES)
    add("--recipes", nargs="+", choices=_CHOICES, default=recipes, help=f"(default: {' '.join(recipes)})")
    add("--seeds", nargs="+", type=options.seed, default=[0, 1, 2], metavar="SEED", help="(default: 0 1 2)")
    add("--json", type=Path, metavar="FILE", help="save the results, again after each run")
    add("--no-graph", action="store_true", help="on a GPU, launch each kernel instead of a CUDA graph")
    options.add_run_arguments(parser, CPU, GPU)


def _runs(args: argparse.Namespace, plan: Plan, text: Text) -> Iterator[tuple[str, int, Result]]:
    device = text.train.device
    for name in [report.baseline_name(device), *args.recipes]:
        trainer = Trainer(plan, _CHOICES.get(name), text)
        if device.type == "cuda" and not args.no_graph:
            trainer.capture()
        else:
            trainer.warm_up()
        for seed in args.seeds:
            trainer.reset(seed)
            trainer.advance(plan.steps)
            yield name, seed, trainer.result()._replace(high_precision_loss=trainer.validate(high_precision=True))


def _summary(runs: evidence.Runs) -> dict[str, dict[str, Any]]:
    return {name: row._asdict() for name, row in evidence.summarize(runs).items()}


def _save(path: Path, setting: dict[str, Any], runs: evidence.Runs) -> None:
    document = setting | {
        "summary": _summary(runs),
        "high_precision_summary": _summary(evidence.in_high_precision(runs)),
        "runs": [
            {"recipe": name, "seed": seed, "training_loss": run.training_loss}
            | {key: value for key, value in run._asdict().items() if key != "losses"}
            for name, by_seed in runs.items()
            for seed, run in by_seed.items()
        ],
    }
    # JSON has no NaN, so a run that diverged is saved as null.
    document = json.loads(json.dumps(document), parse_constant=lambda _: None)
    try:
        path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write --json {path}: {error.strerror}") from error


def _setting(args: argparse.Namespace, plan: Plan, text: Text) -> dict[str, Any]:
    device = text.train.device
    weights: list[torch.Tensor] = fp8func.tree.leaves(init_params(plan.shape, 0, device))
    return {
        "device": report.device_name(device),
        "torch": torch.__version__,
        "paths": {name: describe_path(_CHOICES[name], device) for name in args.recipes},
        "plan": dataclasses.asdict(plan),
        "parameters": sum(w.numel() for w in weights),
        "tokens": plan.tokens,
        "text": {"train_bytes": len(text.train), "validation_bytes": len(text.validation)},
    }


def _check(args: argparse.Namespace) -> None:
    if dist.is_available() and dist.is_torchelastic_launched():
        raise UsageError("quality runs in one process; start it with python instead of torchrun")
    for flag, values in (("--seeds", args.seeds), ("--recipes", args.recipes)):
        if len(set(values)) < len(values):
            raise UsageError(f"{flag} repeats a value; give each once")
    if args.json:
        options.check_writable("--json", args.json)


def _comparisons(runs: evidence.Runs, baseline: str) -> Iterator[tuple[str, evidence.Runs]]:
    """The heading and the runs of each table. The first of a table's recipes is its baseline."""
    yield "Evaluated in the precision of training", runs
    yield f"The same weights, evaluated in {baseline}", evidence.in_high_precision(runs)
    if "delayed" in runs and runs.keys() & options.ABLATIONS:
        variants = {name: runs[name] for name in ("delayed", *options.ABLATIONS, "classic") if name in runs}
        yield "Against the default recipe, in the precision of training", variants


def run(args: argparse.Namespace) -> None:
    _check(args)
    device = options.select_device(args.device)
    plan = options.make_plan(args, GPU if device.type == "cuda" else CPU)
    roots = [standard_library(), Path(torch.__file__).parent]
    text = read_source("the source of Python's standard library and torch", roots, plan.context, device)
    setting = _setting(args, plan, text)
    print(f"Text:   {text.describe()}\n{report.describe_plan(plan, setting['parameters'])}")
    print(f"Device: {setting['device']}")
    print("\n".join(f"Float8: {name} recipe, {path}" for name, path in setting["paths"].items()), flush=True)

    runs: evidence.Runs = {}
    total = (1 + len(args.recipes)) * len(args.seeds)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp8func is emulating")  # the heading says so
        for name, seed, result in tqdm(_runs(args, plan, text), total=total, unit="run"):
            runs.setdefault(name, {})[seed] = result
            speed = f"{result.tokens_per_second:,.0f} tokens/s"
            losses = f"{result.validation_loss:.4f} ({result.high_precision_loss:.4f} in high precision)"
            tqdm.write(f"{name}, seed {seed}: validation loss {losses}, {speed}")
            if args.json:
                _save(args.json, setting, runs)
    for heading, judged in _comparisons(runs, report.baseline_name(device)):
        print(f"\n{heading}:\n{evidence.describe(evidence.summarize(judged))}")
