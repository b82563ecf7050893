"""`python -m fp8func train`, as a user runs it."""

import os
import re
import socket
import subprocess
import sys

import pytest

from fp8func.cli.main import main
from fp8func.cli.text import standard_library

TINY = ["--device", "cpu", "--width", "32", "--layers", "1", "--context", "16", "--batch", "8"]
SAMPLE = ["--text", str(standard_library() / "argparse.py")]


def python(*args):
    done = subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def losses(output):
    """Training and validation loss for each row of the table."""
    rows = re.findall(r"^b?float.*? +(\d+\.\d{4}) +(\d+\.\d{4}) ", output, re.MULTILINE)
    return [tuple(map(float, row)) for row in rows]


def refusal(capsys, *args):
    try:
        status = main(args)
    except SystemExit as stop:
        status = stop.code
    output = capsys.readouterr()
    assert (status, output.out) == (2, "")
    return output.err


@pytest.mark.slow
def test_the_defaults_learn_and_agree():
    output = python("-m", "fp8func", "train", "--device", "cpu")
    (_, baseline), (_, float8) = losses(output)
    entropy = float(re.search(r"frequencies alone give (\d\.\d+)", output)[1])
    assert max(baseline, float8) < entropy < 4
    assert float8 == pytest.approx(baseline, rel=0.03)
    assert "reference path" in output


def test_own_text_and_a_plot(tmp_path, capsys):
    (tmp_path / "my text.txt").write_text("Zwölf Boxkämpfer jagen Viktor.\r\n" * 50, encoding="utf-16")
    files = ["--text", str(tmp_path / "my text.txt"), "--plot", str(tmp_path / "loss.svg")]
    assert main(["train", *TINY, "--steps", "45", "--recipe", "rowwise", *files]) == 0
    output = capsys.readouterr()
    assert [validation < 1.5 for _, validation in losses(output.out)] == [True, True]
    assert "45/45" in output.err
    assert "float8 rowwise" in (tmp_path / "loss.svg").read_text()


def test_the_seed_decides_the_run(capsys):
    def run(seed):
        assert main(["train", *TINY, *SAMPLE, "--steps", "1", "--seed", seed]) == 0
        return losses(capsys.readouterr().out)

    assert run("1") == run("1") != run("2")


def test_two_ranks_match_one_process(capsys):
    args = ["train", *TINY, *SAMPLE, "--steps", "30"]
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    output = python(*torchrun, f"--master-port={port}", "-m", "fp8func", *args)
    assert main(args) == 0
    baseline, float8 = losses(capsys.readouterr().out)
    assert losses(output) == [pytest.approx(baseline, rel=1e-3), pytest.approx(float8, rel=0.03)]
    assert output.count("2 ranks") == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--text", "missing.txt"], "cannot read --text missing.txt: No such file"),
        (["--text", "."], "give the path of a file"),
        (["--text", "empty.txt"], "empty.txt is too short"),
        (["--text", "short.txt"], "a longer text or a smaller --context"),
        (["--recipe", "fp4"], "blockwise"),
        (["--steps", "0"], "--steps: must be a positive integer"),
        (["--width", "100"], "multiple of 16"),
        (["--lr", "nan"], "must be a positive number"),
        (["--seed", "1.5"], "must be an integer"),
        (["--device", "gpu"], "choose cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "there is no cuda:99"),
        (["--plot", "loss.txt"], "end it in .png"),
        (["--plot", "nowhere/loss.png"], "there is no folder nowhere"),
    ],
)
def test_bad_input_names_the_cause(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("x" * 169)
    assert message in refusal(capsys, "train", *TINY, *args)


def test_a_batch_that_the_ranks_cannot_share(monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "give a multiple of 3" in refusal(capsys, "train", *TINY, *SAMPLE)


def test_no_command_lists_the_commands(capsys):
    assert "{train,bench,quality,check}" in refusal(capsys)


@pytest.mark.parametrize("module", ["tqdm", "matplotlib.backend_bases"])
def test_a_missing_package_names_its_extra(module, monkeypatch, tmp_path, capsys):
    monkeypatch.delitem(sys.modules, "fp8func.cli.train", raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    assert "pip install 'fp8func[cli]'" in refusal(capsys, "train", *TINY, "--plot", str(tmp_path / "a.png"))
