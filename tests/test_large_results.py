import json
import os
import shutil
import threading
from pathlib import Path

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from awkward import Pair, Spy, arrays
from hypothesis import given, settings
from torch import nn

import torchferry as ferry
from torchferry import Ragged, predict

x = np.arange(40.0).reshape(20, 2)
ROWS = [list(range(number % 7)) for number in range(20)]


class Failing:
    """Doubles its rows, and fails once it has seen `budget` of them."""

    def __init__(self, budget=10**9, fn=lambda rows: 2 * rows):
        self.budget, self.fn, self.seen = budget, fn, 0

    def __call__(self, rows, *more):
        if self.seen >= self.budget:
            raise KeyboardInterrupt
        self.seen += len(rows)
        return self.fn(rows, *more)


def interrupt(model, data, out, **options):
    with pytest.raises(KeyboardInterrupt):
        predict(model, data, out=out, **{"batch_size": 4, **options})
    assert not out.exists()


@settings(max_examples=20)
@given(array=arrays(rows=5))
def test_a_file_holds_what_memory_would(tmp_path_factory, array):
    out = tmp_path_factory.mktemp("out") / "y.npy"
    result = predict(lambda rows: rows, iter([array[:2], array[2:]]), out=out)
    assert isinstance(result, np.memmap) or not array.size
    np.testing.assert_array_equal(np.load(out), array)
    assert os.listdir(out.parent) == ["y.npy"]


def everything(values, mask):
    kept = [row[flags] for row, flags in zip(values, mask, strict=True)]
    return {
        "pair": Pair(values.sum(1), None),
        "tokens": Ragged.from_padded(values, mask),
        "squares": Ragged([row[:, None] * row for row in kept]),
        "text": ["é" * len(row) for row in kept],
        "found": [{"boxes": row[:, None].repeat(1, 4), "n": len(row), "tag": "t"} for row in kept],
    }


def check_everything(result):
    assert ferry.first_leaf(result["pair"]).tolist() == [sum(row) for row in ROWS]
    assert result["tokens"].tolist() == ROWS
    assert result["squares"].tolist() == [[[a * b for b in row] for a in row] for row in ROWS]
    assert result["text"] == ["é" * len(row) for row in ROWS]
    for found, row in zip(result["found"], ROWS, strict=True):
        assert (found["boxes"].shape, found["n"], found["tag"]) == ((len(row), 4), len(row), "t")
        assert found["boxes"][:, 0].tolist() == row


@pytest.mark.parametrize("budget", [None, 10, 18])
def test_a_tree_of_every_kind_of_leaf(tmp_path, budget):
    out, data = tmp_path / "out", (Ragged(ROWS), Ragged(ROWS).mask())
    if budget:
        interrupt(Failing(budget, everything), data, out, batch_size=None)
    result = predict(everything, data, out=out, resume=True, batch_size=3)
    check_everything(result)
    assert type(result["pair"]) is Pair
    check_everything(ferry.load_predictions(out))
    check_everything(predict(everything, data))


def test_stored_samples_of_version_1_open():
    samples = Path(__file__).parent / "samples"
    check_everything(ferry.load_predictions(samples / "result-v1"))


@pytest.mark.parametrize(("name", "probed"), [("unfinished-v1", 2), ("unfinished-v1-witness", 4)])
def test_an_unfinished_result_of_version_1_resumes(tmp_path, name, probed):
    shutil.copytree(Path(__file__).parent / f"samples/{name}.partial", tmp_path / "out.partial")
    model, rows = Failing(fn=everything), Ragged(ROWS)
    check_everything(
        predict(model, (rows, rows.mask()), out=tmp_path / "out", resume=True, batch_size=4)
    )
    assert model.seen == 8 + probed


def test_resume_computes_only_what_is_left(tmp_path):
    out = tmp_path / "y.npy"
    interrupt(Failing(18), x, out)
    with pytest.raises(FileNotFoundError, match="resume=True"):
        ferry.load_predictions(out)
    model = Failing()
    np.testing.assert_array_equal(predict(model, x, out=out, resume=True, batch_size=5), 2 * x)
    assert model.seen == 8 + 4  # Two rows check the first axis, and two the values.


def test_resume_of_parquet_batches_of_another_size(tmp_path):
    texts = ["a" * (number * 7 % 23) for number in range(50)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "in.parquet")

    def run(model, size):
        return predict(
            model,
            pq.ParquetFile(tmp_path / "in.parquet").iter_batches(size),
            prepare=lambda batch: [len(text) for text in batch["text"].to_pylist()],
            out=tmp_path / "y.npy",
            resume=True,
        )

    with pytest.raises(KeyboardInterrupt):
        run(Failing(30), 16)
    model = Failing()
    assert run(model, 9).tolist() == [2 * len(text) for text in texts]
    assert model.seen < 35


