import contextlib
import csv
import io

import numpy as np
import pytest
import torch
from jobs import At, train
from recipes import counting

from torchferry import Recipe
from torchferry.callbacks import Call, Checkpoint, CSVLogger, Log, TensorBoard


def crash(state):
    raise KeyError


def log_with_a_crash(folder, make_logger):
    for extra in ([At(5, crash)], []):
        callbacks = (make_logger(), Checkpoint(folder / "saved", every_steps=2), *extra)
        _, recipe = counting(range(10, 16), *callbacks, train=[0] * 3)
        if extra:
            with pytest.raises(KeyError):
                recipe.run(2)
        else:
            recipe.run(2)


def test_csv_holds_each_step_once(tmp_path):
    log_with_a_crash(tmp_path, lambda: CSVLogger(tmp_path / "log.csv", every_steps=1))
    with (tmp_path / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["epoch"], row["step"], row["loss"], row["valid_loss"]) for row in rows] == [
        ("1", "1", "-0.0", ""),
        ("1", "2", "-1.0", ""),
        ("1", "3", "-2.0", "12.0"),
        ("2", "4", "-3.0", ""),
        ("2", "5", "-4.0", ""),
        ("2", "6", "-5.0", "15.0"),
    ]
    assert [row["epoch_loss"] for row in rows if row["epoch_loss"]] == ["-1.0", "-4.0"]


def test_tensorboard_holds_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_with_a_crash(tmp_path, lambda: TensorBoard(tmp_path / "events", every_steps=1))
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [
        (n + 1, -n) for n in range(6)
    ]
    assert [(event.step, event.value) for event in events.Scalars("valid_loss")] == [
        (3, 12),
        (6, 15),
    ]


def test_csv_names_stay_text(tmp_path):
    names = ["=1+1", "-x", "@a", "1-2", 'a,"b"\nc', "a;=b", "größe", "step"]
    Recipe(
        lambda batch: dict.fromkeys(names, 1), [0], callbacks=[CSVLogger(tmp_path / "log.csv")]
    ).run(2)
    assert (tmp_path / "log.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "log.csv").open(newline="", encoding="utf-8-sig") as file:
        header, *rows = csv.reader(file)
    assert header[2:] == [
        "'=1+1",
        "'-x",
        "'@a",
        "'1-2",
        'a,"b"\nc',
        "a;'=b",
        "größe",
        "metric_step",
    ]
    assert [len(row) for row in rows] == [10, 10]


def test_a_csv_that_is_not_a_log_is_left_alone(tmp_path):
    (tmp_path / "data.csv").write_text("id,name\n")
    with pytest.raises(FileExistsError, match="not a log"):
        Recipe(lambda batch: {"a": 1}, [0], callbacks=[CSVLogger(tmp_path / "data.csv")]).run(1)
    assert (tmp_path / "data.csv").read_text() == "id,name\n"


@pytest.mark.parametrize("every_steps", [None, 1])
def test_optimizer_stats_are_those_of_log_also_after_a_resume(tmp_path, every_steps):
    given = {}

    def run(folder, *extra):
        logger = CSVLogger(folder / "stats.csv", every_steps=every_steps, optimizer_stats=True)
        train(folder, epochs=2, every_steps=5, callbacks=[logger, *extra])
        with (folder / "stats.csv").open() as file:
            return list(csv.DictReader(file))

    with pytest.raises(KeyError):  # The checkpoint is from before the first epoch's end.
        run(tmp_path / "parts", At(6, crash))
    log = Log(lambda values, step: given.setdefault(step, values), every_steps=every_steps)
    rows = run(tmp_path / "whole", log)
    assert run(tmp_path / "parts") == rows
    for name in ("lr", "grad_norm"):
        assert {int(r["step"]): float(r[name]) for r in rows} == {n: given[n][name] for n in given}


def test_tensorboard_shows_each_image_of_a_call_once(tmp_path):
    from matplotlib.figure import Figure
    from PIL import Image
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    red = torch.zeros(3, 5, 6).index_fill(0, torch.tensor(0), 1)
    pictures = {
        "tensor": red,
        "batch": torch.stack([red, red.flip(0)]) * 2 - 1,
        "array": np.full((5, 6, 1), 9, np.uint8),
        "pil": Image.new("RGB", (6, 5), "blue"),
        "figure": Figure((1, 1), dpi=8, facecolor="red"),
        "matrix": torch.eye(3),
        "features": torch.zeros(2, 5, 6),
    }
    for extra in ([At(5, crash)], []):
        saving = [TensorBoard(tmp_path / "events"), Checkpoint(tmp_path / "saved", every_steps=2)]
        callbacks = [Call(lambda: pictures, every_steps=2), *saving, *extra]
        with pytest.raises(KeyError) if extra else contextlib.nullcontext():
            Recipe(lambda batch: None, [0] * 3, callbacks=callbacks).run(2)
    events, corners = EventAccumulator(str(tmp_path / "events")).Reload(), {}
    for name in events.Tags()["images"]:
        assert [event.step for event in events.Images(name)] == [2, 4, 6]
        image = Image.open(io.BytesIO(events.Images(name)[0].encoded_image_string))
        corners[name] = image.size, image.getpixel((image.width - 1, 0))
    assert corners == {
        "tensor": ((6, 5), (255, 0, 0)),
        "batch": ((12, 5), (0, 0, 255)),
        "array": ((6, 5), (9, 9, 9)),
        "pil": ((6, 5), (0, 0, 255)),
        "figure": ((8, 8), (255, 0, 0)),
    }


def test_a_number_that_only_some_steps_return_is_never_logged_as_its_mean(tmp_path):
    def step(number):
        return {"often": number, "rare": number} if number in (2, 4) else {"often": number}

    given = []
    log = Log(lambda values, step: given.append(values.get("rare")), every_steps=1)
    for epochs in (1, 2):
        callbacks = [CSVLogger(tmp_path / "log.csv", every_steps=1), log, Checkpoint(tmp_path)]
        Recipe(step, [1, 2, 3, 4, 5], callbacks=callbacks).run(epochs)
    with (tmp_path / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["rare"] for row in rows] == ["", "2.0", "", "4.0", ""] * 2
    assert [row["epoch_rare"] for row in rows] == ["", "", "", "", "3.0"] * 2
    assert [value for value in given if value] == [2, 4] * 2
