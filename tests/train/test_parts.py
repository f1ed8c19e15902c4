import pytest
from fitting import fit, x, y
from jobs import At, finish, network, train_sharded
from torch import nn


def test_each_module_trains_in_its_mode_and_gets_it_back():
    model = nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), network())
    seen = []
    watch = At(1, lambda state: seen.append((model[0].training, model[1][1].training)))
    model[0].eval()
    fit(model, valid=(x, y), callbacks=[watch])
    assert (model[0].training, model.training) == (False, True)
    fit(model.eval(), callbacks=[watch])
    assert seen == [(False, True)] * 2
    assert not any(module.training for module in model.modules())


def test_a_pretrained_backbone_left_in_eval_mode_warns():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}
    backbone = BertModel(BertConfig(vocab_size=3, num_hidden_layers=1, **sizes)).eval()
    model = nn.ModuleList([backbone, nn.Linear(4, 3)])
    options = {"data": (y[:, None], y), "call": lambda m, ids: m[1](m[0](ids).pooler_output)}
    with pytest.warns(RuntimeWarning, match="'0' is being trained in eval mode"):
        fit(model, **options)
    backbone.requires_grad_(False)
    fit(model, **options)
    assert not backbone.training


def test_fsdp_is_refused(tmp_path):
    assert finish(train_sharded, tmp_path) == 0
