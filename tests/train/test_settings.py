import pytest
import torch
from fitting import fit, x
from torch import nn
from torch.optim import lr_scheduler

import torchferry as ferry
from torchferry.callbacks import Checkpoint, Schedule

SCHEDULERS = {
    "T_max": lr_scheduler.CosineAnnealingLR,
    "total_steps": lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, 0.1, n),
    "milestones": lambda optimizer, n: lr_scheduler.MultiStepLR(optimizer, [n]),
    "total_iters": lambda optimizer, n: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer, total_iters=n)]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_overridden_setting_is_named_and_an_unchanged_script_is_silent(tmp_path, name):
    def run(epochs, length=10, decay=0):
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=decay)
        callbacks = [Schedule(SCHEDULERS[name](optimizer, length), every="epoch")]
        fit(model, optimizer=optimizer, epochs=epochs, callbacks=[*callbacks, Checkpoint(tmp_path)])

    run(2)
    run(3, decay=0.0)
    for epochs in (4, 5):
        with pytest.warns(RuntimeWarning, match=name):
            run(epochs, length=20)
    with pytest.warns(RuntimeWarning, match=r"\[0\].weight_decay is 0 and not 0.1"):
        run(6, decay=0.1)
    run(7)


def test_an_optimizer_that_no_checkpoint_holds_warns(tmp_path):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters())

    class Holder:
        state_dict, load_state_dict = optimizer.state_dict, optimizer.load_state_dict

    def step(batch):
        ferry.optimizer_step(optimizer, lambda: model(x).sum())

    def run(folder, **parts):
        saving = [Checkpoint(tmp_path / folder)]
        ferry.Recipe(step, [0], parts={"model": model, **parts}, callbacks=saving).run(1)

    run("listed", optimizer=optimizer)
    run("held", holder=Holder())
    with pytest.warns(RuntimeWarning, match="Adam, that is not among its parts"):
        run("missing")
