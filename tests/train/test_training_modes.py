import pytest
import torch
from awkward import assert_same_weights
from fitting import fit, twins, x, y
from jobs import At
from schedulefree import AdamWScheduleFree, ScheduleFreeWrapper
from torch import nn
from torch.nn.functional import cross_entropy

import torchferry as ferry
from torchferry.callbacks import EMA, Checkpoint, EarlyStopping


def frozen_backbone():
    backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    return nn.Sequential(backbone, nn.Linear(4, 3))


def test_a_thawed_backbone_is_woken_unless_its_modes_were_chosen():
    def by_hand(backbone):
        backbone.requires_grad_().train()[1].eval()

    for thaw, wanted in ((nn.Module.requires_grad_, True), (by_hand, False)):
        model, seen = frozen_backbone().eval(), []
        model[0].register_forward_pre_hook(lambda m, _, seen=seen: seen.append(m[1].training))
        fit(model, epochs=2, callbacks=[At(1, lambda _, thaw=thaw, m=model: thaw(m[0]))])
        assert seen == [False, wanted]
        assert not any(layer.training for layer in model.modules())


def test_a_thawed_backbone_that_the_script_put_in_eval_mode_warns():
    model = frozen_backbone()
    model[0].eval()
    with pytest.warns(RuntimeWarning, match="thawed submodule '0'"):
        fit(model, epochs=2, callbacks=[At(1, lambda _: model[0].requires_grad_())])


def test_adapters_in_a_loaded_model_warn_and_a_new_head_does_not():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4, "num_labels": 3}
    base = BertForSequenceClassification(BertConfig(vocab_size=3, num_hidden_layers=1, **sizes))
    base.eval().requires_grad_(False).classifier = nn.Linear(4, 3)
    fit(base, (y[:, None], y))
    base.classifier.requires_grad_(False)
    model = get_peft_model(base, LoraConfig(r=1, target_modules=["query"]))
    with pytest.warns(RuntimeWarning, match="bert' is being trained in eval mode"):
        fit(model, (y[:, None], y))
    fit(model.train(), (y[:, None], y))


def test_an_optimizer_with_modes_is_scored_saved_and_left_at_its_eval_weights(tmp_path):
    model, reference = twins()
    optimizer, ema = AdamWScheduleFree(model.parameters(), 0.1), EMA(model, 0)
    callbacks = [ema, EarlyStopping(patience=3), Checkpoint(tmp_path, best="valid_loss")]
    options = {"epochs": 3, "valid": (x, y), "shuffle": False, "callbacks": callbacks}
    state = fit(model, optimizer=optimizer, **options)

    plain = AdamWScheduleFree(reference.parameters(), 0.1)
    plain.train()
    for _ in range(3):
        ferry.optimizer_step(plain, lambda: cross_entropy(reference(x), y))
    plain.eval()
    assert not optimizer.param_groups[0]["train_mode"]
    assert state.metrics["valid_loss"] == pytest.approx(cross_entropy(reference(x), y).item())
    best = torch.load(tmp_path / "best.pt")["parts"]["model"]
    for weights in (model.state_dict(), ema.module.state_dict(), best):
        torch.testing.assert_close(weights, reference.state_dict(), rtol=0, atol=0)


def test_a_script_may_switch_its_optimizer_itself(tmp_path):
    class Switch:
        def on_epoch_start(self, state):
            optimizer.train()

        def on_epoch_end(self, state):
            optimizer.eval()

    models = twins()
    for model, callbacks in zip(models, ([], [Switch(), Checkpoint(tmp_path)]), strict=True):
        optimizer = AdamWScheduleFree(model.parameters(), 0.1)
        fit(model, optimizer=optimizer, epochs=5, shuffle=False, callbacks=callbacks)
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_a_recipe_goes_on_from_the_exact_training_weights():
    def recipe(model):
        optimizer = ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 0.1))
        return ferry.Recipe(
            lambda _: {"loss": ferry.optimizer_step(optimizer, lambda: model(x).square().mean())},
            [0] * 3,
            parts={"model": model, "optimizer": optimizer},
        )

    model, whole = twins()
    recipe(whole).run(4)
    in_parts = recipe(model)
    for epochs in range(1, 5):
        in_parts.run(epochs)
    assert_same_weights(model, whole)
