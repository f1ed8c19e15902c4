import torch
from recipes import sgd

from torchferry import Recipe
from torchferry.callbacks import Schedule


def test_schedules():
    optimizers = [sgd() for _ in range(3)]
    schedulers = torch.optim.lr_scheduler
    plateau = schedulers.ReduceLROnPlateau(optimizers[2], factor=0.5, patience=0)
    callbacks = [
        Schedule(schedulers.ExponentialLR(optimizers[0], 0.5), every="step"),
        Schedule(schedulers.ExponentialLR(optimizers[1], 0.5), every="epoch"),
        Schedule(plateau, every="epoch", monitor="loss"),
    ]

    def step(batch):
        for optimizer in optimizers:
            optimizer.step()
        return {"loss": 1}

    Recipe(step, [0, 0], callbacks=callbacks).run(3)
    assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == [1 / 64, 1 / 8, 1 / 4]
