import torch
from recipes import Counter

from torchferry import Recipe
from torchferry.callbacks import EMA


def test_ema():
    model = Counter()
    ema = EMA(model, decay=0.5)
    Recipe.from_model(
        model, [0] * 3, optimizer=torch.optim.SGD(model.parameters(), 1), callbacks=[ema]
    ).run(1)
    assert ema.module.count.item() == 3 / 2 + 2 / 4 + 1 / 8
    assert not ema.module.training
