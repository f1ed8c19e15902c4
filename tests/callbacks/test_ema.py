import pytest
import torch
from fitting import fit, x
from jobs import network
from recipes import Counter
from torch import nn

from torchferry import Recipe
from torchferry.callbacks import EMA, Call, Checkpoint


def test_ema():
    model = Counter()
    ema = EMA(model, decay=0.5)
    Recipe.from_model(
        model, [0] * 3, optimizer=torch.optim.SGD(model.parameters(), 1), callbacks=[ema]
    ).run(1)
    assert ema.module.count.item() == 3 / 2 + 2 / 4 + 1 / 8
    assert not ema.module.training


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_average_of_16_bit_weights_moves_and_resumes(tmp_path, dtype):
    def run(folder, steps):
        model = nn.Linear(1, 1, bias=False, dtype=dtype)
        nn.init.ones_(model.weight)
        ema = EMA(model, 0.9999)

        def step(batch):
            nn.init.constant_(model.weight, 2)

        Recipe(step, [0] * 300, callbacks=[ema, Checkpoint(tmp_path / folder)]).run(steps=steps)
        return ema.state_dict()

    run("parts", 100)
    resumed, whole = run("parts", 300), run("whole", 300)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert whole["module"]["weight"].item() == pytest.approx(2 - 0.9999**300, abs=0.005)


class Merging(nn.Linear):
    """Holds `extra` within its weight while in eval mode, as LoRA layers may."""

    def __init__(self):
        super().__init__(4, 3)
        self.extra = nn.Parameter(torch.ones(3, 4))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.extra.data if mode else self.extra.data
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.extra.T if self.training else 0)


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("make", [network, Merging, lambda: nn.utils.weight_norm(nn.Linear(4, 3))])
def test_with_decay_0_evaluation_sees_the_average_predict_as_the_model(make):
    model = make()
    ema = EMA(model, 0)
    check = Call(lambda: torch.testing.assert_close(ema.module(x), model(x)), every_steps=1)
    fit(model, epochs=3, callbacks=[check, ema])
