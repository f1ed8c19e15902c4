import pytest
import torch

import torchferry as ferry

t = torch.arange(6.0).reshape(3, 2)


def test_find_batch_size_tells_samples_from_fields():
    images = [torch.ones(3, 4, 4), torch.ones(3, 5, 5)]
    assert ferry.find_batch_size(images) == ferry.find_batch_size({"x": images}) == 2
    assert ferry.find_batch_size([[t, t], t[:, 0]]) == 3


def test_find_device_looks_into_modules():
    assert ferry.find_device(("a", torch.nn.Linear(1, 1, device="meta"))).type == "meta"


def test_finders_refuse_an_empty_batch():
    for find in (ferry.find_batch_size, ferry.find_device, ferry.first_leaf):
        with pytest.raises(ValueError, match="no "):
            find({"x": ()})
