"""A table's pieces, and a table as the data of `predict`, `fit`, `evaluate` and `Batches`."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from jobs import At
from resuming import crash

import torchferry as ferry
from torchferry._formats import parquet, text
from torchferry.read import _table, table

FRAME = pd.DataFrame({"id": range(300), "x": np.arange(300) / 4, "text": ["a", "bcd", "ef"] * 100})


@pytest.fixture(params=["parquet", "csv", "jsonl"])
def folder(request, tmp_path, monkeypatch):
    """Three files, read in small pieces and windows."""
    monkeypatch.setattr(parquet, "PIECE_ROWS", 10)
    monkeypatch.setattr(text, "BLOCK_BYTES", 400)
    monkeypatch.setattr(_table, "_WINDOW_ROWS", 50)
    (tmp_path / "data").mkdir()
    for start in range(0, 300, 100):
        part, path = FRAME[start : start + 100], tmp_path / "data" / f"{start}.{request.param}"
        if request.param == "parquet":
            part.to_parquet(path, index=False, row_group_size=70)
        elif request.param == "csv":
            part.to_csv(path, index=False)
        else:
            part.to_json(path, orient="records", lines=True)
    return tmp_path / "data"


def pair(frame):
    return frame["x"].to_numpy()[:, None] / 75, frame["id"].to_numpy()[:, None] / 300


def test_iterating_gives_record_batches_each_time(folder):
    data = table(folder)
    assert data.columns == list(FRAME) and data._rows([]) == 300
    for again in (data, data, pickle.loads(pickle.dumps(data))):
        assert pa.Table.from_batches(again).to_pydict() == FRAME.to_dict("list")


def test_groups_can_be_left_out_and_pieces_do_not_depend_on_the_names(folder):
    data = table(folder)
    pieces = list(data._pieces(["X", "id"], ["ID", "id"], groups={1, 2}))
    assert sum(len(piece.inputs) for piece in pieces) == sum(data._group_rows()[1:3])
    for first, inputs, kept, _ in pieces:
        rows = FRAME[first : first + len(inputs)]
        assert inputs.to_pydict() == {"X": rows.x.tolist(), "id": rows.id.tolist()}
        assert [int(value) for value in kept["ID"].to_pylist()] == rows.id.tolist()
    bare = data._pieces([], [], groups={1, 2})
    assert [(p.first, len(p.kept)) for p in bare] == [(p.first, len(p.kept)) for p in pieces]


def test_others_are_the_columns_not_named(folder):
    assert table(folder)._others([" X"]) == ["id", "text"]
    assert table(folder, columns=["TEXT", "x"])._others(["X"]) == ["TEXT"]
    with pytest.raises(ValueError, match=r"no column 'y'.*\['id', 'x', 'text'\]"):
        table(folder)._others(["y"])
    with pytest.raises(ValueError, match="no column 'id'"):
        table(folder, columns=["x"])._others(["id"])


def test_kept_csv_columns_stay_as_written(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1.50,007\n 2,NA\n")
    (piece,) = table(tmp_path / "a.csv")._pieces(["a"], ["a", "b"])
    assert piece.inputs.to_pydict() == {"a": [1.5, 2]}
    assert piece.kept.to_pydict() == {"a": ["1.50", " 2"], "b": ["007", "NA"]}


def test_no_rows_are_one_piece(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n")
    (piece,) = table(tmp_path / "a.csv")._pieces(["a"], ["b"])
    assert (piece.inputs.to_pydict(), piece.kept.to_pydict()) == ({"a": []}, {"b": []})
    assert ferry.predict(torch.nn.Linear(2, 3), table(tmp_path / "a.csv")).shape == (0, 3)


def test_unread_parquet_groups_and_columns_are_not_decoded(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"a": range(20), "b": range(20)}), path, row_group_size=10)
    metadata = pq.read_metadata(path)
    with path.open("r+b") as file:
        for group, column in [(0, 0), (1, 1)]:
            file.seek(metadata.row_group(group).column(column).data_page_offset)
            file.write(b"\xff" * 20)
    (piece,) = table(path)._pieces(["a"], [], groups={1})
    assert piece.inputs["a"].to_pylist() == list(range(10, 20))
    with pytest.raises(ValueError, match=r"a\.parquet is damaged"):
        table(path).to_arrow()


def test_a_huge_row_group_is_read_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "PIECE_BYTES", 2**20)
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(2**23), 256)
    pq.write_table(pa.table({"v": vectors}), tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in table(tmp_path / "a.parquet")]
    assert max(held) < vectors.nbytes / 4


@pytest.mark.parametrize("batch_size", [None, 7])
def test_predict_reads_it_as_a_frame(folder, batch_size):
    model, data = torch.nn.Linear(2, 3), table(folder, columns=["x", "id"])
    found = ferry.predict(model, data, batch_size=batch_size)
    np.testing.assert_allclose(found, ferry.predict(model, FRAME[["x", "id"]]), atol=1e-4)

    def lengths(frame):
        return np.array([len(text) for text in frame["text"].to_pylist()])

    found = ferry.predict(lambda n: n, table(folder), prepare=lengths, batch_size=batch_size)
    assert found.tolist() == FRAME.text.str.len().tolist()


def test_batches_are_whole_across_pieces_and_files(folder):
    batches = list(ferry.Batches(table(folder, columns=["id"]), 16))
    assert [len(batch) for batch in batches] == [16] * 18 + [12]
    assert torch.cat(batches)[:, 0].tolist() == list(range(300))


@pytest.mark.parametrize("window", [40, 1000])
def test_shuffling_is_seeded_and_loses_no_row(folder, window, monkeypatch):
    monkeypatch.setattr(_table, "_SHUFFLE_ROWS", window)

    def epochs():
        loader = ferry.Batches(table(folder, columns=["id"]), 16, shuffle=True, seed=0)
        return [torch.cat(list(loader))[:, 0].tolist() for _ in range(6)]

    orders = epochs()
    assert orders == epochs() and orders[0] != orders[1]
    assert all(sorted(order) == list(range(300)) for order in orders)
    assert len({row // 100 for order in orders for row in order[:16]}) > 1


def train(data, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"loss": torch.nn.MSELoss(), "prepare": pair, "epochs": 2, "batch_size": 16} | options
    ferry.fit(model, data, optimizer=optimizer, **options)
    return model


def test_fit_and_evaluate_agree_with_a_frame(folder):
    data, frame = table(folder), pa.table(FRAME)
    model = train(data, shuffle=False, valid=data)
    assert torch.equal(model.weight, train(frame, shuffle=False).weight)
    scores = [
        ferry.evaluate(model, d, loss=torch.nn.MSELoss(), prepare=pair) for d in (data, frame)
    ]
    assert scores[0] == pytest.approx(scores[1])


def test_a_shuffled_fit_resumes_exactly(folder, tmp_path):
    def saving():
        return [ferry.callbacks.Checkpoint(tmp_path / "run", every_steps=4)]

    with pytest.raises(KeyError):
        train(table(folder), callbacks=[*saving(), At(25, crash)])
    resumed = train(table(folder), callbacks=saving())
    assert torch.equal(resumed.weight, train(table(folder)).weight)


def test_fit_refuses_validation_columns_in_another_order(folder):
    data, valid = table(folder, columns=["x", "id"]), table(folder, columns=["id", "x"])
    with pytest.raises(ValueError, match="other columns"):
        train(data, valid=valid, prepare=None)


def test_other_libraries_take_it(folder):
    data = table(folder)
    assert len(data) == 300
    pd.testing.assert_frame_equal(data.to_pandas(), FRAME)
    assert pa.table(data).to_pydict() == FRAME.to_dict("list")


def test_it_prints_its_first_rows_as_text(tmp_path):
    (tmp_path / "a.csv").write_text(
        'id,text\n007,"\x1b[2Jtwo\nlines"\n' + f"8,{'long ' * 20}\n" * 9
    )
    lines = repr(table(tmp_path)).splitlines()
    assert lines[1:4] == [
        "id   text",
        r"007  \x1b[2Jtwo\nlines",
        "8    long long long long long long...",
    ]
    assert len(lines) == 7


def test_a_file_that_changes_while_it_is_read_is_refused(folder):
    batches, path = iter(table(folder)), min(folder.iterdir())
    next(batches)
    path.write_bytes(max(folder.iterdir()).read_bytes() + b"\n")
    with pytest.raises(ValueError, match="has changed"):
        list(batches)


def test_a_job_that_fails_leaves_no_file_open(folder, monkeypatch):
    def tracked(path, *arguments, **options):
        opened.append(original(path, *arguments, **options))
        return opened[-1]

    opened, original = [], Path.open
    monkeypatch.setattr(Path, "open", tracked)
    with pytest.raises(ZeroDivisionError) as caught:
        ferry.predict_table(lambda x: 1 // 0, table(folder), inputs="x", batch_size=5)
    assert caught.tb and opened and all(file.closed for file in opened)


def test_a_piece_of_repeated_text_is_small(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(2**16, np.int32), ["p" * 4000])
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", store_schema=False)
    assert next(iter(table(tmp_path))).nbytes < 2**25


def test_chats_reach_a_function_as_lists(tmp_path):
    chats = [[{"role": "user", "content": "Hello"}] * n for n in (1, 2)]
    frame = pd.DataFrame({"chat": chats})
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for data in (frame, table(tmp_path)):
        found = ferry.predict_table(lambda rows: list(map(repr, rows)), data, inputs="chat")
        assert list(map(str, found["output"])) == list(map(repr, chats))


def test_a_header_alone_gives_an_empty_result(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n")
    data = table(tmp_path, types={"text": str})
    found = ferry.predict_table(lambda texts: [t.upper() for t in texts], data, inputs="text")
    assert found.to_pydict() == {"id": [], "output": []}


def test_many_rare_keys_that_are_not_used_take_little_memory(tmp_path):
    lines = (f'{{"n": {n}, "words": {{"w{n % 1000}": 1}}}}\n' for n in range(20_000))
    (tmp_path / "a.jsonl").write_text("".join(lines))
    before = pa.default_memory_pool().total_bytes_allocated()
    assert table(tmp_path, columns=["n"]).to_arrow()["n"].to_pylist() == list(range(20_000))
    assert pa.default_memory_pool().total_bytes_allocated() - before < 2**24
