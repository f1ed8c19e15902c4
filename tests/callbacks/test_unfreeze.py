import pytest
import torch
from awkward import assert_same_weights
from fitting import fit, twins, x, y
from jobs import At
from resuming import crash
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau

import torchferry as ferry
from torchferry.callbacks import Checkpoint, Schedule, Unfreeze


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))


def network():
    return nn.Sequential(nn.Sequential(block(), block()), nn.Linear(4, 3))


@pytest.mark.parametrize("start", ["train", "eval", "frozen", "named"])
def test_it_equals_a_hand_loop(start):
    model, reference = twins(network)
    model.train(start != "eval")[0].requires_grad_(start != "frozen")
    head = model[1].named_parameters() if start == "named" else model[1].parameters()
    optimizer = torch.optim.AdamW(head, lr=0.1)
    callbacks = [
        Schedule(lambda total: CosineAnnealingLR(optimizer, total)),
        Unfreeze(model[0], epoch=2, lr=0.01),
    ]
    torch.manual_seed(1)
    fit(model, shuffle=False, optimizer=optimizer, epochs=4, callbacks=callbacks)

    groups = [
        {"params": reference[1].parameters()},
        {"params": reference[0].parameters(), "lr": 0.01},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.1)
    scheduler = CosineAnnealingLR(optimizer, 4)
    torch.manual_seed(1)
    for epoch in range(4):
        reference[0].requires_grad_(epoch >= 2).train(epoch >= 2)
        ferry.optimizer_step(optimizer, lambda: cross_entropy(reference(x), y))
        scheduler.step()
    assert_same_weights(model, reference)
    assert {layer.training for layer in model.modules()} == {start != "eval"}


@pytest.mark.parametrize(("outer", "inner"), [(1, 2), (2, 1), (0, 1)])
def test_a_submodule_follows_its_own_callback(outer, inner):
    model, seen = network(), []
    for part in model[0]:
        part.register_forward_pre_hook(
            lambda part, _: seen.append((part[1].training, part[0].weight.requires_grad))
        )
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
    callbacks = [
        Unfreeze(model[0], epoch=outer, lr=0.2),
        Unfreeze(model[0][1], epoch=inner, lr=0.3),
    ]
    fit(model, optimizer=optimizer, epochs=3, callbacks=callbacks)
    assert seen == [(epoch >= first,) * 2 for epoch in range(3) for first in (outer, inner)]
    groups = [(len(group["params"]), group["lr"]) for group in optimizer.param_groups]
    assert groups == [(2, 0.1), (4, 0.2), (4, 0.3)]


def test_with_several_optimizers_the_weights_that_none_has_join_the_first():
    model = network()
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model[1], model[0][0])]
    before = [weight.clone() for weight in model[0].parameters()]
    fit(model, optimizer=optimizers, epochs=2, callbacks=[Unfreeze(model[0], epoch=1)])
    assert [[len(g["params"]) for g in each.param_groups] for each in optimizers] == [[2, 4], [4]]
    assert not torch.equal(before[0], model[0][0][0].weight)
    assert not torch.equal(before[4], model[0][1][0].weight)


def script(folder, kind, steps=12, extra=(), model=None):
    ferry.rng.seed(0)
    model = model or network().train(kind is torch.optim.Adam)
    optimizer = kind(model[1].parameters(), lr=0.05)
    callbacks = [Unfreeze(model[0], epoch=2, lr=0.01), Unfreeze(model[0][1], epoch=1), *extra]
    if kind is torch.optim.Adam:
        callbacks.append(Schedule(lambda total: OneCycleLR(optimizer, [0.1, 0.01, 0.02], 12)))
    callbacks.append(Checkpoint(folder, every_steps=2))
    options = {"steps": steps, "epochs": None, "batch_size": 7, "progress": False}
    fit(model, optimizer=optimizer, valid=(x, y), callbacks=callbacks, **options)
    return model


@pytest.mark.parametrize("kind", [torch.optim.Adam, AdamWScheduleFree])
def test_it_resumes_before_at_and_after_the_thaw(tmp_path, kind):
    for stop in (1, 3, 4, 6, 7):
        script(tmp_path / "parts", kind, stop)
    with pytest.raises(KeyError):
        script(tmp_path / "parts", kind, extra=[At(11, crash)])
    assert_same_weights(script(tmp_path / "parts", kind), script(tmp_path / "whole", kind))


def test_it_resumes_on_the_model_that_a_crash_left_thawed(tmp_path):
    ferry.rng.seed(0)
    model, kind = network(), torch.optim.Adam
    script(tmp_path / "parts", kind, 2, model=model)
    with pytest.raises(KeyError):
        script(tmp_path / "parts", kind, extra=[At(4, crash)], model=model)
    ferry.rng.seed(0)
    whole = script(tmp_path / "whole", kind, model=network())
    assert_same_weights(script(tmp_path / "parts", kind, model=model), whole)


