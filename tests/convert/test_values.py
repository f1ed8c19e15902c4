"""Values arrive as they were given, or there is an error."""

import copy
import random
import weakref
from collections import UserDict
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchferry as ferry


def same(x):
    return x


def objects(items):
    return np.fromiter(items, object, len(items))


def decimals(ids):
    return [None if i is None else Decimal(i) for i in ids]


CONTAINERS = {
    "list": list,
    "objects": objects,
    "decimals": decimals,
    "chunks": lambda ids: ferry.Chunks([ids[:1], ids[1:]]),
    "array chunks": lambda ids: ferry.Chunks([np.array([i]) for i in ids]),
    "masked": lambda ids: np.ma.array([i or 0 for i in ids], "int64", mask=pd.isna(objects(ids))),
    "pandas objects": lambda ids: pd.Series(ids, dtype=object),
    "pandas nullable": lambda ids: pd.Series(objects(ids)).astype("Int64"),
    "pandas decimals": lambda ids: pd.Series(decimals(ids)),
    "pandas arrow": lambda ids: pd.Series(decimals(ids), dtype=pd.ArrowDtype(pa.decimal128(38, 2))),
    "pandas frame": lambda ids: pd.DataFrame({"id": objects(ids)}),
    "pandas lists": lambda ids: pd.Series([[i] for i in ids]),
    "polars": lambda ids: pl.Series(ids, dtype=pl.Int64),
    "polars wide": lambda ids: pl.Series(ids, dtype=pl.Int128),
    "polars decimals": lambda ids: pl.Series(decimals(ids), dtype=pl.Decimal(38, 2)),
    "polars lists": lambda ids: pl.Series([[i] for i in ids], dtype=pl.List(pl.Int64)),
    "arrow": lambda ids: pa.array(ids, pa.uint64()),
    "arrow decimals": lambda ids: pa.array(decimals(ids), pa.decimal128(38, 0)),
    "arrow frame": lambda ids: pa.table({"id": pa.array(decimals(ids), pa.decimal128(38, 0))}),
}
ROUTES = {
    "columns": lambda x, ids: ((x, ids), None),
    "stream": lambda x, ids: (iter([(x, ids)]), None),
    "prepared": lambda x, ids: ({"id": ids, "x": x}, lambda b: (b["x"], b["id"])),
}


def draw_ids(rng):
    kinds = [5, -3, 2**53 + 1, -(2**60) - 1, 2**63 + 1, 2**70 + 1, None]
    kinds = rng.sample(kinds, rng.randint(1, 3))
    return [i and i + 2 * rng.randrange(9) for i in rng.choices(kinds, k=rng.randint(2, 4))]


def as_python(value):
    if isinstance(value, list | np.ndarray):
        return as_python(value[0])
    value = value.item() if isinstance(value, np.generic) else value
    return None if pd.isna(value) else value


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.slow
def test_ids_come_back_exact_or_there_is_an_error(container, route):
    rng, exact = random.Random(container + route), 0
    for _ in range(25):
        ids = draw_ids(rng)
        try:
            column = CONTAINERS[container](ids)
        except (TypeError, ValueError, OverflowError):  # The container cannot hold them.
            continue
        data, prepare = ROUTES[route](np.ones(len(ids)), column)
        options = {"has_label": True, "prepare": prepare, "batch_size": rng.randint(1, 4)}
        try:
            found = ferry.predict(same, data, **options)[1]
        except (TypeError, ValueError):
            continue
        assert list(map(as_python, found)) == ids
        exact += 1
    assert exact or (route == "stream" and "chunks" in container)


@pytest.mark.parametrize(
    "ids", [[2**63 + 1, 5], [2**63 + 1, -1], [2**70, 1], [2**53 + 1, 0.5], [Decimal(2**55 + 1)] * 2]
)
@pytest.mark.parametrize("container", [list, objects, lambda ids: pd.Series(ids, dtype=object)])
def test_wide_ids_are_not_refused(ids, container):
    found = ferry.predict(same, (np.ones(2), container(ids)), has_label=True, batch_size=1)[1]
    assert list(map(as_python, found)) == ids


def test_long_decimals_stay_decimals_and_short_ones_become_floats():
    def labels(text):
        return ferry.predict(same, ([1], pl.Series([Decimal(text)])), has_label=True)[1]

    assert labels("1.23456789012345678901") == [Decimal("1.23456789012345678901")]
    assert labels("0.10").tolist() == [0.1]


