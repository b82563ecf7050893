"""Choose a command, run it, and report the user's mistakes without a traceback."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import torch

from fp8func.cli.errors import UsageError

COMMANDS = {
    "train": "train a small language model in float8 and in high precision, and compare them",
    "bench": "time float8 layers beside bfloat16 and torchao",
    "quality": "compare each recipe's validation loss with high precision over several seeds",
    "check": "check each recipe's kernels against the reference, and show what runs natively here",
}
EXTRAS = {"tqdm": "cli", "matplotlib": "cli", "numpy": "cli", "torchao": "bench"}


def _dispatch(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m fp8func", description="Float8 training for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, so that it alone needs its optional packages.
        if name in argv[:1]:
            module = importlib.import_module(f"fp8func.cli.{name}")
            module.add_arguments(command)
    args = parser.parse_args(argv)
    return module.run(args) or 0


def _fail(message: object) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except UsageError as error:
        return _fail(error)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRAS:
            raise
        return _fail(f"this command needs {package}; install it with: pip install 'fp8func[{EXTRAS[package]}]'")
    except torch.OutOfMemoryError:
        return _fail("the GPU ran out of memory; choose smaller sizes (--help lists the flags)")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
