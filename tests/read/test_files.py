"""What images and sound share: finding files, classes, errors, workers and resumes."""

import os
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import soundfile
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry.read import audio, images


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    """Images or sounds, each filled with its place among the names."""
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with open(name, "wb") as file:
            if name.lower().endswith(".wav"):
                soundfile.write(file, np.full(48, number, np.int16), 16000, format="WAV")
            else:
                Image.new("L", (4, 4), number).save(file, "PNG")
    return list(names)


def first_value(batch):
    return batch.flatten(1)[:, 0] * (32768 if batch.is_floating_point() else 1)


@pytest.fixture(params=[(images, "png"), (audio, "wav")], ids=["images", "audio"])
def kind(request):
    return request.param


@pytest.mark.parametrize("workers", [0, None, 3])
def test_a_folder_as_people_keep_it(kind, workers):
    read, end = kind
    stems = ["B", "a/deep/x", "a b/1", f"folder.{end}/1", "z[1]", "é", "снимок", "写真/猫"]
    wanted = write(*(f"in [2]/{stem}.{end.upper() if 'a' in stem else end}" for stem in stems))
    write(f"in [2]/.hidden.{end}", f"in [2]/.git/x.{end}", f"in [2]/__MACOSX/._B.{end}")
    write("in [2]/notes.txt", f"in [2]/@eaDir/B/1.{end}", f"in [2]/{end}")
    rows = read(Path("in [2]"), workers=workers)
    assert rows.paths == wanted and isinstance(rows, ferry.Rows)
    assert ferry.predict(first_value, rows, batch_size=3).tolist() == list(range(8))


@pytest.mark.skipif(sys.platform != "linux", reason="Others refuse such names.")
def test_links_and_names_that_are_not_utf8(kind):
    read, end = kind
    name = os.fsdecode(b"caf\xe9." + end.encode())
    write(f"in/{name}", f"elsewhere/x.{end}")
    os.symlink("../elsewhere", "in/linked")
    os.symlink(".", "in/circle")
    assert read("in").paths == [f"in/{name}", f"in/linked/x.{end}"]
    assert ferry.predict(first_value, read("in")).tolist() == [0, 1]


def test_a_glob_or_one_file():
    write("in/a/1.png", "in/b/c/1.png", "in/b/2.png", "in/a/1.txt", "in/.a/1.png", "odd.dat")
    assert images("in/**/1.*").paths == ["in/a/1.png", "in/b/c/1.png"]
    assert images("in/**/1.*", labels=True).classes == ["a", "c"]
    assert images("odd.dat")[0][0, 0, 0] == 5


COLUMNS = [list, tuple, iter, np.array, pl.Series, pa.array, lambda x: pd.Series(x).tolist()]
COLUMNS += [lambda x: pd.Series(x, index=[3, 2, 1, 0], dtype="string")]
COLUMNS += [lambda x: [path and Path(path) for path in x]]


@pytest.mark.parametrize("column", COLUMNS)
def test_only_the_bad_rows_of_a_column_fail(kind, column):
    read, end = kind
    write(f"a.{end}", f"b.{end}")
    paths = [f"b.{end}", None, f"gone.{end}", f"a.{end}"]
    rows = read(column(paths))
    assert rows.paths == paths and {type(path) for path in rows.paths} == {str, type(None)}
    assert rows[0].all() and not rows[3].any()
    with pytest.raises(ValueError, match="no path"):
        rows[1]
    with pytest.raises(FileNotFoundError, match=f"gone.{end}"):
        rows[2]


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"RIFF\0\0\0\0WAVE"])
def test_a_damaged_file_fails_as_its_row(kind, content):
    read, end = kind
    names = write(*(f"in/{number}.{end}" for number in range(5)))
    Path(names[3]).write_bytes(content)
    with pytest.raises(OSError, match=f"in/3.{end}' cannot be read") as caught:
        ferry.predict(first_value, read("in"))
    assert "row 3" in caught.value.__notes__[0]


@pytest.mark.parametrize("place", ["gone", "gone.png", "empty", "notes", "empty/*"])
def test_no_files_is_an_error_that_names_the_path(kind, place):
    os.mkdir("empty")
    write("notes/a.txt")
    with pytest.raises(FileNotFoundError, match=re.escape(repr(place))):
        kind[0](place)


@pytest.mark.parametrize(
    ("read", "module"), [(images, "PIL.Image"), (audio, "av"), (audio, "soxr")]
)
def test_a_missing_extra_is_named(read, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"torchferry\[{read.__name__}\]"):
        read([])


@pytest.mark.slow
def test_importing_loads_no_decoder():
    code = "import sys, torchferry.read; assert not {'PIL', 'av', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


BAD = [{"paths": paths} for paths in (3, None, [3], {"a"}, pl.DataFrame({"path": ["a"]}))]
BAD += [{"labels": labels} for labels in ("ab", ["a", "a"], [0, 1], {"a"}, None)]
BAD += [{"size": size} for size in (0, 2.5, (1, 2, 3), (4, 0))]
BAD += [{"range": (1, 1)}, {"workers": -1}, {"transform": "crop"}]


