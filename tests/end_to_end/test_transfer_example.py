"""Run the transfer learning example on a tiny backbone, and check it without torchferry."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import transformers as hf
from example_inputs import MODEL, save
from PIL import Image

EXAMPLE = Path(__file__).parents[2] / "examples" / "transfer.py"


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Small models gain little from more, and stall on a busy machine.
    yield
    torch.set_num_threads(threads)
    plt.close("all")


def test_transfer_learning(tmp_path, monkeypatch, capsys, one_thread):
    monkeypatch.chdir(tmp_path)
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[128], depths=[1], num_labels=3)
    pretrained, processor = hf.ResNetForImageClassification(config), hf.ViTImageProcessorPil()
    flags = [save(pretrained, processor), "--size=8"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *flags])
    found = runpy.run_path(str(EXAMPLE), run_name="__main__")

    assert found["lr"] == found["found"].suggestion
    model, before = found["model"].eval(), hf.ResNetModel.from_pretrained(MODEL)
    assert not any(map(torch.equal, model.resnet.parameters(), before.parameters()))
    paths = sorted(Path("runs/transfer/valid").glob("*/*.png"))
    images = [Image.open(path).convert("RGB") for path in paths]
    with torch.no_grad():
        logits = model(**processor(images, do_resize=False, return_tensors="pt")).logits
    accuracy = np.mean(logits.argmax(1).numpy() == [int(path.parent.name) for path in paths])
    assert len(paths) == 120 and accuracy > 0.6
    assert re.search(r"([\d.]+%)\n", capsys.readouterr().out)[1] == f"{accuracy:.1%}"
    for name in ("lr", "confusion", "mistakes"):
        assert plt.imread(f"runs/transfer/{name}.png").std() > 0
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
