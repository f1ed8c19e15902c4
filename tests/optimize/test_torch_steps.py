"""The steps of the torch back end."""

import gc
import json
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from optimizing import (
    BranchesOnValues,
    Function,
    Net,
    Views,
    assert_same,
    images,
    norm,
)
from torch import nn

import torchferry as ferry
from torchferry._model.optimized import CHANNELS_LAST, COMPILE
from torchferry._optimize import with_steps
from torchferry._optimize.search import Search


@pytest.fixture
def quick(without_inductor):
    return lambda model, example: ferry.optimize_for_inference(model, example, backend="torch")


def test_compiled_network_takes_any_batch_size_and_suits_predict():
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), norm(32), nn.ReLU())
    fast = ferry.optimize_for_inference(model, images(4, 32), backend="torch")
    assert fast.steps == (CHANNELS_LAST, COMPILE)
    graphs = fast._runner._built.function._graphs
    count = len(graphs)
    for rows in range(1, 16):
        assert_same(fast, model, images(rows, 32))
    x = images(11, 32)
    for batch_size in (None, 5):
        found = ferry.predict(fast, x.double().numpy(), batch_size=batch_size)
        np.testing.assert_allclose(found, model(x).detach(), atol=1e-4)
    assert len(graphs) == count


def test_compiled_transformer_with_keywords():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 20}
    model = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))

    def tokens(rows):
        mask = torch.arange(7) < torch.randint(1, 8, (rows, 1))
        return {"input_ids": torch.randint(20, (rows, 7)), "attention_mask": mask.long()}

    example = {"input_ids": np.ones((2, 7), "int64"), "attention_mask": np.ones((2, 7), "int64")}
    fast = ferry.optimize_for_inference(model, example, backend="torch")
    assert fast.steps == (COMPILE,)
    for rows in (1, 5):  # The example had no padding.
        assert_same(fast, model, **tokens(rows))
    for bad in (20, -1):
        with pytest.raises(IndexError, match="out of range"):
            fast(**tokens(5) | {"input_ids": torch.full((5, 7), bad)})


def test_a_bad_index_raises_in_compiled_code():
    def pick(x, *indices):
        gathered, indexed, selected, scattered, put = indices
        rows = torch.arange(len(x))[:, None]
        results = (
            x.gather(1, gathered),
            x[rows, indexed],
            x.index_select(1, selected[0]),
            x.scatter_add(1, scattered, x),
            x.index_put((rows, put), x, accumulate=True),
        )
        return [result.tanh() for result in results]

    x = torch.randn(64, 4096)  # Large enough for a parallel loop, where an error would abort.
    indices = [torch.randint(4096, x.shape) for _ in range(5)]
    model = Function(pick)
    fast = with_steps(model, (x, *indices), (COMPILE,), None)
    for bad in range(5):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            fast(x, *(index + 4096 * (n == bad) for n, index in enumerate(indices)))
    assert_same(fast, model, x, *indices)
    assert fast.steps == (COMPILE,)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it cannot trace the fused layer")
def test_sequence_length_may_vary(quick, without_inductor):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    fast = quick(model, {"src": torch.randn(2, 5, 8)})
    without_inductor.clear()
    for length in range(2, 14):
        assert_same(fast, model, src=torch.randn(3, length, 8))
    assert len(without_inductor) == 1


def test_untraceable_control_flow_gives_one_warning_and_both_branches():
    model = BranchesOnValues()
    with pytest.warns(RuntimeWarning, match=COMPILE) as caught:
        fast = ferry.optimize_for_inference(model, images(2).abs(), backend="torch")
    assert len(caught) == 1
    assert fast.steps == (CHANNELS_LAST,)
    assert_same(fast, model, images(3).abs())
    assert_same(fast, model, -images(3).abs())


def test_a_failing_step_does_not_cost_the_others(quick):
    model = Views()
    with pytest.warns(RuntimeWarning, match=CHANNELS_LAST) as caught:
        fast = quick(model, images(2))
    assert len(caught) == 1
    assert fast.steps == (COMPILE,)
    assert_same(fast, model, images(3))


