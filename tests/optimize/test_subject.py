"""Other libraries' models are optimized whole, on raw rows."""

import pickle
from functools import partial

import numpy as np
import pytest
from tasks.test_library import PAIRS, TEXTS, assert_close, bert, hf, saved, st, text_pipeline

import torchferry as ferry
from torchferry._optimize.runner import Runner


@pytest.fixture(params=["torch", "openvino"])
def quick(request, without_inductor):
    return partial(ferry.optimize_for_inference, backend=request.param)


@pytest.fixture
def fast_calls(monkeypatch):
    seen, run = [], Runner._run
    monkeypatch.setattr(Runner, "_run", lambda *args: (run(*args), seen.append(1))[0])
    return seen


def test_an_encoders_own_method_is_the_fast_one(quick, fast_calls, tmp_path_factory):
    model = st.SentenceTransformer(saved(bert(hf.BertModel), tmp_path_factory), device="cpu")
    fast, wanted = quick(model, TEXTS[:3]), model.encode(TEXTS)
    twin = pickle.loads(pickle.dumps(fast))
    assert b"torchferry._" not in pickle.dumps((fast.module, fast))
    for run in (fast.encode, twin.encode, partial(ferry.predict, fast)):
        fast_calls.clear()
        np.testing.assert_allclose(run(TEXTS), wanted, atol=1e-4)
        assert fast_calls and fast.steps
    fast_calls.clear()
    model.encode(TEXTS)
    assert not fast_calls
    assert isinstance(fast.module, st.SentenceTransformer)
    assert fast.module.state_dict().keys() == model.state_dict().keys()
    fast.max_seq_length = model.max_seq_length = 4
    np.testing.assert_allclose(fast.encode(TEXTS), model.encode(TEXTS), atol=1e-4)


def test_a_cross_encoder(quick, fast_calls, tmp_path_factory):
    folder = saved(bert(hf.BertForSequenceClassification, num_labels=1), tmp_path_factory)
    model = st.CrossEncoder(folder, device="cpu")
    fast = quick(model, PAIRS[:3])
    fast_calls.clear()
    np.testing.assert_allclose(fast.predict(PAIRS), model.predict(PAIRS), atol=1e-4)
    assert fast_calls


def test_a_pipeline_keeps_its_options(quick, fast_calls):
    model = partial(text_pipeline("text-classification", hf.BertForSequenceClassification), top_k=2)
    fast = quick(model, TEXTS[:3])
    fast_calls.clear()
    assert_close(fast(TEXTS), model(TEXTS))
    assert_close(ferry.predict(partial(fast, top_k=1), TEXTS), model(TEXTS, top_k=1))
    assert fast_calls and fast.task == "text-classification"
