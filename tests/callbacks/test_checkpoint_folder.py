import errno
import tempfile
from pathlib import Path

import jobs
import pytest
import torch
from jobs import At, be_refused, train
from resuming import crash

from torchferry.callbacks import Checkpoint


def test_a_folder_serves_one_run_at_a_time(tmp_path):
    def intrude(state):
        be_refused(tmp_path)
        assert jobs.finish(be_refused, tmp_path) == 0

    own = Checkpoint(tmp_path, best="loss")
    with pytest.raises(KeyError):
        train(tmp_path, epochs=2, callbacks=[own, At(2, intrude), At(7, crash)])
    assert not list(tmp_path.glob(".*"))
    assert train(tmp_path, epochs=2)[1].epoch == 2


def test_a_read_only_folder_loads_but_is_refused_before_a_step(tmp_path, monkeypatch):
    def refuse(**options):  # Permissions do not bind root.
        raise OSError(errno.EROFS, "Read-only file system")

    train(tmp_path, epochs=1)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert train(tmp_path, epochs=1)[1].steps_done == 5
    with pytest.raises(OSError, match="cannot write to its folder"):
        train(tmp_path, epochs=2, callbacks=[At(6, crash)])


@pytest.mark.parametrize("log", ["history", "evaluations"])
@pytest.mark.parametrize("value", [[[0.5, 2**70], (None, "é", True)], {1}, b"", Path("a")])
def test_whatever_a_log_holds_is_stored_and_resumed(tmp_path, log, value):
    note = At(6, lambda state: getattr(state, log)[0].update(note=value, again=value))
    options = {"epochs": 2, "valid": jobs.columns()}
    _, state = train(tmp_path, callbacks=[note], **options)
    stored = torch.load(tmp_path / "step-000000010.pt", weights_only=True)[log]
    assert stored == getattr(state, log) or not isinstance(value, list)
    _, resumed = train(tmp_path, **options)
    assert (resumed.history, resumed.evaluations) == (state.history, state.evaluations)


def test_a_warning_that_is_raised_is_not_taken_for_damage(tmp_path):
    train(tmp_path, epochs=2)
    newest = tmp_path / "step-000000010.pt"
    torch.save(torch.load(newest), newest, pickle_protocol=3)
    with pytest.raises(UserWarning, match="pickle protocol 3"):
        train(tmp_path, epochs=3)
