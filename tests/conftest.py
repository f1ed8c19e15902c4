import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch import nn

import torchferry as ferry

pytest.register_assert_rewrite("predicting", "recipes", "stored_results")

settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
os.environ.setdefault("MPLBACKEND", "Agg")


# Without an accelerator, `make test` runs these on the simulated one, in a process of their own.
collect_ignore = [] if torch.accelerator.is_available() else ["device"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("end_to_end", "optimize"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def default_device():
    """Tests compare with hand loops on the CPU, also where there is an accelerator."""
    ferry.set_default_device("cpu")
    yield
    ferry.set_default_device(None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def net():
    """A model in training mode, for the rows in predicting.py."""
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5))


@pytest.fixture(params=[None, 1, 2, 5])
def size(request):
    """Batch sizes for the five rows in predicting.py."""
    return request.param