def test_resume_refuses_other_work_and_keeps_the_old(tmp_path):
    out, net = tmp_path / "y.npy", nn.Linear(2, 1)
    model = Failing(18, net)
    interrupt(model, x, out)
    for other, data, reason in [
        (nn.Linear(2, 1), x, "weights"),
        (net, x[:19], "20 rows"),
        (net, x[::-1], "row 0"),
        (net, iter([x[:8]]), "more rows"),
        (lambda rows: net(rows).repeat(1, 2), x, "shapes"),
    ]:
        with pytest.raises(ValueError, match=reason):
            predict(other, data, out=out, resume=True)
    spy = Spy(net)
    np.testing.assert_allclose(predict(spy, x, out=out, resume=True), predict(net, x), rtol=1e-6)
    assert max(spy.sizes) == 8


def test_without_resume_it_starts_again(tmp_path):
    interrupt(Failing(18), x, tmp_path / "y.npy")
    np.testing.assert_array_equal(predict(lambda v: -v, x, out=tmp_path / "y.npy"), -x)


def test_a_torn_journal_costs_only_time(tmp_path):
    interrupt(Failing(18), x, tmp_path / "y.npy")
    (journal,) = tmp_path.rglob("*.journal")
    journal.write_bytes(journal.read_bytes().replace(b"12]", b"20]"))
    np.testing.assert_array_equal(predict(Failing(), x, out=tmp_path / "y.npy", resume=True), 2 * x)


def test_a_full_disk_is_an_error_and_can_be_resumed(tmp_path):
    assert jobs.finish(jobs.predict_until_the_disk_is_full, tmp_path / "y.npy") == 28
    model = Failing()
    result = predict(model, np.arange(1000.0), batch_size=100, out=tmp_path / "y.npy", resume=True)
    np.testing.assert_array_equal(result, 2 * np.arange(1000.0))
    assert model.seen == 500 + 4


def test_a_second_run_is_refused_until_the_first_is_killed(tmp_path):
    out, data = tmp_path / "y.npy", np.arange(1000.0)
    process = jobs.start(jobs.predict_slowly, out)
    try:
        jobs.wait_for(lambda: any(p.stat().st_size for p in tmp_path.rglob("*.journal")), process)
        with pytest.raises(RuntimeError, match="Another run"):
            predict(Failing(), data, out=out)
    finally:
        process.kill()
        process.join()
    model = Failing()
    np.testing.assert_array_equal(
        predict(model, data, out=out, resume=True, batch_size=50), 2 * data
    )
    assert model.seen < 1000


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


def test_zero_rows_and_newer_formats(tmp_path):
    result = predict(
        lambda v: (v, Ragged(v), [""] * len(v)), torch.ones(0, 3), out=tmp_path / "out"
    )
    assert (result[0].shape, len(result[1]), len(result[2])) == ((0, 3), 0, 0)
    (tmp_path / "out/torchferry.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="Upgrade"):
        ferry.load_predictions(tmp_path / "out")


def test_resume_refuses_another_prepare(tmp_path):
    interrupt(Failing(18), x, tmp_path / "y.npy", prepare=torch.neg)
    with pytest.raises(ValueError, match="prepared differently"):
        predict(Failing(), x, out=tmp_path / "y.npy", resume=True, prepare=torch.exp)


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: {"a": Ragged(v), "b": None}])
def test_resume_refuses_other_code_but_not_other_rounding(tmp_path, wrap):
    out = tmp_path / "out"
    interrupt(Failing(18, lambda v: wrap(v / 3)), x, out)
    with pytest.raises(ValueError, match="other values"):
        predict(lambda v: wrap(v / 4), x, out=out, resume=True)
    model = Failing(fn=lambda v: wrap((v / 3).bfloat16().double()))
    result = ferry.first_leaf(predict(model, x, out=out, resume=True, batch_size=4))
    np.testing.assert_allclose(result.tolist(), x / 3, rtol=0.01)
    assert model.seen < len(x)


def test_resume_refuses_other_detections(tmp_path):
    interrupt(Failing(18, lambda v: [{"boxes": row} for row in v]), x, tmp_path / "out")
    with pytest.raises(ValueError, match="other values"):
        predict(lambda v: [{"boxes": 9 * row} for row in v], x, out=tmp_path / "out", resume=True)


@pytest.mark.parametrize("draw", [torch.rand, np.random.default_rng(0).random])
def test_a_random_model_can_be_resumed(tmp_path, draw):
    def noisy(rows):
        return rows[:, 0] + torch.as_tensor(draw(len(rows)))

    interrupt(Failing(18, noisy), x, tmp_path / "y.npy")
    model = Failing(fn=noisy)
    result = predict(model, x, out=tmp_path / "y.npy", resume=True, batch_size=4)
    np.testing.assert_array_equal(np.floor(result), x[:, 0])
    assert model.seen < len(x)


@pytest.mark.parametrize("ids", [[None, "b", "c"], ["a", "b", None], [2**60 + 1, None, 3]])
def test_ids_with_gaps_are_named_as_the_fault(tmp_path, ids):
    with pytest.raises(ValueError, match=r"data\[1\] has missing values"):
        predict(Failing(0), (x[:3], pa.array(ids)), has_label=True, out=tmp_path / "out")
    with pytest.raises(ValueError, match="output has missing values"):
        predict(lambda v: [None, "b"], iter([x[:2]]), out=tmp_path / "out")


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
