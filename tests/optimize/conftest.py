import pytest

from torchferry._base import torch_private
from torchferry._optimize.search import Search


@pytest.fixture(autouse=True)
def every_step_pays(monkeypatch):
    """No test depends on a clock."""
    monkeypatch.setattr(Search, "time_ratio", lambda *_: 0.5)


@pytest.fixture
def without_inductor(monkeypatch):
    """Trace and freeze as usual, but run each graph uncompiled, which is many seconds quicker.

    The value is a list of the graphs so far.
    """
    graphs = []
    monkeypatch.setattr(torch_private, "inductor", lambda graph, *_: graphs.append(graph) or graph)
    return graphs