def test_a_step_that_changes_the_result_is_dropped(quick):
    class Masked(Net):
        def forward(self, x):
            y = super().forward(x).flatten(1) * 1e-6
            error = 1e-6 if torch.compiler.is_compiling() else 0
            return {"scores": F.pad(y + error, (0, 1), value=-1e9)}

    with pytest.warns(RuntimeWarning, match=r"output\['scores'\] differs"):
        assert quick(Masked(), images(2)).steps == (CHANNELS_LAST,)


@pytest.mark.parametrize(
    ("ratios", "kept"),
    [
        ([1.0, 1.0], ()),
        ([1.5, 0.5], (COMPILE,)),
        ([0.99, 0.9], (CHANNELS_LAST, COMPILE)),
        ([0.5, 1.0], (CHANNELS_LAST,)),
    ],
)
def test_only_steps_that_pay_are_kept(quick, ratios, kept, monkeypatch):
    ratios = iter(ratios)
    monkeypatch.setattr(Search, "time_ratio", lambda *_: next(ratios))
    assert quick(Net(), images(2)).steps == kept


def test_a_dropped_model_frees_its_weights(quick, without_inductor):
    fast = quick(Net(), images(2))
    held = [weakref.ref(item) for item in (fast.module.conv.weight, *without_inductor)]
    without_inductor.clear()
    del fast
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in held] == [None] * len(held)


@pytest.mark.parametrize(
    ("model", "example", "error", "message"),
    [
        (torch.relu, images(2), TypeError, "must be a torch.nn.Module"),
        (nn.LazyLinear(2), images(2), ValueError, "lazy layers"),
        (Net(), images(0), ValueError, "no rows"),
        (Net(), images(2, channels=5), RuntimeError, "channels"),
    ],
)
def test_bad_arguments(model, example, error, message):
    with pytest.raises(error, match=message):
        ferry.optimize_for_inference(model, example)
    assert getattr(model, "training", True)


WITHOUT_A_COMPILER = """
import json, warnings, torch, torchferry as ferry
from torch import nn
from torch._dynamo import config as dynamo
from torch._inductor import config as inductor
from torchferry._optimize.search import Search

def settings():
    return [
        dynamo.get_config_copy(), inductor.get_config_copy(), torch.get_num_threads(),
        torch.is_grad_enabled(), torch.backends.mkldnn.enabled, torch.get_rng_state().tolist(),
        torch.distributions.Distribution._validate_args,
    ]

Search.time_ratio = lambda *_: 0.5
model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.Tanh()).eval()
x = torch.randn(5, 32, 6, 6)
before = settings()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    fast = ferry.optimize_for_inference(model, x[:2], backend="torch")
    for rows in (1, 5):
        torch.testing.assert_close(fast(x[:rows]), model(x[:rows]))
assert settings() == before
print(json.dumps([fast.steps, [str(warning.message) for warning in caught]]))
"""


def test_without_a_compiler_one_warning_and_no_setting_changed(tmp_path):
    changes = {
        "PATH": str(tmp_path),
        "CXX": str(tmp_path / "absent"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
    }
    command = [sys.executable, "-c", WITHOUT_A_COMPILER]
    done = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    steps, (warning,) = json.loads(done.stdout)
    assert tuple(steps) == (CHANNELS_LAST,)
    assert "C++ compiler" in warning


@pytest.mark.parametrize("ratios", [[0.5, 2], [0.5, 0.5]])
def test_a_layout_that_fails_on_a_later_input_is_given_up(quick, ratios, monkeypatch):
    class ViewsLarge(Net):
        def forward(self, x):
            y = super().forward(x)
            return y.view(len(x), -1) if x.shape[-1] > 6 else y.flatten(1)

    monkeypatch.setattr(Search, "time_ratio", lambda *_: ratios.pop(0))
    model = ViewsLarge()
    fast = quick(model, images(2))
    with pytest.raises(RuntimeError, match="channels"):
        fast(images(2, channels=5))
    assert CHANNELS_LAST in fast.steps
    with pytest.warns(RuntimeWarning, match="from now on") as caught:
        assert_same(fast, model, images(2, size=8))
        assert_same(fast, model, images(3, size=8))
    assert len(caught) == 1 and fast.steps == ()
