import errno
import os
import resource
import stat
import threading

import numpy as np
import pytest
import torch
from awkward import Pair, arrays
from hypothesis import given, settings
from stored_results import ROWS, Failing, check_everything, everything, interrupt, x

import torchferry as ferry
from torchferry import Ragged, predict
from torchferry._store.npy import NpyFile


@settings(max_examples=20)
@given(array=arrays(rows=5))
def test_a_file_holds_what_memory_would(tmp_path_factory, array):
    out = tmp_path_factory.mktemp("out") / "y.npy"
    result = predict(lambda rows: rows, iter([array[:2], array[2:]]), out=out)
    assert isinstance(result, np.memmap) or not array.size
    np.testing.assert_array_equal(np.load(out), array)
    assert os.listdir(out.parent) == ["y.npy"]


@pytest.mark.parametrize("budget", [None, 10, 18])
def test_a_tree_of_every_kind_of_leaf(tmp_path, budget):
    out, data = tmp_path / "out", (Ragged(ROWS), Ragged(ROWS).mask())
    if budget:
        interrupt(Failing(budget, everything), data, out, batch_size=None)
    result = predict(Failing(fn=everything), data, out=out, resume=True, batch_size=3)
    check_everything(result)
    assert type(result["pair"]) is Pair
    check_everything(ferry.load_predictions(out))
    check_everything(predict(everything, data))


def test_a_second_thread_is_refused(tmp_path):
    errors = []

    def second():
        try:
            predict(Failing(), x, out=tmp_path / "y.npy")
        except RuntimeError as error:
            errors.append(str(error))

    def model(rows):
        thread = threading.Thread(target=second)
        thread.start()
        thread.join()
        return rows

    np.testing.assert_array_equal(predict(model, x, out=tmp_path / "y.npy"), x)
    assert errors and all("Another run" in error for error in errors)


def test_keys_stay_inside_the_folder(tmp_path):
    keys = ["../up", "/abs", "a/b", "a_b", "A_B", "", "..", "x" * 500, "x" * 501, 3, "torchferry"]
    predict(lambda v: {key: v + n for n, key in enumerate(keys)}, x, out=tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]
    result = ferry.load_predictions(tmp_path / "out")
    assert [result[key][0, 0] for key in keys] == list(range(len(keys)))


def test_only_an_earlier_result_is_replaced(tmp_path):
    out = tmp_path / "out"
    predict(lambda v: {"a": v}, x, out=out)
    assert predict(lambda v: {"b": v}, x, out=out, tensors=True)["b"].add_(1)[0, 0] == 1
    assert sorted(os.listdir(out)) == ["b.npy", "torchferry.json"]
    (out / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        predict(Failing(0), x, out=out)
    assert ferry.load_predictions(out)["b"][0, 0] == 0
    with pytest.raises(ValueError, match="folder"):
        predict(lambda v: (v, v), x, out=tmp_path / "y.npy")
    assert os.listdir(tmp_path) == ["out"]


def test_another_formats_name_is_refused(tmp_path):
    with pytest.raises(ValueError, match="does not write"):
        predict(Failing(0), x, out=tmp_path / "scores.csv")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_gets_a_full_flush_where_the_file_system_has_one(monkeypatch, tmp_path, is_supported):
    import fcntl

    calls = []

    def control(descriptor, command):
        calls.append(command)
        if not is_supported:
            raise OSError

    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr("os.fsync", lambda descriptor: calls.append("plain"))
    ferry.predict(torch.neg, np.ones(3), out=tmp_path / "y.npy")
    assert "full" in calls
    assert calls.count("plain") == (0 if is_supported else calls.count("full"))


def test_many_leaves_need_few_descriptors(tmp_path):
    def model(rows):
        return [(rows + number, Ragged(rows)) for number in range(150)]

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 50, limits[1])
    )
    try:
        result = predict(model, x, batch_size=10, out=tmp_path / "out")
        loaded = ferry.load_predictions(tmp_path / "out", tensors=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert loaded[149][0].add_(1).tolist() == (x + 150).tolist()
    assert (result[149][0].tolist(), result[149][1].tolist()) == ((x + 149).tolist(), x.tolist())
    assert not result[149][0].flags.writeable


@pytest.mark.parametrize("shared", [False, True])
def test_only_a_shared_file_is_locked_and_by_whole_pages(monkeypatch, tmp_path, shared):
    ranges = []
    monkeypatch.setattr("fcntl.lockf", lambda file, mode, *span: span and ranges.append(span))
    NpyFile(tmp_path / "y.npy", np.float64, (), shared).write(np.array([20000, 10000]), np.ones(2))
    assert ranges == [(2**16, 2 * 2**16), (2**16, 2**16)] * shared


@pytest.mark.parametrize("view", [lambda v: v, lambda v: {"v": np.asarray(v)[1:]}])
def test_out_does_not_replace_what_it_reads(tmp_path, view):
    np.save(tmp_path / "x.npy", x)
    with pytest.raises(ValueError, match="is an input"):
        predict(
            lambda v: v, view(np.load(tmp_path / "x.npy", mmap_mode="r")), out=tmp_path / "x.npy"
        )


def test_a_file_system_that_cannot_sync_folders(tmp_path, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", files_only)
    np.testing.assert_array_equal(predict(torch.neg, x, out=tmp_path / "y.npy"), -x)
