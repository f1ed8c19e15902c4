"""Tables on the accelerator: from files, from one device to another, and by the command."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torchferry as ferry

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)
DOUBLING = """
import torch

class Twice(torch.nn.Module):
    def forward(self, n):
        assert n.device.type == {kind!r}
        return 2 * n

model = Twice()
"""


class Network(nn.Module):
    """It is wide enough for a GPU to convolve in TF32, whose rounding is far coarser."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3))

    def forward(self, pixels):
        return self.layers(pixels.permute(0, 3, 1, 2) / 255).amax((2, 3))


def outputs(path):
    return np.array(pq.read_table(path)["output"].to_pylist())


@pytest.mark.parametrize("is_device_first", [False, True])
def test_stored_rows_are_reused_on_another_device(device, is_device_first, tmp_path):
    model, out = Network(), tmp_path / "out.parquet"
    wanted = model(torch.from_numpy(PIXELS)).detach()
    first, second = (device, "cpu") if is_device_first else ("cpu", device)
    ferry.predict_table(model, PIXELS[:30], out=out, resume=True, device=first)
    stored = outputs(out)
    ferry.predict_table(model, PIXELS, out=out, resume=True, device=second)
    np.testing.assert_array_equal(outputs(out)[:30], stored)
    np.testing.assert_allclose(outputs(out), wanted, atol=2e-3)


@pytest.mark.filterwarnings("ignore:1 of 41 rows failed:RuntimeWarning")
def test_a_folder_of_photos_with_a_damaged_one(device, tmp_path):
    image = pytest.importorskip("PIL.Image")
    for number, pixels in enumerate(PIXELS):
        image.fromarray(pixels).save(tmp_path / f"{number:02}.png")
    (tmp_path / "damaged.png").write_bytes((tmp_path / "00.png").read_bytes()[:99])
    model = Network()
    wanted = model(torch.from_numpy(PIXELS)).detach()
    photos = ferry.read.images(tmp_path, transform=lambda photo: torch.tensor(np.array(photo)))
    *found, damaged = ferry.predict_table(model, photos, device=device, max_errors=1).to_pylist()
    np.testing.assert_allclose([row["output"] for row in found], wanted, atol=2e-3)
    assert damaged["output"] is None and "damaged.png" in damaged["error"]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.cuda)])
def test_the_command_takes_the_accelerator(device, processes, tmp_path):
    (tmp_path / "doubling.py").write_text(DOUBLING.format(kind=device.type))
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "in.parquet", 100)
    job = f"predict doubling.py:model in.parquet out/ --inputs n --processes {processes}"
    command = [sys.executable, "-m", "torchferry", *job.split()]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    assert outputs(tmp_path / "out").tolist() == list(range(0, 2000, 2))