def test_it_can_be_added_to_a_run_that_goes_on(tmp_path):
    for epochs in (1, 2):
        model = network()
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
        added = [Unfreeze(model[0], epoch=1, lr=0.2)] * (epochs - 1)
        fit(model, optimizer=optimizer, epochs=epochs, callbacks=[Checkpoint(tmp_path), *added])
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.2]


def test_a_recipe_goes_on_through_the_thaw():
    def recipe(model):
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
        return ferry.Recipe(
            lambda _: {"loss": ferry.optimizer_step(optimizer, lambda: cross_entropy(model(x), y))},
            [0, 0],
            parts={"model": model.eval(), "optimizer": optimizer},
            callbacks=[Unfreeze(model[0], epoch=1, lr=0.01)],
        )

    model, whole = twins(network)
    torch.manual_seed(1)
    recipe(whole).run(2)
    torch.manual_seed(1)
    in_parts = recipe(model)
    for steps in range(5):
        in_parts.run(steps=steps)
    assert_same_weights(model, whole)


def test_mistakes_are_named():
    model = network()

    def run(optimizer, *callbacks, lr=None, module=model[0]):
        fit(model, optimizer=optimizer, callbacks=[*callbacks, Unfreeze(module, epoch=1, lr=lr)])

    def head(kind=torch.optim.SGD):
        return kind(model[1].parameters(), lr=0.1)

    for make, monitor in ((lambda o: CosineAnnealingLR(o, 5), None), (ReduceLROnPlateau, "loss")):
        optimizer = head()
        with pytest.raises(ValueError, match="lambda total_steps"):
            run(optimizer, Schedule(make(optimizer), every="epoch", monitor=monitor))
        assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="already has weights"):
        run(torch.optim.SGD(model.parameters(), lr=0.1), lr=0.01)
    with pytest.raises(ValueError, match="LBFGS"):
        run(head(torch.optim.LBFGS))
    with pytest.raises(ValueError, match="not part of"):
        run(head(), module=block())
    with pytest.raises(ValueError, match="same module"):
        run(head(), Unfreeze(model[0], epoch=2))
    assert all(weight.requires_grad for weight in model.parameters())
    with pytest.raises(TypeError, match="takes a module"):
        Unfreeze(model.parameters(), epoch=1)
    with pytest.raises(ValueError, match="no weights"):
        Unfreeze(nn.ReLU(), epoch=1)
    with pytest.raises(ValueError, match="lr must"):
        Unfreeze(model, epoch=1, lr=-1)


def test_a_small_checkpoint_leaves_the_module_out_only_until_the_thaw(tmp_path):
    def run(folder, epochs):
        ferry.rng.seed(0)
        model = network()
        optimizer = torch.optim.Adam(model[1].parameters(), lr=0.1)
        callbacks = [Checkpoint(folder, trainable_only=True), Unfreeze(model[0], epoch=1)]
        fit(model, optimizer=optimizer, epochs=epochs, callbacks=callbacks)
        return model, "0.0.0.weight" in torch.load(max(folder.glob("step-*")))["parts"]["model"]

    models, is_saved = zip(*(run(tmp_path, epochs) for epochs in (1, 2, 3)), strict=True)
    assert is_saved == (False, True, True)
    assert_same_weights(models[-1], run(tmp_path / "whole", 3)[0])


def test_one_peak_for_groups_of_different_rates_raises_and_a_list_runs_twice():
    def run(model, optimizer, peak):
        schedule = Schedule(lambda total: OneCycleLR(optimizer, peak, total_steps=total))
        callbacks = [Unfreeze(model[0], epoch=1, lr=0.01), schedule]
        fit(model, optimizer=optimizer, epochs=4, callbacks=callbacks)
        return [group["max_lr"] for group in optimizer.param_groups]

    model = network()
    with pytest.raises(ValueError, match="a rate for each"):
        run(model, torch.optim.AdamW(model[1].parameters(), lr=0.1), 0.1)
    optimizer = torch.optim.AdamW(model[1].parameters(), lr=0.1)
    assert run(model, optimizer, [0.1, 0.01]) == run(model, optimizer, [0.1, 0.01]) == [0.1, 0.01]


def test_muon_is_refused_the_vectors_at_the_start():
    model = network()
    optimizers = [torch.optim.Muon([model[1].weight]), torch.optim.AdamW([model[1].bias])]
    with pytest.raises(ValueError, match="other optimizer first"):
        fit(model, optimizer=optimizers, callbacks=[Unfreeze(model[0], epoch=2)])


def test_freezing_a_tied_head_too_is_named():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3, bias=False))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="tied"):
        fit(model, (y, y), callbacks=[Unfreeze(model[0], epoch=1)])
    assert model[0].weight.requires_grad
