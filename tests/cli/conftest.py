import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from torchferry._cli import main

MODELS = """
import time
from pathlib import Path

import torch

import torchferry as ferry

net = torch.nn.Linear(2, 1)
net.load_state_dict({"weight": torch.tensor([[1.0, 10.0]]), "bias": torch.zeros(1)})
number = 3


def twice(x):
    return {"twice": 2 * x}


def joined(first, second):
    return [f"{a}+{b}" for a, b in zip(first, second)]


def shape(pixels):
    return {"height": [pixels.shape[2]] * len(pixels), "width": [pixels.shape[3]] * len(pixels)}


samples = ferry.Predictor(lambda lengths: lengths, prepare=lambda waves: list(map(len, waves)))
batch = ferry.Predictor(lambda x: Path(f"size-{len(x)}").touch() or x, batch_size=2)


def fragile(x):
    if 30 in x and Path("interrupt").exists():
        raise KeyboardInterrupt
    if 30 in x and Path("fail").exists():
        raise ArithmeticError("Thirty\\nis unlucky")
    return 2 * x


def pause(rows):
    time.sleep(0.01 * rows if Path("slow").exists() else 0)


def slow_brightness(pixels):
    pause(len(pixels))
    return pixels.sum((1, 2, 3))


def slow_length(texts):
    if "poison" in texts:
        raise ValueError("Poison.")
    pause(len(texts))
    return [len(text) for text in texts]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, with models.py and two tables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("models.py").write_text(MODELS)
    Path("in.csv").write_text("id,x,y,text\n007,1,0.5,a b\n008,2,1.5,c\n009,3,2.5,d a b\n")
    Path("long.csv").write_text("x\n" + "".join(f"{x}\n" for x in range(40)))
    yield
    sys.modules.pop("models", None)


@pytest.fixture
def predict(capsys):
    """Runs the command in this process, checks its exit status, and gives what it printed."""

    def run(arguments, status=0):
        capsys.readouterr()
        try:
            found = main(["predict", *shlex.split(arguments)])
        except SystemExit as stop:
            found = stop.code
        out, err = capsys.readouterr()
        assert (found, out) == (status, ""), err
        assert not status or err.count("\n") == 1, err
        return err

    return run


@pytest.fixture
def python():
    """Runs Python in a process of its own."""

    def run(arguments):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *shlex.split(arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    return run
