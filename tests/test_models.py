import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from torchferry import models


class Block(models.Module):
    def __init__(self, width):
        self.layer = nn.Linear(width, width)
        self.register_buffer("shift", torch.ones(width))

    def forward(self, x):
        return self.layer(x) + self.shift


def ids(items):
    return [id(item) for item in items]


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def changed(model, before):
    return {name for name, now in model.state_dict().items() if not now.equal(before[name])}


def sevens(weight):
    weight.fill_(7)


def test_module_needs_no_super_call_and_copies():
    block, x = Block(2), torch.randn(3, 2)
    assert list(block.state_dict()) == ["shift", "layer.weight", "layer.bias"]
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert twin(x).equal(block.layer(x) + 1)


def test_module_keeps_layers_set_before_a_super_call():
    class Late(Block):
        def __init__(self):
            self.first = nn.ReLU()
            super().__init__(2)
            models.Module.__init__(self)

    assert [name for name, _ in Late().named_children()] == ["first", "layer"]


@pytest.mark.parametrize("bases", [(models.Module, nn.PReLU), (nn.PReLU, models.Module)])
def test_module_mixes_with_other_bases(bases):
    mixed = type("Mixed", bases, {})
    assert (mixed().weight.shape, mixed(3).weight.shape) == ((1,), (3,))


def test_module_refuses_stray_arguments():
    with pytest.raises(TypeError, match="argument"):
        models.Module(3)


def test_unwrap_goes_through_every_wrapper(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    net = nn.Linear(2, 2)
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(torch.compile(net, backend="eager"))
        assert models.unwrap(torch.compile(wrapped, backend="eager")) is net
    finally:
        dist.destroy_process_group()


def test_unwrap_leaves_a_model_that_has_a_child_called_module():
    model = nn.ModuleDict({"module": nn.ReLU()})
    assert models.unwrap(model) is model


def test_parameters_of_nested_modules_come_once_and_in_order():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    first.bias.requires_grad_(False)
    for modules in ([first, (second, [first])], nn.Sequential(first, second)):
        assert ids(models.parameters(modules)) == ids([first.weight, first.bias, second.bias])
        assert ids(models.parameters(modules, trainable=True)) == ids([first.weight, second.bias])
        assert ids(models.parameters(modules, trainable=False)) == ids([first.bias])
    assert models.first_parameter(iter([nn.ReLU(), second])) is second.weight
    assert models.first_parameter(nn.ReLU()) is None


@pytest.mark.parametrize("bad", [{"net": nn.ReLU()}, nn.Linear(1, 1).parameters(), None])
def test_something_other_than_modules_raises(bad):
    with pytest.raises(TypeError, match="module or an iterable of modules"):
        models.parameters(bad)


def test_any_trainable_parameter_counts():
    net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    models.set_trainable(net[0], False)
    assert [models.is_trainable(part) for part in (net, net[0], nn.ReLU())] == [True, False, False]


def test_a_frozen_layer_stops_moving_at_once():
    net = nn.Linear(2, 1)
    optimizer = models.sgd(0.9)(net.parameters(), lr=0.1)
    net(torch.ones(2)).backward()
    before = snapshot(net)
    models.set_trainable(net, False)
    optimizer.step()
    assert not changed(net, before)


def test_thawing_takes_lazy_layers_and_skips_integers():
    net = nn.LazyLinear(1)
    net.codes = nn.Parameter(torch.zeros(1, dtype=torch.int8), requires_grad=False)
    models.set_trainable(net, False)
    models.set_trainable(net, True)
    assert [parameter.requires_grad for parameter in net.parameters()] == [True, True, False]
    with pytest.raises(TypeError, match="True or False"):
        models.set_trainable(net, "no")


def test_norm_parameters_cover_every_kind():
    biased = [nn.BatchNorm2d(2), nn.LayerNorm(2), nn.GroupNorm(1, 2), nn.SyncBatchNorm(2)]
    biased += [nn.InstanceNorm1d(2, affine=True), nn.LazyBatchNorm1d()]
    rms = nn.RMSNorm(2)
    net = nn.Sequential(nn.Linear(2, 2), *biased, rms, rms, nn.BatchNorm1d(2, affine=False))
    both = [parameter for norm in biased for parameter in (norm.weight, norm.bias)]
    assert ids(models.norm_parameters(net)) == ids([*both, rms.weight])
    assert ids(models.norm_parameters(net, bias=False)) == ids([*both[::2], rms.weight])


def test_visit_follows_the_order_of_modules():
    net, seen = nn.TransformerEncoderLayer(2, 1, 2), []
    models.visit(net, seen.append)
    assert seen == list(net.modules())


def test_visit_reaches_a_shared_module_once_after_all_its_parents():
    shared, seen = nn.ReLU(), []
    left, right = nn.Sequential(shared), nn.Sequential(shared)
    models.visit([shared, left, right, left], seen.append)
    assert (set(seen[:2]), seen[2:]) == ({left, right}, [shared])


def test_initialize_defaults_to_kaiming_normal():
    net = nn.Conv2d(3, 4, 3)
    torch.manual_seed(1)
    expected = nn.init.kaiming_normal_(torch.empty(4, 3, 3, 3))
    torch.manual_seed(1)
    models.initialize(net)
    assert net.weight.equal(expected)
    assert not net.bias.any()


def test_initialize_leaves_alone_what_it_should():
    frozen_weight, frozen_bias = nn.Linear(2, 2), nn.Linear(2, 2)
    frozen_weight.weight.requires_grad_(False)
    frozen_bias.bias.requires_grad_(False)
    computed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    net = nn.Sequential(frozen_bias, frozen_weight, nn.LayerNorm((2, 2)), nn.PReLU(), computed)
    net.position = nn.Parameter(torch.ones(2, 2))
    nn.init.ones_(net[2].bias)
    before = snapshot(net)
    models.initialize(net, sevens)
    assert changed(net, before) == {"0.weight"}


@pytest.mark.parametrize(
    "net", [nn.LSTM(2, 3, 2, bidirectional=True, proj_size=1), nn.MultiheadAttention(2, 1, kdim=3)]
)
def test_initialize_reaches_recurrent_and_attention_weights(net):
    for parameter in net.parameters():
        nn.init.ones_(parameter)
    models.initialize(net, sevens)
    for name, parameter in net.named_parameters():
        assert (parameter == (7 if "weight" in name else 0)).all(), name


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_the_padding_row_stays_zero_even_when_tied(kind):
    embedding, head, calls = kind(3, 2, padding_idx=-2), nn.Linear(2, 3), []
    head.weight = embedding.weight
    models.initialize([embedding, head], lambda weight: calls.append(sevens(weight)))
    assert embedding.weight.tolist() == [[7, 7], [0, 0], [7, 7]]
    assert len(calls) == 1
    assert not head.bias.any()


def test_a_lazy_layer_raises_before_anything_changes():
    first = nn.Linear(2, 2)
    before = snapshot(first)
    with pytest.raises(ValueError, match="LazyLinear has no weights yet"):
        models.initialize([first, nn.LazyLinear(1)])
    assert not changed(first, before)


def test_sgd_pickles_and_has_momentum():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = pickle.loads(pickle.dumps(models.sgd(0.5)))([weight], lr=1.0)
    weight.grad = torch.ones(())
    optimizer.step()
    optimizer.step()
    assert weight.item() == -2.5
    with pytest.raises(ValueError, match="momentum"):
        models.sgd(-1)
