import pytest
import torch

import torchferry as ferry

t = torch.ones(2)


def test_default_device():
    ferry.set_default_device(None)
    before = ferry.default_device()
    try:
        ferry.set_default_device("meta")
        with pytest.raises(ValueError, match="absent"):
            ferry.set_default_device("cuda:99")
        assert ferry.to_device(t).is_meta
        assert torch.ones(1).is_cpu
    finally:
        ferry.set_default_device(None)
    assert ferry.default_device() == before
