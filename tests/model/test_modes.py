import pytest
import torch
from predicting import close, t, x
from torch import nn

from torchferry import predict
from torchferry._batch.placing import copied


@pytest.mark.parametrize("fails", [False, True])
def test_modes_and_statistics_are_left_as_they_were(fails):
    model = nn.Sequential(
        nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval(), nn.Linear(2 if fails else 3, 1)
    )
    before = copied(model.state_dict())
    if fails:
        with pytest.raises(RuntimeError, match="shapes"):
            predict(model, x)
    else:
        predict(model, x)
    assert [module.training for module in model.modules()] == [True, True, False, True]
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.is_grad_enabled()


def test_a_train_method_of_the_models_own_is_honoured():
    class Merging(nn.Module):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

        def forward(self, rows):
            return rows * self.merged

    model = nn.Sequential(Merging())
    close(predict(model, x), x)
    assert not model[0].merged


def test_a_model_that_caches_still_trains():
    model = nn.LazyLinear(1)
    predict(model, t)
    model(t).sum().backward()
    assert model.weight.grad is not None


def test_dropout_that_call_switches_on_is_switched_off_again(net):
    assert (predict(net.eval(), x, call=lambda model, rows: model.train()(rows)) == 0).any()
    assert not any(module.training for module in net.modules())
