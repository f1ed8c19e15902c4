"""Tests that run on whichever accelerator the process has: a real one, or the simulated one."""

from contextlib import ExitStack

import pytest
import torch
from simulated_device import configured

import torchferry as ferry
from torchferry._convert import devices, move

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
KIND = ACCELERATOR.type if ACCELERATOR else None


def pytest_collection_modifyitems(config, items):
    if KIND != "sim":
        left_out = [item for item in items if item.get_closest_marker("simulated")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if KIND is None:
        pytest.fail("There is no accelerator. `make test` runs these on the simulated one.")
    if item.get_closest_marker("cuda") and KIND != "cuda":
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def default_device():
    """Here "auto" means the accelerator."""
    torch.manual_seed(0)
    ferry.set_default_device(None)


@pytest.fixture
def device():
    return torch.device(KIND, 0)


@pytest.fixture
def simulate():
    """`simulate(float64=False)` changes the simulated device for the rest of the test."""

    def forget_capabilities():
        for cached in (devices._has_float64, devices.copies_async, devices._present, move.mover):
            cached.cache_clear()

    with ExitStack() as stack:
        stack.callback(forget_capabilities)
        forget_capabilities()
        yield lambda **settings: stack.enter_context(configured(**settings))
