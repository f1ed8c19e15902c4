import numpy as np
import pytest
import torch
from predicting import close, expected, x
from torch import nn

import torchferry as ferry
from torchferry import Field, predict, prepare_batch


@pytest.mark.parametrize(
    ("model", "inputs", "hint"),
    [
        (nn.Linear(4, 3), np.ones((3, 4), int), "astype"),
        (nn.Conv2d(1, 1, 1), np.ones((3, 1, 2, 2), np.uint8), "pixels"),
    ],
)
def test_integer_features_get_a_note(model, inputs, hint):
    with pytest.raises(RuntimeError) as caught:
        ferry.predict(model, inputs)
    assert [hint in note for note in caught.value.__notes__] == [True]


def test_prepare_decides_each_arguments_dtype_and_kind(net):
    def model(rows, ids, scale, meta):
        assert (rows.dtype, ids.dtype, type(meta)) == (torch.float32, torch.float64, np.ndarray)
        return net(rows) * scale

    prepare = prepare_batch("x", Field("x", dtype="float64"), "scale", Field("x", move=False))
    close(predict(model, iter([{"x": x, "scale": 2}]), prepare=prepare), 2 * expected(net))


def test_call_may_take_gradients(net):
    def saliency(model, rows):
        with torch.enable_grad():
            return torch.autograd.grad(model(rows.requires_grad_()).sum(), rows)[0]

    close(predict(net, x, call=saliency), net[0].weight.detach().sum(0).expand(5, 3))
