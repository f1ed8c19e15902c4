"""Which calls go to OpenVINO, and its telemetry."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from optimizing import Function, Hooked, Net, WritesIntoInput, assert_same, images
from torch import nn

import torchferry as ferry
from torchferry._optimize.openvino_graph import OpenVinoGraph
from torchferry._optimize.search import Search

optimize = partial(ferry.optimize_for_inference, backend="openvino")


@pytest.fixture
def runs(monkeypatch):
    """The graph that each call in OpenVINO went to."""
    seen, call = [], OpenVinoGraph.__call__
    monkeypatch.setattr(OpenVinoGraph, "__call__", lambda g, x: seen.append(g) or call(g, x))
    return seen


def test_one_graph_takes_all_rows_and_lengths(runs):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    fast = optimize(model, torch.randint(9, (3, 5)))
    runs.clear()
    for shape in [(1, 1), (1, 8), (7, 1), (4, 30)]:
        assert_same(fast, model, torch.randint(9, shape))
    assert len(runs) == 4 and len(set(runs)) == 1


def test_images_of_other_sizes_share_a_second_graph(runs):
    model = Net()
    fast = optimize(model, images(2))
    for size in (6, 7, 8, 11):
        assert_same(fast, model, images(3, size=size))
    assert len(set(runs)) == 2


def test_one_row_may_take_another_path():
    model = Function(lambda x: x * 2 if len(x) > 1 else x.squeeze(0) + 1)
    fast = optimize(model, torch.randn(3, 2))
    for rows in (1, 4, 1):
        assert_same(fast, model, torch.randn(rows, 2))
    assert fast.steps == ("OpenVINO",)


def test_autocast_runs_in_torch():
    fast = optimize(nn.Linear(2, 2), torch.randn(2, 2))
    with torch.autocast("cpu"):
        assert fast(torch.randn(2, 2)).dtype == torch.bfloat16


class Remembers(Net):
    def forward(self, x):
        self.last = super().forward(x)
        return self.last


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Hooked, "has hooks"), (WritesIntoInput, "writes into"), (Remembers, "own attributes")],
)
def test_a_model_with_other_effects_is_left_to_torch(kind, reason):
    with pytest.warns(RuntimeWarning, match=f"Dropped OpenVINO .*{reason}"):
        assert optimize(kind(), images(2)).steps == ()


@pytest.mark.parametrize(("ratio", "kept"), [(0.5, ()), (2, ("OpenVINO",))])
def test_by_default_the_faster_back_end_is_kept(ratio, kept, monkeypatch):
    monkeypatch.setattr(
        "torchferry._optimize.search.Search._torch_steps", lambda *_: ["channels-last"]
    )
    ratios = iter([0.5, 0.5, ratio])
    monkeypatch.setattr(Search, "time_ratio", lambda *_: next(ratios))
    assert ferry.optimize_for_inference(Net(), images(2)).steps == (kept or ("channels-last",))


def test_it_takes_float32_only():
    with pytest.raises(ValueError, match="float32 model on the CPU"):
        optimize(Net().double(), images(2))


def run(code, folder):
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    imports = "import sys, torch, torchferry as ferry"
    code = f"{imports}\nnet, x = torch.nn.Linear(2, 2), torch.ones(2, 2)\n{code}"
    command, environment = [sys.executable, "-c", code], os.environ | {"PYTHONPATH": paths}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_its_telemetry_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("import os; os._exit(77)")
    code = """
fast = ferry.optimize_for_inference(net, x, backend="openvino", tolerance=0.1)
print(fast.steps[0], "openvino_telemetry" in sys.modules, flush=True)
import openvino_telemetry
"""
    done = run(code, tmp_path)
    assert (done.returncode, done.stdout) == (77, "OpenVINO False\n"), done.stderr


def test_without_the_extra_the_error_names_it(tmp_path):
    code = (
        "sys.modules['openvino'] = None\nferry.optimize_for_inference(net, x, backend='openvino')"
    )
    assert "torchferry[openvino]" in run(code, tmp_path).stderr


def test_an_input_that_the_model_ignores_is_left_out(runs):
    model = Function(lambda first, ignored, last: first - 2 * last)
    fast = optimize(model, tuple(torch.randn(3, 4, 2)))
    runs.clear()
    assert_same(fast, model, *torch.randn(3, 5, 2))
    assert len(runs) == 1


def test_a_changed_setting_gets_a_new_graph(runs):
    model = nn.LeakyReLU(0.1)
    fast = optimize(model, torch.randn(4, 2))
    fast.negative_slope = model.negative_slope = 0.5
    runs.clear()
    for _ in range(3):
        assert_same(fast, model, torch.randn(4, 2))
    assert len(runs) == 2


def test_calls_during_another_threads_export_are_right():
    model, usual = nn.Sequential(Net(), nn.Tanh(), nn.Conv2d(4, 2, 1)).eval(), images(2)
    fast, wanted = optimize(model, usual), model(usual).detach()
    with ThreadPoolExecutor(1) as pool:
        exporting = pool.submit(fast, images(2, size=9))
        while not exporting.done():
            found = fast(usual)
            assert type(found) is torch.Tensor and torch.allclose(found, wanted, atol=1e-4)
    assert exporting.result().shape == (2, 2, 9, 9) and fast.steps == ("OpenVINO",)


def test_the_cache_keeps_no_failure(tmp_path):
    model = nn.Linear(2, 2)
    with pytest.warns(RuntimeWarning, match="NaN"):
        assert optimize(model, torch.full((3, 2), torch.nan), cache=tmp_path).steps == ()
    assert optimize(model, torch.ones(3, 2), cache=tmp_path).steps == ("OpenVINO",)
