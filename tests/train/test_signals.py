import signal

import jobs
import pytest
from awkward import assert_same_weights
from jobs import columns, train
from resuming import DATA, checkpoints

from torchferry.callbacks import EMA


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
@pytest.mark.slow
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


@pytest.mark.parametrize("moment", ["step", "evaluation"])
def test_a_run_goes_on_after_a_handler_that_returns(tmp_path, moment):
    saved, calls = [], []

    def send(value):
        calls.append(value)
        if moment == "step" or len(calls) in (1, 8):  # After an epoch, and at the run's end.
            signal.raise_signal(signal.SIGTERM)
        return value

    def run(name, **options):
        ema = EMA(jobs.network(), 0.5)
        options["callbacks"] = [ema, *options.get("callbacks", ())]
        model, state = train(tmp_path / name, steps=8, valid=columns(), **options)
        return model, (state.history, state.metrics, ema.state_dict()["updates"])

    options = {"callbacks": [jobs.At(3, send)]} if moment == "step" else {"valid_prepare": send}
    before = signal.signal(signal.SIGTERM, lambda *_: saved.append(checkpoints(tmp_path / "a")[-1]))
    try:
        model, results = run("a", valid_every_steps=5, **options)
    finally:
        signal.signal(signal.SIGTERM, before)
    wanted, whole = run("b", valid_every_steps=5)
    assert saved == [f"step-{step:09d}.pt" for step in ([3] if moment == "step" else [5, 8])]
    assert results == whole
    assert_same_weights(model, wanted)
