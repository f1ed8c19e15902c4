import copy
import dataclasses
import gc
import json
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import torchferry as ferry
from torchferry._optimize import rewrite, winograd
from torchferry._optimize.graph import COMPILE, FOLD, PACK, WINOGRAD
from torchferry._optimize.module import CHANNELS_LAST
from torchferry._optimize.trial import Trial

UNCOMPILED = (CHANNELS_LAST, FOLD, PACK)
real_time_ratio = Trial.time_ratio


@pytest.fixture(autouse=True)
def every_step_pays(monkeypatch):
    """No test depends on a clock."""
    monkeypatch.setattr(Trial, "time_ratio", lambda *_: 0.5)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that have been built, after all their rewrites."""
    built, finish = [], rewrite.finish
    monkeypatch.setattr(rewrite, "finish", lambda frozen: (finish(frozen), built.append(frozen)))
    return built


def norm(channels=4, kind=nn.BatchNorm2d, **options):
    """A batch norm far from the identity, so that a wrong fold shows."""
    layer = kind(channels, **options)
    for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 2)
    return layer


def images(rows, channels=3, size=6):
    return torch.randn(rows, channels, size, size)


def quick(model, example):
    return ferry.optimize_for_inference(model, example, compile=False)


def assert_same(fast, model, *args, **kwargs):
    with torch.no_grad():
        expected = model.eval()(*copy.deepcopy(args), **kwargs)
    found = fast(*args, **kwargs)
    assert type(found) is type(expected)
    ferry.tree.map(
        lambda a, b: torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4), found, expected
    )


def count_norms(frozen):
    return sum(node.target is F.batch_norm for node in frozen.graph.nodes)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.other = nn.Conv2d(3, 4, 3, padding=1), norm(), norm()

    def forward(self, x):
        return self.norm(self.conv(x))


class OutputUsedTwice(Net):
    def forward(self, x):
        y = self.conv(x)
        return self.norm(y) + y


class SharedConvolution(Net):
    def forward(self, x):
        return self.norm(self.conv(x)) * self.other(self.conv(-x)) + self.conv(2 * x)


class WritesBetween(Net):
    def forward(self, x):
        y = self.conv(x)
        y.relu_()
        return self.norm(y)


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.conv.register_forward_hook(lambda module, inputs, output: output.tanh())
        self.register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,))


class BatchStatistics(Net):
    def __init__(self):
        super().__init__()
        self.norm = norm(track_running_stats=False)


class Pruned(Net):
    def __init__(self):
        super().__init__()
        prune.l1_unstructured(self.conv, "weight", 0.5)


class NoBatchAxis(Net):
    def __init__(self):
        super().__init__()
        self.norm = norm(kind=nn.BatchNorm1d)

    def forward(self, x):
        return self.norm(self.conv(x[0, :, :4]))


class WritesIntoInput(Net):
    def forward(self, x):
        return super().forward(x.mul_(2))


class BranchesOnRows(Net):
    def forward(self, x):
        return (self.other if len(x) == 3 else self.norm)(self.conv(x)).squeeze()


class BranchesOnValues(Net):
    def forward(self, x):
        y = self.conv(x)
        return self.norm(y) if x.sum() > 0 else y


class Views(Net):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


class Random(Net):
    def forward(self, x):
        return super().forward(x) + torch.rand(())


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@dataclasses.dataclass
class Result:
    features: torch.Tensor
    extras: dict


class Structured(Net):
    def forward(self, x, scale, name="a"):
        y = super().forward(x) * scale[:, None, None, None]
        return y.mean((2, 3)), Result(y, {"best": y.flatten(1).argmax(1), name: None})


@pytest.mark.parametrize(
    ("kind", "norms_left"),
    [
        (OutputUsedTwice, 1),
        (SharedConvolution, 0),
        (WritesBetween, 1),
        (Hooked, 1),
        (BatchStatistics, 1),
        (Pruned, 1),
        (NoBatchAxis, 1),
        (WritesIntoInput, 0),
        (BranchesOnRows, 0),
    ],
)
def test_only_safe_norms_are_folded(kind, norms_left, graphs):
    model = kind()
    fast = quick(model, images(2))
    assert fast.steps == UNCOMPILED
    assert {count_norms(frozen) for frozen in graphs} == {norms_left}
    for rows in (1, 2, 3):
        assert_same(fast, model, images(rows))


@pytest.mark.parametrize(
    ("layer", "kind", "shape"),
    [
        (nn.Conv1d(3, 4, 3, bias=False), nn.BatchNorm1d, (3, 8)),
        (nn.Conv2d(3, 6, 3, padding="same", groups=3), nn.BatchNorm2d, (3, 6, 6)),
        (nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2), (1, 2)), nn.BatchNorm2d, (3, 7, 6)),
        (nn.Conv3d(3, 4, 2).double(), nn.BatchNorm3d, (3, 4, 4, 4)),
    ],
)
def test_every_kind_of_convolution_is_folded(layer, kind, shape, graphs):
    dtype = layer.weight.dtype
    model = nn.Sequential(layer, norm(layer.out_channels, kind, affine=False, eps=0.1)).to(dtype)
    fast = quick(model, np.random.default_rng(0).normal(size=(1, *shape)))
    assert count_norms(graphs[-1]) == 0
    assert_same(fast, model, torch.randn(3, *shape, dtype=dtype))


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(3, 13), st.integers(3, 9)),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.booleans(),
)
def test_winograd_is_a_convolution(shape, padding, has_bias):
    x, weight = torch.randn(shape), torch.randn(5, shape[1], 3, 3)
    bias = torch.randn(5) if has_bias else None
    found = winograd.convolve(x, bias, padding, *winograd.prepare(weight, list(shape), padding))
    torch.testing.assert_close(found, F.conv2d(x, weight, bias, 1, padding), rtol=0, atol=1e-4)


def test_compiled_network_takes_any_batch_size_and_suits_predict(graphs):
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), norm(32), nn.ReLU())
    fast = ferry.optimize_for_inference(model, images(4, 32))
    assert fast.steps == (*UNCOMPILED, COMPILE, WINOGRAD)
    assert winograd.convolve in [node.target for node in graphs[-1].graph.nodes]
    graphs.clear()
    for rows in range(1, 16):
        assert_same(fast, model, images(rows, 32))
    x = images(11, 32)
    for batch_size in (None, 5):
        found = ferry.predict(fast, x.double().numpy(), batch_size=batch_size)
        np.testing.assert_allclose(found, model(x).detach(), atol=1e-4)
    assert not graphs


def test_compiled_transformer_with_keywords():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 20}
    model = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))

    def tokens(rows):
        mask = torch.arange(7) < torch.randint(1, 8, (rows, 1))
        return {"input_ids": torch.randint(20, (rows, 7)), "attention_mask": mask.long()}

    example = {"input_ids": np.ones((2, 7), "int64"), "attention_mask": np.ones((2, 7), "int64")}
    fast = ferry.optimize_for_inference(model, example)
    assert fast.steps == (PACK, COMPILE)
    for rows in (1, 5):  # The example had no padding.
        assert_same(fast, model, **tokens(rows))
    for bad in (20, -1):
        with pytest.raises(IndexError, match=f"{bad} is out of range"):
            fast(**tokens(5) | {"input_ids": torch.full((5, 7), bad)})


def test_an_encoder_that_zeroes_padding_is_not_traced():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    with pytest.warns(RuntimeWarning, match="enable_nested_tensor=False"):
        assert ferry.optimize_for_inference(model, torch.randn(2, 5, 8)).steps == ()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="it cannot trace the fused layer")
def test_sequence_length_may_vary(graphs):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    fast = quick(model, {"src": torch.randn(2, 5, 8)})
    graphs.clear()
    for length in range(2, 14):
        assert_same(fast, model, src=torch.randn(3, length, 8))
    assert len(graphs) == 1


def test_structured_outputs_and_other_arguments():
    model = Structured()
    fast = quick(model, (images(2), np.ones(2)))
    assert fast.steps == UNCOMPILED
    assert_same(fast, model, images(3), torch.rand(3))
    assert_same(fast, model, images(2, size=9), scale=torch.rand(2), name="b")
    assert_same(fast, model, images(0), torch.rand(0))
    assert fast(images(2), torch.rand(2))[1].features.is_contiguous()


def test_untraceable_control_flow_gives_one_warning_and_both_branches():
    model = BranchesOnValues()
    with pytest.warns(RuntimeWarning, match=f"{FOLD} and {PACK} and {COMPILE}") as caught:
        fast = ferry.optimize_for_inference(model, images(2).abs())
    assert len(caught) == 1
    assert fast.steps == (CHANNELS_LAST,)
    assert_same(fast, model, images(3).abs())
    assert_same(fast, model, -images(3).abs())


def test_a_failing_step_does_not_cost_the_others():
    model = Views()
    with pytest.warns(RuntimeWarning, match=CHANNELS_LAST) as caught:
        fast = quick(model, images(2))
    assert len(caught) == 1
    assert fast.steps == (FOLD,)
    assert_same(fast, model, images(3))


def test_a_step_that_changes_the_result_is_dropped():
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
        ([1.0, 1.0, 1.0], ()),
        ([1.5, 0.5, 1.5], (FOLD,)),
        ([0.99, 0.98, 0.9], UNCOMPILED),
        ([0.5, 1.0, 1.0], (CHANNELS_LAST,)),
    ],
)
def test_only_steps_that_pay_are_kept(ratios, kept, monkeypatch):
    ratios = iter(ratios)
    monkeypatch.setattr(Trial, "time_ratio", lambda *_: next(ratios))
    assert quick(Net(), images(2)).steps == kept


def test_the_callers_model_example_and_random_state_are_untouched(monkeypatch):
    monkeypatch.setattr(Trial, "time_ratio", real_time_ratio)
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


def test_a_model_with_state_comes_back_as_it_was():
    model = Counts()
    with pytest.warns(RuntimeWarning, match="change between calls"):
        fast = ferry.optimize_for_inference(model, torch.zeros(2))
    assert model.calls == 0
    assert fast(torch.zeros(1)).tolist() == [1]


def test_a_copy_that_still_depends_on_the_original_is_refused():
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


def test_a_hook_still_sees_the_unfolded_output():
    model, seen, x = Net(), {}, images(3)
    model.conv.register_forward_hook(lambda module, inputs, output: seen.update(conv=output))
    quick(model, images(2))(x)
    torch.testing.assert_close(seen["conv"], F.conv2d(x, model.conv.weight, model.conv.bias, 1, 1))


def test_new_weights_dtypes_gradients_and_pickling():
    model, other, x = Net().eval(), Net(), images(2)
    with torch.inference_mode():
        fast = quick(torch.compile(model, backend="eager"), x)
    twin = pickle.loads(pickle.dumps(fast))
    assert twin.steps == UNCOMPILED

    leaf = x.clone().requires_grad_()
    gradients = [torch.autograd.grad(net(leaf).square().sum(), leaf) for net in (fast, model)]
    torch.testing.assert_close(*gradients)

    fast.module.load_state_dict(other.state_dict())
    assert_same(fast, other, x)
    assert_same(twin, model, x)
    assert_same(twin.double(), model.double(), x.double())


def test_threads_share_one_model():
    model, x = Net().eval(), images(12)
    with ThreadPoolExecutor(3) as pool:
        found = torch.cat(list(pool.map(quick(model, x[:2]), x.split([1, 2, 4, 5]))))
    torch.testing.assert_close(found, model(x))


def test_many_models_of_one_class_keep_their_own_weights():
    nets = [nn.Sequential(nn.Linear(3, 2)) for _ in range(10)]
    for fast, model in [(quick(model, torch.randn(2, 3)), model) for model in nets]:
        assert fast.steps == (PACK,)
        assert_same(fast, model, torch.randn(4, 3))


def test_a_dropped_model_frees_its_weights(graphs):
    fast = quick(Net(), images(2))
    held = [weakref.ref(item) for item in (fast.module.conv.weight, *graphs[-1].buffers())]
    graphs.clear()
    del fast
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in held] == [None] * len(held)


def test_bad_input_raises_the_models_error_and_endless_variety_stops_compiling(graphs):
    class Named(nn.Linear):
        def forward(self, x, name="a"):
            return {name: super().forward(x)}

    model = Named(3, 2)
    fast = quick(model, torch.randn(2, 3))
    with pytest.raises(RuntimeError, match="cannot be multiplied") as error:
        fast(torch.randn(2, 5))
    assert error.type is RuntimeError
    assert fast.steps == (PACK,)
    with pytest.warns(RuntimeWarning, match="uncompiled from now on") as caught:
        for name in "abcdefghijklmnop":
            assert_same(fast, model, torch.randn(2, 3), name)
    assert sum("uncompiled" in str(warning.message) for warning in caught) == 1
    assert len(graphs) <= 8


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
from torchferry._optimize.trial import Trial

def settings():
    return [
        dynamo.get_config_copy(), inductor.get_config_copy(), torch.get_num_threads(),
        torch.is_grad_enabled(), torch.backends.mkldnn.enabled, torch.get_rng_state().tolist(),
        torch.distributions.Distribution._validate_args,
    ]

Trial.time_ratio = lambda *_: 0.5
model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.Tanh()).eval()
x = torch.randn(5, 32, 6, 6)
before = settings()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    fast = ferry.optimize_for_inference(model, x[:2])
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
    assert tuple(steps) == UNCOMPILED
    assert "C++ compiler" in warning
