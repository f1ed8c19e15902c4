import enum
import random
import shutil
import signal
import time
from collections import Counter, defaultdict, deque
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from awkward import Pair, assert_same_weights
from jobs import At, Augmented, augmented_loader, columns, train
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry
from torchferry._batch.digest import digest
from torchferry._data.resume import Cursor, leaves_no_trace
from torchferry.callbacks import EMA, Checkpoint, Schedule


class OwnNoise(Augmented):
    def __init__(self):
        super().__init__()
        self.noise = np.random.default_rng(1)

    def __getitem__(self, index):
        return self.x[index] + float(self.noise.random()), self.y[index]


DATA = {
    "columns": columns,
    "dataset": Augmented,
    "loader": augmented_loader,
    "workers": lambda: augmented_loader(2),
    "tensor loader": lambda: DataLoader(TensorDataset(*columns()), 4, shuffle=True),
    "own generators": lambda: DataLoader(
        OwnNoise(), 4, True, generator=torch.Generator().manual_seed(3)
    ),
    "prefetched": lambda: ferry.prefetch(ferry.Batches(columns(), 4, shuffle=True), "cpu"),
    "cycle": lambda: ferry.cycle(augmented_loader()),
}


def crash(state):
    raise KeyError


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).glob("step-*"))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("data", DATA)
def test_a_run_stopped_after_every_step_equals_one_that_never_stopped(tmp_path, data, accumulate):
    options = {"make_data": DATA[data], "accumulate": accumulate, "valid": columns()}
    steps = 7 if data == "workers" else 15
    wanted, whole = train(tmp_path / "whole", steps=steps, **options)
    for stop in range(1, steps + 1):
        # Another seed shows that nothing but the checkpoint carries the run on.
        model, state = train(tmp_path / "parts", steps=stop, seed=stop - 1, **options)
        assert state.steps_done == stop
    assert_same_weights(model, wanted)
    assert state.history == whole.history
    assert (tmp_path / "parts/log.csv").read_text() == (tmp_path / "whole/log.csv").read_text()


@pytest.mark.parametrize("every_steps", [None, 1, 4])
@pytest.mark.parametrize("step", [1, 6, 7, 11, 15])
def test_a_crash_loses_only_time(tmp_path, every_steps, step):
    options = {"make_data": augmented_loader, "epochs": 3, "every_steps": every_steps}
    wanted, whole = train(tmp_path / "whole", **options)
    with pytest.raises(KeyError):
        train(tmp_path / "parts", callbacks=[At(step, crash)], **options)
    model, state = train(tmp_path / "parts", **options)
    assert_same_weights(model, wanted)
    assert state.history == whole.history


def test_limits_are_totals(tmp_path):
    train(tmp_path, epochs=2)
    done = []
    for _ in range(2):
        train(
            tmp_path,
            epochs=4,
            callbacks=[At(n, lambda s: done.append(s.steps_done)) for n in range(30)],
        )
    assert done == list(range(11, 21))
    assert checkpoints(tmp_path) == ["step-000000015.pt", "step-000000020.pt"]


def test_resuming_rows_reads_none_that_are_done(tmp_path):
    reads = []

    class Counted(Augmented):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    train(tmp_path, Counted, steps=3)
    train(tmp_path, Counted, epochs=1)
    assert sorted(reads) == list(range(20))


def gan(folder, steps):
    ferry.rng.seed(0)
    maker, critic, scale = nn.Linear(2, 4), jobs.network(), torch.ones(1, requires_grad=True)
    optimizers = [
        torch.optim.Adam(weights) for weights in ([*maker.parameters(), scale], critic.parameters())
    ]
    extra, ema = ferry.cycle(DataLoader(Augmented(7), 3, shuffle=True)), EMA(maker, 0.9)

    def step(batch):
        real, fake = torch.cat([batch[0], next(extra)[0]]), scale * maker(torch.randn(4, 2))
        ferry.optimizer_step(optimizers[0], lambda: softplus(-critic(fake)).mean())
        ferry.optimizer_step(
            optimizers[1], lambda: critic(fake.detach()).mean() - critic(real).mean()
        )

    parts = {
        "maker": maker,
        "critic": critic,
        "g": optimizers[0],
        "d": optimizers[1],
        "extra": extra,
    }
    ferry.Recipe(step, augmented_loader(), parts=parts, callbacks=[ema, Checkpoint(folder)]).run(
        steps=steps
    )
    return nn.ModuleList([maker, critic, ema.module])


def test_two_optimizers_and_a_second_loader(tmp_path):
    for stop in range(1, 13):
        resumed = gan(tmp_path / "parts", stop)
    assert_same_weights(resumed, gan(tmp_path / "whole", 12))


