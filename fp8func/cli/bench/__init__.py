"""Time fp8func beside bf16 and torchao, after checking each one's results."""

import argparse
import gc
import importlib
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch

from fp8func.cli.bench import report
from fp8func.cli.bench.harness import LLAMA, TINY, Bench
from fp8func.cli.errors import UsageError
from fp8func.cli.report import describe_system

# A suite is a generator of figures, whose docstring is the title of its table.
SUITES = {
    "model": "model.model",
    "linear": "layer.linear",
    "job": "job.job",
    "widths": "widths.widths",
    "lora": "lora.lora",
    "cast": "layer.cast",
    "recipes": "recipes.recipes",
    "vmap": "functional.vmap",
    "update": "functional.update",
    "update-compiled": "functional.update_compiled",
    "block": "block.block",
    "step": "block.step",
    "transform": "transform.transform",
    "head": "head.head",
    "experts": "experts.experts",
    "host": "overhead.host",
    "sizes": "overhead.sizes",
    "gather": "overhead.gather",
}
PROFILED = ("model", "job", "block", "head", "experts", "lora", "transform")
ON_REQUEST = ("job", "widths", "update-compiled", "transform")  # they compile for minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = f"default: all but {', '.join(ON_REQUEST)}"
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} ({default})")
    add("--json", type=Path, metavar="FILE", help="save the figures, with card and versions")
    add("--plot", type=Path, metavar="FILE", help="draw the sizes suite's speed-up against size")
    add("--profile", action="store_true", help="add the time by kernel, in the suites that have one")
    pattern: dict[str, Any] = {"action": "append", "default": [], "metavar": "PATTERN"}
    add("--only", **pattern, help="run just this CASE, ENTRY or CASE/ENTRY; may be repeated, and may hold *")
    add("--skip", **pattern, help="leave out what matches, as for --only")
    add("--warm", action="store_true", help="build, compile and check without timing, to fill the disk caches")
    add("--lap", type=float, default=0.15, metavar="SECONDS", help="one entry's turn (default: %(default)s)")
    add("--rounds", type=int, default=3, help="timed rounds after one to warm up (default: %(default)s)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="default: %(default)s")
    add("--tiny", action="store_true", help="use tiny sizes, to try the command; targets do not apply")


def _validate(args: argparse.Namespace, suites: list[str]) -> None:
    if unknown := [name for name in suites if name not in SUITES]:
        raise UsageError(f"unknown suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if not 0 < args.lap < math.inf or args.rounds < 1:
        raise UsageError(f"--lap must be above 0 and --rounds at least 1, got {args.lap} and {args.rounds}")
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"cannot write {path}; name a file in a folder that exists")
    if args.profile and not set(PROFILED) & set(suites):
        raise UsageError(f"--profile describes the suites {', '.join(PROFILED)}; add block, or another of them")
    if args.plot:
        if "sizes" not in suites or args.warm:
            raise UsageError("--plot draws the sizes suite's times; add sizes to the suites, without --warm")
        report.check_plot(args.plot)
    if args.device == "cpu" and not args.tiny:
        raise UsageError("the full sizes would take hours on a CPU; add --tiny")
    if args.device == "cuda" and not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)):
        raise UsageError(
            "the benchmark needs a GPU with float8 tensor cores, such as an H100, and torch finds none; "
            "to try the command without one, pass --device cpu --tiny"
        )


def _run_suite(bench: Bench, name: str) -> dict[str, Any]:
    figures, title, start, earlier = [], name, time.perf_counter(), len(bench.failures)
    with bench.surviving(name):
        module, function = SUITES[name].split(".")
        suite = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        title = f"{name}: {suite.__doc__}"
        for figure in suite(bench):
            if not math.isnan(figure.value):
                figures.append(figure if bench.sizes == LLAMA else figure._replace(target=None))
    print(report.render(title, figures), flush=True)
    gc.collect()
    return {
        "figures": [figure.as_dict() for figure in figures],
        "failures": bench.failures[earlier:],
        "seconds": round(time.perf_counter() - start, 1),
    }


def run(args: argparse.Namespace) -> int:
    suites = list(dict.fromkeys(args.suites)) or [name for name in SUITES if name not in ON_REQUEST]
    _validate(args, suites)
    options = {name: getattr(args, name) for name in ("lap", "rounds", "warm", "only", "skip", "profile")}
    bench = Bench(torch.device(args.device), TINY if args.tiny else LLAMA, **options)
    system, results = describe_system(bench.device), {}
    print(", ".join(f"{key}: {value}" for key, value in system.items() if value), flush=True)
    if not bench.has_torchao:
        print("torchao is not installed, so its figures are left out; to get them: pip install torchao")
    if bench.on_gpu and not bench.has_liger:
        print("Liger is not installed, so its figures are left out; to get them: pip install liger-kernel")
    # Each shape and recipe is one more compilation of the same few functions.
    with torch.compiler.config.patch(recompile_limit=256):  # type: ignore[attr-defined]
        for name in suites:
            results[name] = _run_suite(bench, name)
            if args.json:
                document = {"system": system, "method": {**options, "tiny": args.tiny}, "suites": results}
                args.json.write_text(json.dumps(document, indent=1) + "\n")
    if args.plot and not results["sizes"]["failures"]:
        report.plot_sizes(results["sizes"]["figures"], system["card"], args.plot)
    if bench.failures:
        print("\nfailed:", *bench.failures, sep="\n  ", file=sys.stderr)
        return 1
    if not any(bench.offered.values()):
        raise UsageError(f"--only and --skip leave nothing to run; choose from {', '.join(bench.offered)}")
    return 0
