"""A Python with vLLM, apart from ours, since vLLM pins torch and much else."""

import importlib.metadata
import subprocess
import sys

VERSION = "0.36.0"
# vLLM's requirements that its loader does without: GPU kernels, codecs, and parts of its server.
_UNUSED = (
    "anthropic", "fastsafetensors", "flashinfer", "humming", "instanttensor", "mcp", "model-hosting", "numba", "nvidia",
    "nvtx", "opencv", "opentelemetry-exporter", "pynvvideo", "quack", "tilelang", "tokenspeed", "torchaudio",
    "torchcodec",
)  # fmt: skip


def python_with_vllm(folder):
    """The first call builds the environment in `folder`, which takes some minutes and several GB."""
    python, finished = folder / "bin" / "python", folder / f"has-vllm-{VERSION}"
    if not finished.exists():
        install = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([*install, "--no-deps", f"vllm=={VERSION}"], check=True)
        (metadata,) = folder.glob("lib/*/site-packages/vllm-*.dist-info")
        required = importlib.metadata.Distribution.at(metadata).requires
        required = [each for each in required if not each.lower().startswith((*_UNUSED, "torchvision"))]
        subprocess.run([*install, *required, "torchvision"], check=True)  # the pinned one needs another torch
        finished.touch()
    return python