def test_thirty_kills(tmp_path):
    chance, folder, during_save = random.Random(0), tmp_path / "killed", 0
    folder.mkdir()
    for attempt in range(32):
        (folder / "running").unlink(missing_ok=True)
        process = jobs.start(jobs.train_to_be_killed, folder, 10**6)
        jobs.wait_for((folder / "running").exists, process)
        time.sleep(chance.uniform(0, 0.08))
        if attempt % 3 == 0:
            jobs.wait_for(lambda: any(folder.glob(".step-*.draft")), process)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_save += any(folder.glob(".step-*.draft"))
    assert during_save
    epochs = int(checkpoints(folder)[-1][5:-3]) // 5 + 2
    assert epochs > 3
    for place in (folder, tmp_path / "whole"):
        assert jobs.finish(jobs.train_to_be_killed, place, epochs) == 0
    final = [torch.load(place / "final.pt") for place in (folder, tmp_path / "whole")]
    torch.testing.assert_close(*final, rtol=0, atol=0)
    assert (folder / "log.csv").read_text() == (tmp_path / "whole/log.csv").read_text()
    assert len(checkpoints(folder)) == 2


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
def test_a_damaged_checkpoint_is_passed_over(tmp_path, damage):
    wanted, _ = train(tmp_path, epochs=3)
    path = tmp_path / "step-000000015.pt"
    data = bytearray(path.read_bytes())
    data[data.index(wanted[0].weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes({"cut": data[:-100], "empty": b"", "flipped": data}[damage])
    with pytest.warns(RuntimeWarning, match="step-000000015.pt is damaged"):
        assert_same_weights(train(tmp_path, epochs=3)[0], wanted)


def test_checkpoints_that_cannot_be_used(tmp_path):
    train(tmp_path, epochs=1)
    with pytest.raises(
        ValueError, match=r"another model.*'0.weight' had shape \(8, 4\).*new folder"
    ):
        train(tmp_path, epochs=2, width=9)
    path = tmp_path / "step-000000005.pt"
    torch.save(torch.load(path) | {"version": 2}, path)
    with pytest.raises(ValueError, match="Upgrade"):
        train(tmp_path, epochs=2)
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


class Colour(enum.Enum):
    RED = 1


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def hold(folder, holder):
    ferry.Recipe(
        lambda batch: None, [0], parts={"held": holder}, callbacks=[Checkpoint(folder)]
    ).run(1)
    return holder.value


@pytest.mark.parametrize(
    "value",
    [
        np.float32(1.5),
        np.array([[1, 2]], "u2"),
        np.empty((0, 2)),
        Path("a/b"),
        Colour.RED,
        Pair(1, b""),
        defaultdict(list, a=[1]),
        deque([1], 3),
        Counter({3: 1}),
        {(1, 2): {3}},
        range(3),
    ],
    ids=repr,
)
def test_state_that_plain_torch_could_not_load(tmp_path, value):
    hold(tmp_path, Holder(value))
    assert repr(hold(tmp_path, Holder())) == repr(value)


def test_state_that_cannot_be_saved_fails_at_the_start(tmp_path):
    with pytest.raises(TypeError, match=r"parts\['held'\]\['value'\] is a object"):
        ferry.Recipe(
            crash, [0], parts={"held": Holder(object())}, callbacks=[Checkpoint(tmp_path)]
        ).run(1)


class HiddenEpoch:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(ferry.Batches(columns(), 4, shuffle=True, seed=self.passes))


class LazyShuffle:
    def __iter__(self):
        x, y = columns()
        for _ in range(5):
            rows = torch.randint(20, (4,))
            yield x[rows], y[rows]


@pytest.mark.parametrize(
    ("make", "stop", "reason"),
    [
        (
            lambda: DataLoader(Augmented(), 4, num_workers=1, persistent_workers=True),
            5,
            "persistent",
        ),
        (HiddenEpoch, 7, "another batch"),
        (HiddenEpoch, 10, "another batch"),
        (LazyShuffle, 3, "global generators"),
    ],
)
def test_a_loader_that_cannot_resume_exactly_says_so(tmp_path, make, stop, reason):
    train(
        tmp_path,
        make,
        epochs=stop // 5 if stop % 5 == 0 else None,
        steps=None if stop % 5 == 0 else stop,
    )
    with pytest.warns(RuntimeWarning, match=reason):
        train(tmp_path, make, epochs=3)


@pytest.mark.parametrize("name", ["checkpoint-v1.pt", "checkpoint-v1-optional-keys.pt"])
def test_a_stored_checkpoint_of_version_1_resumes(tmp_path, name):
    shutil.copy(Path(__file__).parent / "samples" / name, tmp_path / "step-000000007.pt")
    model, state = train(tmp_path, augmented_loader, epochs=3, seed=1)
    wanted, whole = train(tmp_path / "whole", augmented_loader, epochs=3)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())  # Machines round apart.
    assert state.history == [pytest.approx(row) for row in whole.history]


def test_a_head_in_the_loss_thawing_and_a_plateau_all_resume(tmp_path):
    def run(folder, steps):
        ferry.rng.seed(0)
        model, head = jobs.network(), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.5)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        state = ferry.fit(
            model,
            columns(),
            loss=lambda output, target: nn.functional.cross_entropy(head(output), target),
            optimizer=optimizer,
            steps=steps,
            batch_size=5,
            valid=columns(),
            valid_every_steps=3,
            device="cpu",
            callbacks=[
                At(2, lambda state: model.requires_grad_()),
                ferry.callbacks.Schedule(plateau, every="epoch", monitor="valid_loss"),
                Checkpoint(folder),
            ],
        )
        return model.state_dict(), head.state_dict(), state.history

    for stop in range(1, 15):
        resumed = run(tmp_path / "parts", stop)
    torch.testing.assert_close(resumed, run(tmp_path / "whole", 14), rtol=0, atol=0)


