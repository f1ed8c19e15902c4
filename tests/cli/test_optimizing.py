"""--optimize."""

from pathlib import Path

import pytest

import torchferry as ferry
from torchferry._cli import main
from torchferry._optimize.search import Search

MODEL = """
from pathlib import Path
import torch
import torchferry as ferry

torch.manual_seed(0)
net = torch.nn.Linear(1, 2)


def prepare(x):
    if 30 in x and Path("interrupt").exists():
        raise KeyboardInterrupt
    if 0 in x:
        raise ValueError("Zero.")
    return torch.tensor(x, dtype=torch.float32)[:, None]


model = ferry.Predictor(net, prepare=lambda rows: prepare(rows["x"].to_pylist()), batch_size=5)
"""
COMMAND = "net.py:model long.csv out.parquet --max-errors 1"


@pytest.fixture(autouse=True)
def quick_search(folder, monkeypatch):
    Path("net.py").write_text(MODEL)
    monkeypatch.setattr(Search, "time_ratio", lambda *_: 0.5)
    monkeypatch.setattr(Search, "_torch_steps", lambda *_: [])


def outputs(path="out.parquet"):
    return ferry.read.table(path).to_arrow()["output"].combine_chunks().flatten().to_pylist()


@pytest.mark.filterwarnings("default:1 of 40 rows failed")
def test_a_resume_takes_the_same_steps_without_a_search(predict, monkeypatch):
    predict(COMMAND.replace("out.", "plain."))
    assert "OpenVINO" in predict(f"{COMMAND.replace('out.', 'whole.')} --optimize 0.05")
    Path("interrupt").touch()
    assert main(["predict", *COMMAND.split(), "--optimize", "0.05"]) == 130
    Path("interrupt").unlink()
    monkeypatch.delattr(Search, "run")
    assert "29 reused" in predict(f"{COMMAND} --optimize 0.05")
    assert "up to date" in predict(f"{COMMAND} --optimize 0.05")
    assert outputs() == outputs("whole.parquet") == pytest.approx(outputs("plain.parquet"), abs=0.3)


def test_a_function_cannot_be_optimized(predict):
    assert "needs MODEL to be a module" in predict("models.py:twice long.csv out.csv --optimize", 1)
    assert "not a fraction" in predict("models.py:net long.csv out.csv --optimize much", 2)
