import signal

import jobs
import pytest
from awkward import assert_same_weights
from jobs import columns, train
from resuming import DATA, checkpoints


@pytest.mark.parametrize(
    ("number", "moment", "step"),
    [
        (signal.SIGTERM, "step", 3),
        (signal.SIGINT, "step", 3),
        (signal.SIGTERM, "workers first", 3),
        (signal.SIGTERM, "fetch", 3),
        (signal.SIGTERM, "evaluation", 5),
    ],
)
def test_a_signal_saves_the_last_finished_step(tmp_path, number, moment, step):
    code = jobs.finish(jobs.train_until_signal, tmp_path / "parts", number, moment)
    assert code == (-number if number == signal.SIGTERM else 1)
    finished = len((tmp_path / "parts/log.csv").read_text().splitlines()) - 1
    # Batches that dead workers had sent already may still be trained on before a fetch fails.
    assert step <= finished <= (5 if moment == "fetch" else step)
    assert checkpoints(tmp_path / "parts") == [f"step-{finished:09d}.pt"]
    options = {"make_data": DATA["workers"], "epochs": 2, "valid": columns()}
    (model, state), (wanted, whole) = (
        train(tmp_path / name, **options) for name in ("parts", "whole")
    )
    assert_same_weights(model, wanted)
    assert state.history == whole.history
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
