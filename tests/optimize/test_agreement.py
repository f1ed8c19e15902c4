"""`tolerance`: how an error is measured, and what it lets compete."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchferry as ferry
from torchferry._base import torch_private
from torchferry._optimize import agreement, openvino_graph


@given(st.integers(0, 99), st.integers(1, 6), st.sampled_from([(), (3,), (2, 2)]))
def test_the_error_is_the_worst_rows(seed, rows, shape):
    old, new = np.random.default_rng(seed).normal(size=(2, rows, *shape))
    sizes, moves = (np.linalg.norm(a.reshape(rows, -1), axis=1) for a in (old, new - old))
    wanted = pytest.approx(max(moves / np.maximum(sizes, np.median(sizes))))
    assert agreement.largest_error({"a": torch.tensor(old)}, {"a": torch.tensor(new)}) == wanted
    assert agreement.largest_error(old.tolist(), new.tolist()) == wanted


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (torch.tensor([1000]), torch.tensor([1001])),
        ([{"label": "a", "score": 0.5}], [{"label": "b", "score": 0.5}]),
        (torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, torch.nan]])),
        (torch.tensor([[1.0, -torch.inf]]), torch.tensor([[2.0, -torch.inf]])),
        (torch.ones(2, 1), torch.ones(2)),
        (torch.zeros(2), torch.full((2,), 1e-9)),
    ],
)
def test_what_no_tolerance_excuses(old, new):
    assert agreement.check(old, old, 0.5) == 0
    with pytest.raises((AssertionError, ValueError)):
        agreement.check(old, new, 0.5)


@pytest.fixture(params=["torch", "openvino"])
def optimize(request, monkeypatch):
    # Without instructions for it, torch computes in bfloat16 all the same, slowly.
    monkeypatch.setattr(torch_private, "cpu_has", lambda dtype: dtype == torch.bfloat16)
    if request.param == "openvino" and not openvino_graph.supports(torch.bfloat16):
        pytest.skip("needs a processor with bfloat16")
    return lambda model, example, tolerance: ferry.optimize_for_inference(
        model, example, compile=False, backend=request.param, tolerance=tolerance
    )


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).eval()


def rounds(fast):
    return any("float16" in step for step in fast.steps)


def test_a_tolerance_decides_the_precision(optimize):
    model, x = mlp(), torch.randn(40, 64)
    tight, loose = optimize(model, x[:8], 1e-5), optimize(model, x[:8], 0.03)
    assert not rounds(tight) and "beyond 1e-05" in tight.report and rounds(loose)
    wanted = model(x).detach()
    for fast in (loose, pickle.loads(pickle.dumps(loose))):
        assert fast(x).dtype == torch.float32
        assert 1e-5 < ((fast(x) - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 0.03
    other = mlp()
    loose.module.load_state_dict(other.state_dict())
    assert torch.equal(loose(x), other(x))


def test_a_function_judges_the_example(optimize):
    model, x, seen = mlp(), torch.randn(8, 64), []
    assert rounds(optimize(model, x, lambda old, new: seen.append((old, new)) or True))
    assert all(torch.equal(old, model(x)) and new.shape == old.shape for old, new in seen)
    refused = optimize(model, x, lambda old, new: False)
    assert "function refused it" in refused.report and not rounds(refused)


def test_a_resume_tells_precisions_apart(optimize, tmp_path):
    def stop(rows):
        if rows[0, 0] == 1:
            raise KeyboardInterrupt
        return rows

    model, x = mlp(), torch.randn(400, 64)
    x[300, 0] = 1
    options = {"out": tmp_path / "y.npy", "resume": True, "batch_size": 100, "prepare": stop}
    with pytest.raises(KeyboardInterrupt):
        ferry.predict(optimize(model, x[:8], 0.03), x, **options)
    with pytest.raises(ValueError, match="the model's precision"):
        ferry.predict(optimize(model, x[:8], None), x, **options)