def test_inputs_are_not_rounded_in_silence():
    assert ferry.to_tensor([2**63 + 1, 5]).tolist() == [2**63 + 1, 5]
    assert ferry.to_tensor(pl.Series([Decimal(2**55 + 1)])).tolist() == [2**55 + 1]
    for column in ([2**53 + 1, 0.5], pl.Series([2**53 + 1, None])):
        with pytest.raises(ValueError, match="rounded"):
            ferry.Batches(column)
    with pytest.raises(ValueError, match="round"):
        ferry.concat([np.array([2**63 + 1]), np.array([5])])


class Boxes(torch.Tensor):
    """As in torchvision, operations give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl


class Tagged(torch.Tensor):
    """Operations keep the class, but not the attributes."""


def seen_by_prepare(data):
    seen = []
    ferry.predict(same, data, prepare=lambda batch: seen.append(batch) or batch)
    return seen[-1]


def dataset_of(x):
    return torch.utils.data.Subset(ferry.unbatch(x), range(3))


@pytest.mark.parametrize("cls", [Boxes, Tagged])
@pytest.mark.parametrize(
    "route",
    [
        lambda x: next(iter(ferry.Batches(x, 2))),
        lambda x: next(iter(ferry.Batches(x, 2, shuffle=True, device="meta"))),
        lambda x: next(iter(ferry.Batches(dataset_of({"x": x}), 2)))["x"],
        lambda x: ferry.CachedDataset([(x, 0)], transform=same)[0][0],
        lambda x: ferry.to_tensor(x, copy=True),
        lambda x: ferry.to_half(ferry.detach(x)),
        lambda x: ferry.concat([x, x]),
        lambda x: ferry.stack(ferry.unbatch(x)),
        lambda x: ferry.Chunks([x, x])[1:5],
        seen_by_prepare,
        lambda x: seen_by_prepare(iter([x])),
    ],
)
def test_a_tensor_keeps_its_class_and_attributes(route, cls):
    x = torch.ones(3, 4).as_subclass(cls)
    x.canvas_size = (8, 9)
    found = route(x)
    assert (type(found), found.canvas_size) == (cls, (8, 9))


def test_rows_of_a_parameter_are_no_parameter():
    assert type(next(iter(ferry.Batches(nn.Parameter(torch.ones(3)))))) is torch.Tensor


FRAME = pd.DataFrame({"a": [1.0, 1.0], "b": [2.0, 2.0]})
GRADES = [pd.Series(pd.Categorical(["x", "y"], order)) for order in (["x", "y"], ["y", "x"])]
Y = np.ones((2, 1))


def fit(data, model=None, loss=F.mse_loss, **options):
    model = model or nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    return ferry.fit(model, data, loss=loss, optimizer=optimizer, epochs=1, **options)


@pytest.mark.parametrize("other", [FRAME[["b", "a"]], pl.DataFrame(FRAME[["b", "a"]])])
@pytest.mark.parametrize(
    "run",
    [
        lambda a, b: ferry.predict(lambda x, y: x, iter([a, b])),
        lambda a, b: ferry.evaluate(nn.Linear(2, 1), iter([a, b]), loss=F.mse_loss),
        lambda a, b: fit(iter([a, b])),
        lambda a, b: fit(a, valid=DataLoader([b], None, collate_fn=same)),
        lambda a, b: fit(iter([a]), valid=b),
    ],
)
def test_reordered_columns_are_refused(run, other):
    run((FRAME, Y), (pl.DataFrame(FRAME), Y))
    with pytest.raises(ValueError, match="same order"):
        run((FRAME, Y), (other, Y))


def test_reordered_categories_are_refused_and_other_names_pass():
    with pytest.raises(ValueError, match="same order"):
        ferry.predict(lambda x, y: x, iter([(grades, Y) for grades in GRADES]))
    found = ferry.predict(lambda x, y: x, iter([(FRAME, Y), (FRAME.add_suffix("2"), Y)]))
    assert found.tolist() == 2 * FRAME.to_numpy().tolist()


def test_a_predictor_compares_frames_of_different_libraries():
    predictor = ferry.Predictor(same)
    predictor(FRAME)
    with pytest.raises(ValueError, match="same order"):
        predictor(pl.DataFrame(FRAME[["b", "a"]]))


class Graph:
    """As in PyTorch Geometric, the tensors are in a store that points back to its graph."""

    num_graphs = 2

    def __init__(self, **tensors):
        self.store = UserDict(tensors)
        self.store.parent = weakref.ref(self)

    def __copy__(self):
        return Graph(**copy.copy(self.store))

    def to(self, device):
        self.store.update({name: value.to(device) for name, value in self.store.items()})
        return self


@pytest.mark.parametrize(
    "cast",
    [
        ferry.to_half,
        lambda graph: ferry.to_device(graph, "meta", dtype="float16"),
        lambda graph: ferry.to_tensor({"graph": graph}, dtype="float16")["graph"],
    ],
)
def test_a_dtype_reaches_a_graph_and_spares_its_indices(cast):
    graph = Graph(x=torch.ones(2), edges=torch.arange(2))
    found = cast(graph)
    assert [value.dtype for value in found.store.values()] == [torch.float16, torch.int64]
    assert graph.store["x"].dtype == torch.float32


def test_predict_casts_a_graph():
    graphs = iter([Graph(x=torch.ones(2))])
    assert ferry.predict(lambda g: g.store["x"], graphs, dtype="float64").dtype == np.float64


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("library", [same, lambda c: pa.chunked_array([c[:1], c[1:]]), pl.Series])
def test_an_arrow_column_of_tensors(library, axes):
    images = np.arange(120, dtype="float32").reshape(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=axes)
    storage = pa.FixedSizeListArray.from_arrays(images.reshape(-1), 24)
    column = pa.ExtensionArray.from_storage(kind, storage)[1:4]
    found = ferry.predict(same, library(column), batch_size=2)
    assert np.array_equal(found, [image.transpose(axes) for image in images[1:4]])


def test_an_object_array_of_vectors():
    column = objects([np.full(2, i, "float32") for i in range(3)])
    assert ferry.to_tensor(column).tolist() == [[0, 0], [1, 1], [2, 2]]
    assert ferry.predict(nn.Linear(2, 1), column).shape == (3, 1)
    with pytest.raises(ValueError, match="Ragged"):
        ferry.to_tensor(objects([np.ones(1), np.ones(2)]))


def test_a_tensordict_with_text_for_each_row():
    TensorDict = pytest.importorskip("tensordict").TensorDict
    batch = torch.stack([TensorDict({"x": torch.ones(2), "name": name}) for name in "abc"])
    assert list(ferry.to_device(batch, "meta")["name"]) == ["a", "b", "c"]
    for data in (batch, iter([batch])):
        options = {"prepare": ferry.prepare_batch("x", "name"), "batch_size": 2}
        assert ferry.predict(same, data, has_label=True, **options)[1] == ["a", "b", "c"]


@pytest.mark.parametrize("container", [list, objects, pd.Series, pl.Series, pa.array])
def test_prepare_gets_missing_text_as_none(container):
    def lengths(texts):
        return [-1 if text is None else len(text) for text in texts]

    found = ferry.predict(same, container(["abc", None, "a"]), prepare=lengths, batch_size=1)
    assert found.tolist() == [3, -1, 1]


def test_a_ragged_field_of_a_dataset_is_named():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"x": [1.0, 2.0], "tokens": [[1], [1, 2]]})
    with pytest.raises(RuntimeError, match=r"\['tokens'\].*select_columns"):
        ferry.predict(same, data, prepare=lambda batch: batch["x"])
    assert ferry.predict(lambda x: x, data.select_columns("x")).tolist() == [1, 2]


@pytest.mark.parametrize("pieces", [([], ["ab", "c"]), (np.ones((0, 2)), np.ones((2, 2)))])
def test_an_empty_piece_in_a_labelled_stream(pieces):
    def prepare(batch):
        return torch.tensor([len(row) for row in batch[0]]), batch[1]

    stream = zip(pieces, [[], [1, 2]], strict=True)
    assert ferry.predict(same, stream, has_label=True, prepare=prepare)[1].tolist() == [1, 2]


class Detector(nn.Linear):
    def forward(self, images, targets=None):
        assert all(image.ndim == 3 for image in images)
        if targets is not None:
            return {"boxes": self.weight.sum()}
        return [{"boxes": torch.ones(image.shape[1], 4)} for image in images]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    "run",
    [
        lambda model, data, **options: fit(data, model, "model", **options),
        lambda model, data, **options: ferry.evaluate(model, data, loss="model", **options),
        lambda model, data, **options: ferry.predict(model, data, has_label=True, **options),
    ],
)
def test_the_error_for_a_loader_of_zipped_rows_names_a_way_that_works(run, size):
    rows = [(torch.ones(3, 4 + i, 5), {"boxes": torch.ones(i + 1, 4)}) for i in range(5)]
    loader = DataLoader(rows, size, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    with pytest.raises((TypeError, AssertionError)) as caught:
        run(Detector(1, 1), loader)
    assert "prepare=lambda batch: tuple(map(list, batch))" in " ".join(caught.value.__notes__)
    run(Detector(1, 1), loader, prepare=lambda batch: tuple(map(list, batch)))


def test_a_tensor_that_requires_grad_is_a_leaf_of_its_own():
    source = torch.ones(2)
    found = ferry.tensor(source, requires_grad=True)
    assert (found.is_leaf, found.requires_grad, source.requires_grad) == (True, True, False)
