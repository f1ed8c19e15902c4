"""OpenVINO gets the operations and values on which it agrees with torch, and no others."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from optimizing import Function, assert_same
from torch import nn

import torchferry as ferry
from torchferry._optimize import openvino_ops
from torchferry._optimize.openvino_graph import OpenVinoGraph

SHAPE = (3, 4, 6, 6)


def optimize(model, example):
    return ferry.optimize_for_inference(model, example, backend="openvino")


@pytest.fixture
def runs(monkeypatch):
    """An entry for each call whose result came from OpenVINO."""
    seen, call = [], OpenVinoGraph.__call__
    monkeypatch.setattr(OpenVinoGraph, "__call__", lambda *a: (call(*a), seen.append(1))[0])
    return seen


def moving(x, n):
    mask, index = n > 0, (n[:, 0, 0] > 0).long()
    return [
        *x.chunk(2, 1), *x.split(3, 1), *x.split([1, 3], 1), *x.unbind(1), x[:, 1], x[..., ::2],
        x.narrow(1, 1, 2), x.transpose(1, 3).contiguous(),
        x.detach().permute(0, 2, 1, 3), F.dropout(x, training=False).flatten(1).t(),
        x[:, :1].expand(-1, 3, -1, -1), x[:, :1].expand_as(x), x[:, :1].squeeze(1).unsqueeze(3),
        x.reshape(-1, 8), x.unflatten(1, (2, 2)), x.view(-1).view_as(n), x.clone().flip(2),
        torch.cat([x, x], 1), torch.stack([n, n], 2), x.repeat(1, 2, 1, 1), x.roll(2, 3),
        F.pad(x, (1, 2), value=3), F.pad(x, (1, 2, 0, 1), "reflect"), F.pixel_shuffle(x, 2),
        torch.where(mask, x, 1), x.masked_fill(mask, -5), n.masked_fill(mask, 7),
        F.embedding(index, x[0, 0]), x[:, 0, 0].gather(1, index), x[:, index[0]],
        x.index_select(2, index[0]), torch.full_like(x, 2) + torch.ones_like(x) * x,
        torch.zeros_like(x) + x.new_ones(6) * x + x.new_zeros(6),
        x.bool(), n.float(), n.int(), n.bool(), mask.type_as(x), mask.long(),
        x == 0, x != 1, x < n, x <= 1, n > 2**22, n >= 1, (mask & (x > 0)) | ~(x < 1),
    ]  # fmt: skip


def elementwise(x, n):
    size = x.abs() + 1e-9
    return [
        x + n, x - 1, 1 - x, -x, x * n, x / 3, x / size, n / 7, n / (2 * n + 1), x**2, x**3,
        x.square(), x.clamp(-1, 2), x.clamp_min(0), x.maximum(-x), x.minimum(-x), size.log(),
        size.sqrt(), size.rsqrt(), x.clamp(max=40).exp(), F.elu(x), F.gelu(x),
        F.gelu(x, approximate="tanh"), F.hardsigmoid(x), F.hardswish(x), F.hardtanh(x),
        F.leaky_relu(x), F.prelu(x, torch.full((4,), 0.2)), x.relu(), F.relu6(x), x.sigmoid(),
        x.masked_fill(n > -2, torch.finfo().min).softmax(-1), F.silu(x), x.tanh(),
        x.softmax(1), x.log_softmax(-1), (x * 2).add_(x).relu_(),
        n + 1, n - 3, 5 - n, n * 3, n.clamp(min=1), n.argmax(1), x.argmax(-1),
        n.clamp(-999, 999).sum(1), n.clamp(-999, 999).cumsum(-1), (x > 0).sum(-1),
        x.amax(1), size.sum(1), size.mean((2, 3)), size.cumsum(1), F.normalize(x),
        F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x[:, 0], 2), F.avg_pool2d(size, 3, 2, 1),
        F.adaptive_avg_pool2d(size, (1, 4)), F.adaptive_avg_pool1d(size[:, 0], 1),
        F.interpolate(x, scale_factor=3), F.interpolate(size, (9, 7), mode="bilinear"),
    ]  # fmt: skip


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.ModuleList(
            [
                *(nn.Linear(6, 2), nn.Conv2d(4, 2, 3), nn.ConvTranspose2d(4, 2, 3, 2)),
                *(nn.Conv3d(1, 2, 2), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)),
                *(nn.LayerNorm((6, 6)), nn.RMSNorm(6)),
            ]
        )
        self.conv = nn.Conv1d(6, 2, 3)
        self.recurrent = nn.ModuleList(kind(6, 2, batch_first=True) for kind in (nn.LSTM, nn.GRU))

    def forward(self, x, n):
        y, flat, weight = x.tanh(), x.reshape(-1, 6), self.plain[0].weight.t()
        return [
            *(layer(x[:, None] if type(layer) is nn.Conv3d else x) for layer in self.plain),
            *(layer(y[:, 0])[0] for layer in self.recurrent),
            *(self.conv(x[:, 0]), x @ weight, flat.mm(weight), x[:, 0].bmm(x[:, 1])),
            *(torch.addmm(weight[0], flat, weight), torch.einsum("abcd,de->aecb", x, weight)),
            F.scaled_dot_product_attention(y, y, x, (n > -2) * torch.finfo().min),
            F.scaled_dot_product_attention(y, y, x, scale=0.3),
            F.scaled_dot_product_attention(y, y, x, is_causal=True),
            F.scaled_dot_product_attention(y, y, x, (n > 0) | torch.eye(6, dtype=torch.bool)),
        ]


def extremes():
    """Floats of every size that a graph takes, with integers up to the limit, ties and zeros."""
    special = torch.tensor([0, -0.0, 1, -1, 0.5, 3, -3, 6, 20, -20, 88.8, -104, 1e-8, 1e6])
    for seed, scale in enumerate([1e-12, 1e-4, 1, 30, 1e4, 1e7, 1e11, None]):
        torch.manual_seed(seed)
        x = torch.randn(SHAPE) * scale if scale else special[torch.randint(len(special), SHAPE)]
        yield x, torch.randint(-(8**seed), 8**seed + 1, SHAPE)


@torch.no_grad()
def test_every_listed_operation_agrees_with_torch_on_extreme_values(runs):
    tried = set()
    for model in (Function(moving), Function(elementwise), Layers().eval()):
        fast = optimize(model, (torch.randn(SHAPE), torch.randint(-5, 5, SHAPE)))
        for exported in itertools.chain(*fast._runner.exports.values()):
            tried |= set(map(openvino_ops._name, exported.program.graph.nodes))
        for x, n in extremes():
            runs.clear()
            for number, (found, wanted) in enumerate(zip(fast(x, n), model(x, n), strict=True)):
                # A sum of products is exact at the scale of its terms, the rest at its own or 1.
                scale = wanted.abs().max() if isinstance(model, Layers) else 0.1
                exact = not wanted.is_floating_point()
                rtol, atol = (0, 0) if exact else (1e-4, 1e-5 * float(scale))
                where = f"Output {number} up to {x.max():.1g}: {{}}".format
                torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol, msg=where)
            assert runs
    lists = [value for value in vars(openvino_ops).values() if isinstance(value, set)]
    assert set().union(*lists) - tried == set()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.long(),
        lambda x, n: x % 3,
        lambda x, n: x.log1p(),
        lambda x, n: x.sin(),
        lambda x, n: x**0.3,
        lambda x, n: (x.double() - 1e9).float(),
        lambda x, n: x.div(2, rounding_mode="floor"),
        lambda x, n: x.view(torch.int32),
        lambda x, n: n % 1000,
        lambda x, n: n // 3600,
        lambda x, n: n.to(torch.uint8),
        lambda x, n: F.interpolate(x, size=(22, 46)),
        lambda x, n: ((y := x + 1)[:, 0].relu_(), y)[1],
    ],
)
def test_any_other_operation_leaves_the_model_in_torch(function):
    example = torch.rand(SHAPE), torch.randint(9, SHAPE)
    with pytest.warns(RuntimeWarning, match="not known to agree"):
        assert optimize(Function(function), example).steps == ()


def test_small_integers_do_not_wrap_in_openvino_so_they_stay_in_torch():
    with pytest.warns(RuntimeWarning, match="not known to agree"):
        assert optimize(Function(lambda n: n + 200), torch.ones(4, dtype=torch.uint8)).steps == ()


@pytest.mark.parametrize("table", [[1.0, torch.nan], [1, 2**40]])
def test_a_weight_that_openvino_would_change_leaves_the_model_in_torch(table):
    model = nn.Embedding.from_pretrained(torch.tensor(table)[:, None])
    with pytest.warns(RuntimeWarning, match="a weight holds"):
        assert optimize(model, torch.zeros(3, dtype=torch.long)).steps == ()


def attend(x, mask):
    return F.scaled_dot_product_attention(*[torch.ones(len(x), 1, 8, 2)] * 3, mask[:, None, None])


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: x, [torch.nan, torch.inf]),
        (lambda x: x * x - x * x, [1e30]),
        (lambda x: x.log(), [-1.0]),
        (lambda x: x.sqrt(), [-1.0]),
        (lambda x: x.rsqrt() * x, [0.0, -1.0]),
        (lambda x: x / x, [0.0]),
        (lambda x: x.exp() * 0, [100.0]),
        (lambda x: x.masked_fill(x < 0, -torch.inf).softmax(1), [-1.0]),
        (lambda x: x.masked_fill(x < 0, -torch.inf).log_softmax(1), [-1.0]),
        (lambda x: attend(x, x > 0), [-1.0]),
        (lambda x: attend(x, x.masked_fill(x < 0, -torch.inf)), [-1.0]),
        (lambda n: n + 1, [2**24, 2**40]),
        (lambda n: n * n, [2**16 + 1]),
        (lambda n: n.sum(1), [2**23 - 1]),
        (lambda n: n.cumsum(1), [2**23 - 1]),
    ],
)
def test_values_outside_an_operations_domain_run_in_torch(function, values, runs):
    # A ReLU would hide a NaN from any check of the output.
    model = Function(lambda x: function(x).relu() if x.is_floating_point() else function(x))
    x = torch.randint(1, 9, (3, 8)).to(torch.tensor(values).dtype)
    fast = optimize(model, x)
    assert fast.steps == ("OpenVINO",)
    runs.clear()
    for x[1] in values:
        torch.testing.assert_close(fast(x), model(x), equal_nan=True, rtol=0, atol=0)
    assert not runs and fast.steps == ("OpenVINO",)


def test_an_infinite_constant_stays_infinite():
    fast = optimize(Function(lambda x: x.masked_fill(x < 0, -torch.inf)), torch.ones(2))
    assert fast(torch.tensor([1.0, -1.0])).tolist() == [1, -torch.inf]


@pytest.mark.parametrize("pick", [lambda x, i: x.gather(1, i[:, None]), lambda x, i: x[:, i]])
def test_an_index_out_of_range_raises(pick):
    fast = optimize(Function(pick), (torch.randn(2, 3), torch.arange(2)))
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        fast(torch.randn(2, 3), torch.tensor([0, 3]))
    assert fast.steps == ("OpenVINO",)


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.5}


@pytest.mark.parametrize("kind", ["XLMRoberta", "MPNet"])
def test_text_encoders_run_in_openvino_at_any_length(kind, runs):
    def tokens(length):
        mask = torch.arange(length) < torch.tensor([[length], [1]])
        return {"input_ids": torch.randint(2, 20, mask.shape), "attention_mask": mask.long()}

    model = getattr(hf, f"{kind}Model")(getattr(hf, f"{kind}Config")(vocab_size=20, **SIZES))
    fast = optimize(model, tokens(5))
    runs.clear()
    for length in (3, 300):  # MPNet's buckets of distances end at 128.
        assert_same(fast, model, **tokens(length))
    assert len(runs) == 2


@pytest.mark.parametrize(
    "config",
    [
        hf.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1], embedding_size=8),
        hf.ViTConfig(image_size=32, patch_size=8, **SIZES),
    ],
    ids=["ResNet", "ViT"],
)
def test_image_classifiers_run_in_openvino(config, runs):
    model = hf.AutoModelForImageClassification.from_config(config)
    fast = optimize(model, torch.randn(2, 3, 32, 32))
    runs.clear()
    assert_same(fast, model, torch.randn(3, 3, 32, 32))
    assert runs
