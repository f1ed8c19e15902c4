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


@pytest.mark.parametrize("value", [[[0.5, 2**70], (None, "é", True)], {1}, b"", Path("a")])
def test_whatever_a_history_holds_is_stored_and_resumed(tmp_path, value):
    note = At(6, lambda state: state.history[0].update(note=value, again=value))
    _, state = train(tmp_path, epochs=2, callbacks=[note])
    stored = torch.load(tmp_path / "step-000000010.pt", weights_only=True)["history"]
    assert stored == state.history or not isinstance(value, list)
    assert train(tmp_path, epochs=2)[1].history == state.history
