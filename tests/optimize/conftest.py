import pytest

from torchferry._optimize.trial import Trial


@pytest.fixture(autouse=True)
def every_step_pays(monkeypatch):
    """No test depends on a clock."""
    monkeypatch.setattr(Trial, "time_ratio", lambda *_: 0.5)
