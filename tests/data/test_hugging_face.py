import pickle

import numpy as np
import pytest
import torch
from torch import nn

import torchferry as ferry
from torchferry._data.dataset import DatasetSource, arrow_table_of
from torchferry._data.open import open_source

datasets = pytest.importorskip("datasets")

COLUMNS = {
    "text": ["ccc", "a", "", "é" * 9, "bb", "dddd"],
    "some_text": ["a", None, "b", "c", "d", "e"],
    "small": np.arange(6, dtype=np.int8),
    "unsigned": np.arange(6, dtype=np.uint16),
    "float": np.linspace(0, 1, 6, dtype=np.float32),
    "flag": [True, False] * 3,
    "vector": np.arange(12, dtype=np.float32).reshape(6, 2),
    "ids": np.arange(18, dtype=np.int32).reshape(6, 3),
    "matrix": np.arange(24).reshape(6, 2, 2).tolist(),
    "words": [["a", str(n)] for n in range(6)],
    "nested": [{"a": n, "b": [0.5, n]} for n in range(6)],
}
VIEWS = {
    "plain": lambda data: data,
    "chunks": lambda data: datasets.concatenate_datasets([data, data.select([]), data]),
    "slice": lambda data: data.select(range(2, 6)),
    "repeats": lambda data: data.select([5, 0, 0, 3]),
    "shuffled chunks": lambda data: datasets.concatenate_datasets([data] * 3).shuffle(seed=0),
}


def outcome(source, rows):
    def described(leaf):
        return (leaf.dtype, leaf.tolist()) if isinstance(leaf, torch.Tensor) else leaf

    try:
        return repr(ferry.tree.map(described, source.take(rows)))
    except TypeError as error:
        return str(error)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_batches_are_those_of_collated_items(view):
    data = view(datasets.Dataset.from_dict(COLUMNS))
    source = pickle.loads(pickle.dumps(open_source(data)))
    for rows in (slice(0, len(data)), slice(1, 2), slice(0, 0), np.array([3, 0, 3, 2])):
        assert outcome(source, rows) == outcome(DatasetSource(data), rows)
    assert source.fingerprint() == DatasetSource(data).fingerprint()
    assert arrow_table_of(data).to_pylist() == list(data)
    assert arrow_table_of(data.select([])).schema == data.data.schema


def test_text_is_sorted_by_length():
    def prepare(batch):
        seen.append(batch["text"])
        return torch.tensor([float(len(text)) for text in batch["text"]])

    seen, texts = [], ["a", "b" * 9] * 10
    data = datasets.Dataset.from_dict({"text": texts, "n": range(20)}).select(range(19, -1, -1))
    assert ferry.predict(lambda x: x + 0, data, prepare=prepare).tolist() == [9, 1] * 10
    assert seen[-2:] == [["b" * 9] * 10, ["a"] * 10]


def test_only_the_columns_in_use_are_read():
    ragged = [[1] * n for n in range(1, 7)]  # It could not be collated.
    data = datasets.Dataset.from_dict({"x": COLUMNS["vector"], "y": [0, 1] * 3, "other": ragged})
    model, pick = nn.Linear(2, 2), ferry.prepare_batch("x", "y")
    options = {"loss": nn.CrossEntropyLoss(), "prepare": pick}
    assert ferry.predict(model, data, prepare=pick, has_label=True)[1].tolist() == [0, 1] * 3
    ferry.fit(model, data, optimizer=torch.optim.SGD(model.parameters()), epochs=1, **options)
    expected = ferry.evaluate(model, (COLUMNS["vector"], [0, 1] * 3), loss=options["loss"])
    assert ferry.evaluate(model, data, **options) == pytest.approx(expected)
    with pytest.raises(KeyError, match=r"\['x', 'y'\]"):
        ferry.predict(model, data.remove_columns("other"), prepare=ferry.prepare_batch("x", "z"))


def test_a_callback_still_sees_every_column():
    class Spy:
        def on_batch_end(self, state):
            seen.extend(state.batch["id"])

    seen, model = [], nn.Linear(1, 1)
    data = datasets.Dataset.from_dict({"x": [[1.0], [2.0]], "id": ["a", "b"]})
    options = {"loss": nn.MSELoss(), "prepare": ferry.prepare_batch("x", "x"), "callbacks": [Spy()]}
    ferry.fit(model, data, optimizer=torch.optim.SGD(model.parameters()), epochs=1, **options)
    assert sorted(seen) == ["a", "b"]


def test_items_that_are_not_the_table_are_read_one_by_one():
    data = datasets.Dataset.from_dict({"x": [1, 2], "path": ["a.png", "b.png"]})
    for other in (
        data.with_format("torch"),
        data.with_format(None, columns=["x"]),
        data.with_transform(lambda batch: batch),
        data.cast_column("path", datasets.Image()),
    ):
        assert type(open_source(other)) is DatasetSource
        assert arrow_table_of(other) is None
    assert arrow_table_of(data.data.table) is None
