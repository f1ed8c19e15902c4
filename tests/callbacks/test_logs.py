import csv

import pytest
from jobs import At
from recipes import counting

from torchferry import Recipe
from torchferry.callbacks import Checkpoint, CSVLogger, TensorBoard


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
