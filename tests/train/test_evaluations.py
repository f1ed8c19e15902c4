import shutil
from pathlib import Path

import pytest
import torch
from fitting import fit, x, y
from jobs import At, columns, network, train
from recipes import counting
from resuming import crash

from torchferry import Recipe
from torchferry.callbacks import Call, Checkpoint, Evaluate


def test_each_evaluation_has_the_mean_loss_since_the_one_before():
    # The steps' losses are 0, -1, -2 and so on, and the second batch of an epoch has three rows.
    _, recipe = counting(range(10, 20), train=[[0], [0, 0, 0]], every_steps=3)
    assert recipe.run(steps=7).evaluations == [
        {"step": 3, "epoch": 2, "loss": (0 - 3 * 1 - 2) / 5, "valid_loss": 12},
        {"step": 6, "epoch": 3, "loss": (-3 * 3 - 4 - 3 * 5) / 7, "valid_loss": 15},
        {"step": 7, "epoch": 4, "loss": -6, "valid_loss": 16},
    ]
    assert recipe.run(steps=9).evaluations[2:] == [
        {"step": 9, "epoch": 5, "loss": (-6 - 3 * 7 - 8) / 5, "valid_loss": 18}
    ]


def test_evaluations_at_each_epoch_agree_with_the_history():
    state = fit(network(), epochs=3, batch_size=8, valid=(x, y))
    rows = [{"step": 3 * n, "epoch": n, **row} for n, row in enumerate(state.history, 1)]
    assert state.evaluations == rows
    assert fit(network()).evaluations == []


def test_evaluations_of_one_step_share_a_row_and_keep_its_own_keys():
    callbacks = [
        Call(lambda: {"loss": 5, "step": 6, "text": "no number"}, every_steps=2),
        Call(lambda: {"picture": torch.zeros(3, 2, 2)}, every_steps=1),
        Evaluate(lambda batch: {"n": batch}, [4]),
    ]
    state = Recipe(lambda batch: {"loss": batch}, [1, 2], callbacks=callbacks).run(1)
    assert state.evaluations == [
        {"step": 2, "epoch": 1, "loss": 1.5, "metric_loss": 5, "metric_step": 6, "valid_n": 4}
    ]


class Stream:
    """It has no length, so a run cannot know that a batch was the epoch's last."""

    def __iter__(self):
        return zip(x.split(7), y.split(7), strict=True)


@pytest.mark.parametrize("make_data", [columns, Stream])
@pytest.mark.parametrize("every", [None, 2])
def test_a_run_stopped_at_every_step_has_the_same_evaluations(tmp_path, make_data, every):
    def run(folder, steps, *extra):
        callbacks = [Call(lambda state: {"at": state.steps_done}, every_steps=3), *extra]
        options = {"valid": columns(), "valid_every_steps": every, "callbacks": callbacks}
        return train(tmp_path / folder, make_data, steps=steps, every_steps=2, **options)[1]

    for stop in (1, 2, 3, 3, 4, 5, 6):
        assert run("parts", stop).evaluations[-1]["step"] == stop
    with pytest.raises(KeyError):
        run("parts", 11, At(9, crash))
    assert run("parts", 11).evaluations == run("whole", 11).evaluations


@pytest.mark.parametrize("stop", [4, 5])
def test_a_checkpoint_without_evaluations_resumes(tmp_path, stop):
    def run(folder, steps):
        callbacks = [Checkpoint(tmp_path / folder)]
        return counting(range(10, 20), *callbacks, train=[0] * 4)[1].run(steps=steps)

    run("old", stop)
    path = max(Path(tmp_path, "old").glob("step-*"))
    saved = torch.load(path)
    del saved["evaluations"], saved["evaluations_undo"]
    for key in ("since_evaluation", "callbacks", "optimizer_stats"):
        del saved["ranks"][0][key]
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    torch.save(saved, path)
    assert run("old", 8).evaluations == run("whole", 8).evaluations[1:]
