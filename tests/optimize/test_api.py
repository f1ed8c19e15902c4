"""What holds for an optimized model, whichever back end runs it."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from optimizing import (
    BatchStatistics,
    BranchesOnRows,
    BranchesOnValues,
    Counts,
    Function,
    Hooked,
    Net,
    Pruned,
    Random,
    SharedConvolution,
    Structured,
    Views,
    WritesIntoInput,
    assert_same,
    images,
)
from torch import nn

import torchferry as ferry
from torchferry._model.optimized import COMPILE, OPENVINO, check_optimized_weights
from torchferry._optimize import with_steps
from torchferry._optimize.search import Search

real_time_ratio = Search.time_ratio
may_drop = pytest.mark.filterwarnings("ignore:optimize_for_inference. Dropped:RuntimeWarning")


@pytest.fixture(params=["torch", "openvino"])
def quick(request, without_inductor):
    return partial(ferry.optimize_for_inference, backend=request.param)


@may_drop
@pytest.mark.parametrize(
    "kind",
    [
        *(SharedConvolution, Hooked, BatchStatistics, Pruned),
        *(WritesIntoInput, BranchesOnRows, BranchesOnValues, Views),
    ],
)
def test_awkward_models_give_their_own_results(quick, kind):
    model = kind()
    fast = quick(model, images(2))
    for rows in (1, 2, 3, 4):
        assert_same(fast, model, images(rows).abs() * (-1) ** rows)


def test_an_encoder_that_zeroes_padding_is_not_traced(quick):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    with pytest.warns(RuntimeWarning, match="enable_nested_tensor=False"):
        assert quick(model, torch.randn(2, 5, 8)).steps == ()


def test_structured_outputs_and_other_arguments(quick):
    model = Structured()
    fast = quick(model, (images(2), np.ones(2)))
    assert fast.steps
    assert_same(fast, model, images(3), torch.rand(3))
    assert_same(fast, model, images(2, size=9), scale=torch.rand(2), name="b")
    assert_same(fast, model, images(0), torch.rand(0))
    assert fast(images(2), torch.rand(2))[1].features.is_contiguous()


@may_drop
def test_the_callers_model_example_and_random_state_are_untouched(quick, monkeypatch):
    monkeypatch.setattr(Search, "time_ratio", real_time_ratio)
    model, example = nn.Sequential(WritesIntoInput(), Random(), nn.Dropout()), images(2)
    model[1].conv = nn.Conv2d(4, 4, 3)
    model[1].norm.eval()

    def snapshot():
        tensors = [*model.state_dict(keep_vars=True).values(), example]
        return (
            [(id(t), t.tolist(), t.stride(), t.requires_grad) for t in tensors],
            [module.training for module in model.modules()],
            torch.get_rng_state().tolist(),
        )

    before = snapshot()
    fast = quick(model, example)
    fast.train()
    assert not any(module.training for module in fast.modules())
    for parameter in fast.parameters():
        parameter.zero_()
    assert snapshot() == before


def test_a_model_with_state_comes_back_as_it_was(quick):
    model = Counts()
    with pytest.warns(RuntimeWarning, match="change between calls"):
        fast = quick(model, torch.zeros(2))
    assert model.calls == 0
    assert fast(torch.zeros(1)).tolist() == [1]


def test_a_copy_that_still_depends_on_the_original_is_refused(quick):
    class Taps(Net):
        def __init__(self):
            super().__init__()
            self.taps = {}
            self.conv.register_forward_hook(lambda _, x, y: self.taps.update(conv=y.detach()))

        def forward(self, x):
            return super().forward(x) + self.taps["conv"]

    model = Taps()
    model(images(1))
    with pytest.raises(ValueError, match="refer to the original"):
        quick(model, images(2))


@may_drop
def test_a_hook_still_sees_its_layers_output(quick):
    model, seen, x = Net(), {}, images(3)
    model.conv.register_forward_hook(lambda module, inputs, output: seen.update(conv=output))
    quick(model, images(2))(x)
    torch.testing.assert_close(seen["conv"], F.conv2d(x, model.conv.weight, model.conv.bias, 1, 1))


def test_new_weights_dtypes_gradients_and_pickling(quick):
    model, other, x = Net().eval(), Net(), images(2)
    with torch.inference_mode():
        fast = quick(torch.compile(model, backend="eager"), x)
    twin = pickle.loads(pickle.dumps(fast))
    assert twin.steps == fast.steps != ()

    leaf = x.clone().requires_grad_()
    gradients = [torch.autograd.grad(net(leaf).square().sum(), leaf) for net in (fast, model)]
    torch.testing.assert_close(*gradients)

    fast.module.load_state_dict(other.state_dict())
    assert_same(fast, other, x)
    assert_same(twin, model, x)
    assert_same(twin.double(), model.double(), x.double())


def test_a_write_through_data_shows_at_the_next_check(quick):
    fast, x = quick(Net(), images(2)), images(3)
    before = fast(x)
    for factor in (4, 0.25):
        fast.conv.weight.data[-1, -1, -1, -1] *= factor
        check_optimized_weights([nn.Sequential(fast)])
        assert fast._runner._suits((x,), {}) == (factor < 1)
        assert_same(fast, fast.module, x)
    assert torch.equal(fast(x), before)


@pytest.mark.parametrize("job", ["evaluate", "fit"])
def test_training_and_evaluating_follow_a_write_through_data(job):
    x, y = torch.randn(4, 3), torch.zeros(4, 2)
    fast = ferry.optimize_for_inference(nn.Linear(3, 2), x, backend="openvino")
    fast.weight.data.mul_(3)
    model = nn.Sequential(fast, nn.Linear(2, 2))
    wanted = F.mse_loss(model[1](fast.module(x)), y).item()
    options = (
        {"optimizer": torch.optim.SGD(model[1].parameters()), "epochs": 1} if job == "fit" else {}
    )
    found = getattr(ferry, job)(model, (x, y), loss=F.mse_loss, **options)
    assert getattr(found, "metrics", found)["loss"] == pytest.approx(wanted)


def test_a_pickle_names_no_private_module_and_keeps_the_wrappers_hooks(quick):
    fast, x = quick(nn.Linear(3, 2), torch.randn(2, 3)), torch.randn(4, 3)
    assert b"torchferry._" not in pickle.dumps(fast)
    fast.register_forward_hook(lambda module, inputs, output: -output)
    for twin in (copy.copy(fast), copy.deepcopy(fast)):
        assert twin.steps == fast.steps != ()
        assert_same(twin, Function(lambda x: -fast.module(x)), x)


def test_steps_that_are_gone_are_left_out():
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    assert with_steps(model, x, ("folded batch norm", "oneDNN packing"), None).steps == ()
    fast = with_steps(model, x, ("OpenVINO", "int8"), 0.2)
    assert fast.steps == (OPENVINO,)
    assert_same(fast, model, x)


def test_threads_share_one_model(quick):
    model, x = Net().eval(), images(12)
    with ThreadPoolExecutor(3) as pool:
        found = torch.cat(list(pool.map(quick(model, x[:2]), x.split([1, 2, 4, 5]))))
    torch.testing.assert_close(found, model(x))


def test_many_models_of_one_class_keep_their_own_weights(quick):
    nets = [nn.Sequential(nn.Linear(3, 2)) for _ in range(10)]
    for fast, model in [(quick(model, torch.randn(2, 3)), model) for model in nets]:
        assert fast.steps in ((COMPILE,), (OPENVINO,))
        assert_same(fast, model, torch.randn(4, 3))


def test_bad_input_raises_the_models_error_and_endless_variety_stops_compiling(quick):
    class Named(nn.Linear):
        def forward(self, x, name="a"):
            return {name: super().forward(x)}

    model = Named(3, 2)
    fast = quick(model, torch.randn(2, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied") as error:
        fast(torch.randn(2, 5))
    assert error.type is RuntimeError
    assert fast.steps in ((COMPILE,), (OPENVINO,))
    with pytest.warns(RuntimeWarning, match="uncompiled from now on") as caught:
        for name in "abcdefghijklmnop":
            assert_same(fast, model, torch.randn(2, 3), name)
    assert sum("uncompiled" in str(warning.message) for warning in caught) == 1


def test_a_later_hook_or_attribute_takes_effect(quick):
    class Scaled(Net):
        def __init__(self):
            super().__init__()
            self.scale = 1

        def forward(self, x):
            return self.scale * super().forward(x)

    model, x, seen = Scaled().eval(), images(2), []
    fast = quick(model, x)
    with fast.conv.register_forward_hook(lambda *arguments: seen.append(arguments[2])):
        fast(x)
    assert len(seen) == 1
    fast.scale = model.scale = 3
    assert fast.module.scale == 3
    assert_same(fast, model, x)
    with pytest.raises(AttributeError, match="absent"):
        _ = fast.absent


def test_a_transformer_takes_any_rows_and_length_and_shows_its_config(quick):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 20}
    model = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
    fast = quick(model, dict.fromkeys(["input_ids", "attention_mask"], np.ones((2, 7), "int64")))
    for rows, length in [(1, 7), (5, 9), (3, 4)]:  # The example had no padding.
        mask = torch.arange(length) < torch.randint(1, length, (rows, 1))
        ids = torch.randint(20, (rows, length))
        assert_same(fast, model, input_ids=ids, attention_mask=mask.long())
    for bad in (20, -1, 2**32):
        with pytest.raises(IndexError, match="out of range"):
            fast(input_ids=torch.full((3, 4), bad), attention_mask=mask.long())
    assert fast.steps and fast.config.hidden_size == 16


def test_predict_sizes_its_batches_by_the_original(quick):
    sizes, model = [], nn.Sequential(nn.Linear(1, 2**14), nn.Linear(2**14, 1))
    fast = quick(model, torch.ones(2, 1))
    ferry.predict(fast, np.ones((1000, 1)), prepare=lambda x: sizes.append(len(x)) or x)
    assert 64 < max(sizes) < 500


def test_the_report_has_each_candidate(quick):
    fast = quick(Net(), images(2))
    lines = fast.report.splitlines()
    assert lines[0].split() == ["Candidate", "Time", "Error", "Verdict"]
    assert lines[1].startswith("the original") and " ms " in lines[1]
    assert [line.split("  ")[0] for line in lines if "Kept." in line] == [", ".join(fast.steps)]
    assert copy.deepcopy(fast).report == fast.report


def test_progress_names_the_candidates(quick, capsys):
    fast = quick(Net(), images(2), progress=True)
    assert f"{', '.join(fast.steps)}: " in capsys.readouterr().err


def test_a_cache_skips_the_search_for_the_same_model_only(quick, tmp_path, monkeypatch):
    def searches(model, **options):
        timings.clear()
        assert_same(fast := quick(model, images(2), cache=tmp_path, **options), model, images(3))
        assert fast.steps and "Kept." in fast.report
        return bool(timings)

    model, timings = Net(), []
    monkeypatch.setattr(Search, "time_ratio", lambda *_: timings.append(1) or 0.5)
    assert searches(model) and not searches(copy.deepcopy(model))
    [file] = tmp_path.iterdir()
    file.write_text(file.read_text()[:30])
    assert searches(model) and not searches(model)
    file.write_text(json.dumps({"steps": ["OpenVINO", "int8"], "report": ""}))
    assert searches(model)
    assert searches(model, tolerance=1e-5) and searches(Net())
    twin = SharedConvolution()
    twin.load_state_dict(model.state_dict())
    assert searches(twin)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "onnx"}, ValueError, 'must be "torch", "openvino" or None'),
        ({"tolerance": True}, TypeError, "a number, a function or None"),
        ({"tolerance": -0.1}, ValueError, "a fraction"),
        ({"tolerance": float("nan")}, ValueError, "a fraction"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ferry.optimize_for_inference(Net(), images(2), **options)