def test_a_run_shorter_than_an_epoch_keeps_its_best_loss(tmp_path):
    _, state = train(tmp_path / "a", steps=2, callbacks=[Checkpoint(tmp_path / "b", best="loss")])
    assert torch.load(tmp_path / "b/best.pt")["best"] == ("loss", state.metrics["loss"])


@pytest.mark.parametrize(
    "fold",
    [
        lambda rows: tuple(column[rows] for column in columns()),
        lambda rows: torch.utils.data.Subset(Augmented(), rows),
        lambda rows: DataLoader(Augmented(), 4, sampler=torch.utils.data.SubsetRandomSampler(rows)),
    ],
)
def test_another_folds_data_in_the_same_folder_warns(tmp_path, fold):
    for _ in range(2):
        train(tmp_path, lambda: fold([*range(10)]), epochs=1)
    with pytest.warns(RuntimeWarning, match="other data"):
        train(tmp_path, lambda: fold([*range(10, 20)]), epochs=1)


@pytest.mark.parametrize("data", [name for name in DATA if name != "cycle"])
def test_a_gpu_reads_ahead_only_where_that_draws_nothing(data):
    loader = DATA[data]()
    if data in ("columns", "dataset"):
        loader = ferry.Batches(loader, 4, shuffle=True)
    cursor = Cursor(loader)
    next(cursor.batches())
    before = digest((ferry.rng.state(), cursor.state_dict()))
    list(cursor.batches())
    is_traceless = digest((ferry.rng.state(), cursor.state_dict())) == before
    # What is inside a prefetch is not looked at, so it is taken to draw.
    assert leaves_no_trace(loader) == (is_traceless and data != "prefetched")


def test_a_resume_says_so_and_warns_of_another_learning_rate(tmp_path, capsys):
    def run(rate, **options):
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        halving = Schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), every="epoch")
        options |= {"loss": nn.CrossEntropyLoss(), "callbacks": [halving, Checkpoint(tmp_path)]}
        ferry.fit(model, columns(), optimizer=optimizer, epochs=2, **options)
        return capsys.readouterr().err

    assert "Resuming" not in run(0.1)
    assert "step-000000002.pt, with 2 epoch(s) done" in run(0.1)
    assert run(0.1, progress=False) == ""
    with pytest.warns(RuntimeWarning, match=r"rates of \[0.2\].*began at \[0.1\]"):
        run(0.2)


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


@pytest.mark.parametrize("sampler", [[(0, (8, 8)), (1, (9, 9))], [{"row": 0}, {"row": 1}]])
def test_unusual_datasets_and_samplers_can_be_saved(tmp_path, sampler):
    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            raise NotImplementedError

    class Keyed(Augmented):
        def __getitem__(self, key):
            return super().__getitem__(0)

    data = Keyed()
    data.source = Endless()
    assert train(tmp_path, lambda: DataLoader(data, sampler=sampler), epochs=1)[1].steps_done == 2


def test_files_that_moved_are_the_same_data(tmp_path):
    for epochs, folder in enumerate(["/scratch/1", "/scratch/2"], 1):
        paths = ferry.Batches([f"{folder}/{name}.png" for name in "abc"])
        state = ferry.Recipe(lambda batch: {}, paths, callbacks=[Checkpoint(tmp_path)]).run(epochs)
    assert state.steps_done == 2
