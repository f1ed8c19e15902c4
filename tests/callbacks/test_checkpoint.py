import shutil
from pathlib import Path

import jobs
import pytest
import torch
from awkward import assert_same_weights
from jobs import augmented_loader, train

import torchferry as ferry
from torchferry.callbacks import Checkpoint


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    assert jobs.finish(jobs.train_until_the_disk_is_full, tmp_path / "full") == 28
    assert sorted(path.name for path in (tmp_path / "full").iterdir()) == [
        "log.csv",
        "step-000000005.pt",
    ]
    assert_same_weights(
        train(tmp_path / "full", epochs=3)[0], train(tmp_path / "whole", epochs=3)[0]
    )


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped"])
def test_a_damaged_checkpoint_is_skipped(tmp_path, damage):
    wanted, _ = train(tmp_path, epochs=3)
    path = tmp_path / "step-000000015.pt"
    data = bytearray(path.read_bytes())
    data[data.index(wanted[0].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes({"cut": data[:-100], "empty": b"", "flipped": data}[damage])
    with pytest.warns(RuntimeWarning, match="step-000000015.pt is damaged"):
        assert_same_weights(train(tmp_path, epochs=3)[0], wanted)


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    train(tmp_path, epochs=1)
    with pytest.raises(
        ValueError, match=r"another model.*'0.weight' had shape \(8, 4\).*new folder"
    ):
        train(tmp_path, epochs=2, width=9)


def test_a_checkpoint_of_a_newer_version_is_refused(tmp_path):
    train(tmp_path, epochs=1)
    path = tmp_path / "step-000000005.pt"
    torch.save(torch.load(path) | {"version": 2}, path)
    with pytest.raises(ValueError, match="Upgrade"):
        train(tmp_path, epochs=2)


def test_a_folder_of_damaged_checkpoints_is_refused(tmp_path):
    train(tmp_path, epochs=1)
    path = tmp_path / "step-000000005.pt"
    path.write_bytes(b"")
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="Every checkpoint"):
        train(tmp_path, epochs=2)


def test_pruning_spares_what_others_wrote(tmp_path):
    train(tmp_path, epochs=1)
    theirs = ["step-000000001.pt", "step-5.pt", "notes.txt"]
    for name in theirs:
        shutil.copy(tmp_path / "step-000000005.pt", tmp_path / name)
    train(tmp_path, epochs=4)
    assert all((tmp_path / name).exists() for name in theirs)
    assert not (tmp_path / "step-000000005.pt").exists()


@pytest.mark.parametrize("name", ["checkpoint-v1.pt", "checkpoint-v1-optional-keys.pt"])
def test_a_stored_checkpoint_of_version_1_resumes(tmp_path, name):
    shutil.copy(Path(__file__).parents[1] / "samples" / name, tmp_path / "step-000000007.pt")
    model, state = train(tmp_path, augmented_loader, epochs=3, seed=1)
    wanted, whole = train(tmp_path / "whole", augmented_loader, epochs=3)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())  # Machines round apart.
    assert state.history == [pytest.approx(row) for row in whole.history]


def test_a_run_shorter_than_an_epoch_keeps_its_best_loss(tmp_path):
    _, state = train(tmp_path / "a", steps=2, callbacks=[Checkpoint(tmp_path / "b", best="loss")])
    assert torch.load(tmp_path / "b/best.pt")["best"] == ("loss", state.metrics["loss"])


def test_a_files_name_is_refused_as_the_folder(tmp_path):
    with pytest.raises(ValueError, match="takes a folder"):
        Checkpoint(tmp_path / "model.pt")


def test_part_of_an_epoch_does_not_beat_whole_ones(tmp_path):
    for steps in (1, 5, 12):  # The first step's loss is the least, and each epoch's mean is 3.
        saving = Checkpoint(tmp_path, best="loss")
        ferry.Recipe(lambda loss: {"loss": loss}, [0.0, 4.0, 4.0, 4.0], callbacks=[saving]).run(
            steps=steps
        )
    best = torch.load(tmp_path / "best.pt")
    assert (best["best"], best["steps_done"]) == (("loss", 3), 4)
