import pytest
import torch
from predicting import close, expected, t, x
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry
from torchferry import predict


@pytest.mark.slow
def test_a_tensor_loader_is_sliced(net, monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    close(predict(net, DataLoader(TensorDataset(t), 2)), expected(net))
    loader = DataLoader(TensorDataset(t, torch.arange(5)), 2, shuffle=True)
    result, rows = predict(net, loader, has_label=True)
    close(result, expected(net)[rows])


def test_a_shuffling_loader_is_refused(net):
    for loader in (DataLoader(t, shuffle=True), ferry.Batches(t, shuffle=True)):
        with pytest.raises(ValueError, match="could not be matched"):
            predict(net, loader)
        assert len(predict(net, iter(loader))) == 5


def test_nested_lists_of_default_collate_are_tuples():
    loader = DataLoader([((row, row), 0) for row in t], 2)
    close(predict(lambda a, b: a + b, loader, has_label=True)[0], 2 * x)
