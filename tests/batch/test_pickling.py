"""New pickles name only public things, so that no later move can break them."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
import torch

import torchferry as ferry
from torchferry.typed import TensorMask

X = np.arange(12.0).reshape(6, 2)


def advanced(iterable):
    next(iter(iterable))
    return iterable


def listed(items):
    return ferry.tree.map(lambda leaf: np.asarray(leaf).tolist(), list(items))


def picked(prepare):
    return listed([prepare({"a": [1.5], "b": [[2.5], [3.5]]})])


def ragged_parts(rows):
    return rows.padded().tolist(), rows.tolist(), type(rows.values)


ROWS = ferry.Rows(["a", "abc", "ab"], load=len, length=len, workers=1)
FIELDS = (
    ferry.Field("a", then=np.negative, dtype="int64"),
    ferry.Field("c", default=[7], move=False),
)

# How to make each, and how to read what it does.
OBJECTS = {
    "ragged": (lambda: ferry.Ragged([[1, 2], [3]], pad=-1), ragged_parts),
    "ragged images": (lambda: ferry.Ragged([torch.ones(1, 2), torch.ones(2, 1)]), ragged_parts),
    "chunks": (lambda: ferry.Chunks([X[:2], X[2:]]), lambda chunks: chunks[[5, 0]].tolist()),
    "field": (lambda: FIELDS[0], lambda field: picked(ferry.prepare_batch(field))),
    "fields": (lambda: ferry.prepare_batch(FIELDS, ["a"]), picked),
    "one field": (lambda: ferry.prepare_batch("a"), picked),
    "named fields": (lambda: ferry.prepare_batch(x="a"), picked),
    "slice": (lambda: ferry.prepare_batch(ferry.Field("b", slice(1))), picked),
    "whole batch": (ferry.prepare_batch, picked),
    "rows": (lambda: ROWS, list),
    "cached": (lambda: advanced(ferry.CachedDataset([1, 2], transform=float)), list),
    "cycle": (lambda: advanced(ferry.cycle([1, 2, 3])), lambda numbers: next(numbers)),
    "prefetch": (lambda: ferry.prefetch([X], "cpu", depth=3), listed),
    "typed": (lambda: TensorMask([1], classes=2), lambda mask: (mask.tolist(), mask.meta)),
    **{
        f"batches of {name}": (
            lambda data=data: advanced(ferry.Batches(data, 2, shuffle=True, seed=1)),
            listed,
        )
        for name, data in {
            "columns": {"x": X, "id": list("abcdef")},
            "a dataset": torch.utils.data.Subset(range(6), range(6)),
            "rows": ROWS,
        }.items()
    },
}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("name", OBJECTS)
def test_a_pickle_names_no_private_module(name):
    operations = pickletools.genops(pickle.dumps(OBJECTS[name][0]()))
    ours = [text for _, text, _ in operations if isinstance(text, str) and "torchferry" in text]
    assert ours and not [text for text in ours if "._" in text or ":_" in text]


@pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("name", OBJECTS)
def test_a_copy_does_what_the_original_does(name, duplicate):
    make, read = OBJECTS[name]
    twin = duplicate(make())
    assert type(twin) is type(make())
    assert read(twin) == read(make())


class Tagged:
    def __init__(self, tag, data):
        super().__init__(data)
        self.tag = tag


class OwnRagged(Tagged, ferry.Ragged): ...


class OwnChunks(Tagged, ferry.Chunks): ...


class OwnRows(Tagged, ferry.Rows): ...


class OwnCache(Tagged, ferry.CachedDataset): ...


class OwnBatches(Tagged, ferry.Batches): ...


class OwnField(Tagged, ferry.Field): ...


@pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("cls", [OwnRagged, OwnChunks, OwnRows, OwnCache, OwnBatches, OwnField])
def test_a_subclass_keeps_its_class_and_attributes(cls, duplicate):
    original = cls("a", ferry.Rows([[1], [2]]))
    twin = duplicate(original)
    assert (type(twin), twin.tag) == (cls, "a")
    assert repr(twin) == repr(original) if cls is OwnField else listed(twin) == listed(original)