@pytest.mark.parametrize("options", BAD)
def test_a_bad_option_fails_when_it_is_given(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        images(**{"paths": []} | options)


def test_classes(kind):
    read, end = kind
    write(f"in/cat/1.{end}", f"in/cat/young/2.{end}", f"in/dog/3.{end}", "in/notes/a.txt")
    rows = read("in/", labels=True)
    assert rows.classes == ["cat", "dog"] and [label for _, label in rows] == [0, 0, 1]
    fixed = read("in", labels=("dog", "eel", "cat"))
    assert fixed.classes == ["dog", "eel", "cat"]
    values, labels = ferry.predict(first_value, fixed, has_label=True)
    assert values.tolist() == [0, 1, 2] and labels.tolist() == [2, 2, 0]
    assert read([None, rows.paths[2]], labels=True).classes == ["dog"]
    with pytest.raises(ValueError, match=f"3.{end}' is of class 'dog'"):
        read("in", labels=["cat"])
    write(f"in/stray.{end}")
    with pytest.raises(ValueError, match=f"stray.{end}' has no class"):
        read("in", labels=True)


def train(data, **options):
    torch.manual_seed(0)
    model = nn.Linear(48, 3)
    ferry.fit(
        model,
        data,
        call=lambda model, x: model(x.flatten(1) / 255),
        loss=F.cross_entropy,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        **{"steps": 2} | options,
    )
    return model.weight


@pytest.mark.parametrize("wrap", [lambda rows: rows, ferry.Batches])
def test_fit_refuses_classes_that_are_numbered_otherwise(kind, wrap):
    read, end = kind
    write(f"train/a/1.{end}", f"train/b/1.{end}", f"valid/b/1.{end}")
    rows = read("train", labels=True)
    with pytest.raises(ValueError, match=r"\['b'\] against \['a', 'b'\].*labels=train.classes"):
        train(wrap(rows), valid=wrap(read("valid", labels=True)))
    train(wrap(rows), valid=wrap(read("valid", labels=rows.classes)))


def test_they_pickle_and_serve_a_dataloader(kind):
    read, end = kind
    write(*(f"in/{number % 2}/{number}.{end}" for number in range(4)))
    rows = read("in", labels=True, **({"transform": np.array} if read is images else {}))
    loader = DataLoader(pickle.loads(pickle.dumps(rows)), 4, num_workers=1)
    ((batch, labels),) = loader
    assert first_value(batch).tolist() == [0, 2, 1, 3] and labels.tolist() == [0, 0, 1, 1]


@pytest.fixture
def opened(monkeypatch):
    """The thread of each call of `Image.open`."""
    threads, real = [], Image.open

    def spy(*args, **kwargs):
        threads.append(threading.current_thread())
        return real(*args, **kwargs)

    monkeypatch.setattr(Image, "open", spy)
    return threads


@pytest.mark.parametrize("is_column", [False, True])
def test_training_decodes_on_workers_and_resumes_exactly(is_column, opened):
    write(*(f"in/{number % 3}/{number}.png" for number in range(10)))

    def noisy(image):
        return torch.from_numpy(np.array(image)) + 50 * torch.randn(4, 4, 3)

    def run(folder, steps):
        rows = images("in", transform=noisy, labels=not is_column, workers=2)
        data = (rows, np.arange(10) % 3) if is_column else rows
        saving = [ferry.callbacks.Checkpoint(folder)]
        return train(data, steps=steps, batch_size=4, callbacks=saving)

    wanted = run("whole", 6)
    assert len(opened) == 20 and threading.main_thread() not in opened
    for stop in (2, 4, 6):
        found = run("parts", stop)
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("damaged", [0, 2, 64, 99])
def test_a_file_can_be_repaired_before_a_resume(damaged, opened):
    names = write(*(f"in/{number:02}.png" for number in range(100)))
    whole = Path(names[damaged]).read_bytes()
    Path(names[damaged]).write_bytes(b"")

    def run():
        return ferry.predict(first_value, images("in"), batch_size=2, out="out.npy", resume=True)

    with pytest.raises(OSError, match=names[damaged]):
        run()
    Path(names[damaged]).write_bytes(whole)
    opened.clear()
    assert run().tolist() == list(range(100))
    assert len(opened) <= 100 - damaged + 12


def test_a_resume_notices_other_options():
    write(*(f"in/{number:02}.png" for number in range(20)))
    Path("in/19.png").write_bytes(b"")
    options = {"batch_size": 2, "out": "out.npy", "resume": True}
    with pytest.raises(OSError):
        ferry.predict(first_value, images("in"), **options)
    with pytest.raises(ValueError, match="change in size"):
        ferry.predict(first_value, images("in", size=2), **options)


@pytest.mark.parametrize("column", [list, pa.array, pd.Series, pl.Series])
def test_a_column_may_hold_the_files_themselves(kind, column):
    read, end = kind
    first, second = (Path(name).read_bytes() for name in write(f"a.{end}", f"b.{end}"))
    assert ferry.predict(first_value, read(column([second, first]))).tolist() == [1, 0]
    records = [{"bytes": second, "path": "gone"}, {"bytes": None, "path": f"a.{end}"}]
    rows = read(column([*records, {"bytes": b"junk", "path": None}, None]))
    assert rows.paths == ["gone", f"a.{end}", None, None]
    assert rows[0].all() and not rows[1].any()
    with pytest.raises(OSError, match="content cannot be read"):
        rows[2]
