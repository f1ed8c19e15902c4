import functools
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from awkward import CONTAINERS, Frozen, Spy, arrays
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import torchferry as ferry
from torchferry import Field, Ragged, predict, prepare_batch
from torchferry._batch.placing import copied

x = np.random.default_rng(0).normal(size=(5, 3))
t = torch.tensor(x, dtype=torch.float32)


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5))


def expected(net):
    return net[0](t).detach().numpy()


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)
    assert np.shape(found) == np.shape(wanted)


@pytest.fixture(params=[None, 1, 2, 5])
def size(request):
    return request.param


@given(arrays(rows=7), st.sampled_from([None, 1, 2, 3, 7, 100]), st.sampled_from([1, 2]))
def test_batch_size_never_changes_the_result(array, size, threads):
    result = predict(lambda rows: rows, array, batch_size=size, threads=threads)
    assert (result.dtype.name, result.shape) == (array.dtype.name, array.shape)
    np.testing.assert_array_equal(result, array)


@pytest.mark.parametrize(
    "make",
    [
        lambda: x,
        lambda: t.clone().requires_grad_(),
        lambda: x.tolist(),
        lambda: {"input": x},
        lambda: TensorDataset(t),
        lambda: Subset(TensorDataset(t.flip(0)), [4, 3, 2, 1, -5]),
        lambda: Subset(x, range(5)),
        lambda: DataLoader(TensorDataset(t), 2),
        lambda: DataLoader(TensorDataset(t), batch_sampler=[[0, 1], [2, 3, 4]]),
        lambda: DataLoader(list(x), 2, num_workers=1),
        lambda: DataLoader([x[:3], x[3:]], batch_size=None),
        lambda: ferry.Batches(x, 2),
        lambda: iter([x[:1], x[1:1], [t[1:]]]),
    ],
)
def test_every_kind_of_data(net, make, size):
    result = predict(net, make(), batch_size=size)
    close(result, expected(net))
    assert result.dtype == np.float32


def test_a_tensor_loader_is_sliced(net, monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    close(predict(net, DataLoader(TensorDataset(t), 2, drop_last=True)), expected(net)[:4])
    loader = DataLoader(TensorDataset(t, torch.arange(5)), 2, shuffle=True)
    result, rows = predict(net, loader, has_label=True)
    close(result, expected(net)[rows])


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_output_keeps_its_structure(name, size):
    make, read = CONTAINERS[name]
    result = predict(lambda rows: make(rows, None), x, batch_size=size)
    assert type(result) is type(make(0, 0))
    close(read(result)[0], x)
    assert read(result)[1] is None


def test_model_output(size):
    from transformers.modeling_outputs import SequenceClassifierOutput as Output

    result = predict(lambda v: Output(logits=v, hidden_states=(v, -v)), x, batch_size=size)
    close(result.logits, x)
    close(result["hidden_states"][1], -x)


@pytest.mark.parametrize("rows", [1, 2, 3, 5])
@pytest.mark.parametrize("width", [1, 3])
def test_a_squeezed_row_is_put_right(size, rows, width):
    result = predict(lambda v: v[:, :width].squeeze(), x[:rows], batch_size=size)
    close(result, x[:rows, 0] if width == 1 else x[:rows])


@pytest.mark.parametrize("shape", [(5, 3), (4, 2), (2, 2), (5, 5), (1, 3)])
@pytest.mark.parametrize("wrong", [lambda v: v.sum(0), lambda v: v.T, lambda v: v.mean()])
def test_an_output_that_is_not_rows(shape, size, wrong):
    data = np.ones(shape)
    with pytest.raises(ValueError, match=r"output\['bad'\] .*call="):
        next(ferry.predict_iter(lambda v: {"ok": v, "bad": wrong(v)}, data, batch_size=size))


def test_outputs_that_change_between_batches():
    with pytest.raises(ValueError, match="depend on the batch size"):
        predict(lambda v: v @ v.T, x)
    with pytest.raises(ValueError, match="Ragged"):
        predict(lambda v: v, Ragged([[1], [1], [1, 2]]), batch_size=2)
    with pytest.raises(TypeError, match=r"float64 in one batch and torch\.int64"):
        predict(lambda v: v if v[0] else v.long(), np.arange(4.0), batch_size=2)
    with pytest.raises(ValueError, match="keys"):
        predict(lambda v: {int(v[0]): v}, np.arange(4), batch_size=2)
    with pytest.raises(TypeError, match=r"output\[1\] is a object"):
        predict(lambda v: (v, object()), x)


class Service:
    def __init__(self, net):
        self.net = net

    def __call__(self, rows):
        return self.run(rows)

    def run(self, rows):
        return self.net(rows)


GLOBAL = {}


def through_global(rows):
    return GLOBAL["net"](rows)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: lambda rows: net(rows),
        lambda net: lambda rows, inner=net: inner(rows),
        lambda net: net.forward,
        lambda net: functools.partial(lambda inner, rows: inner(rows), net),
        lambda net: (lambda nets: lambda rows: sum(inner(rows) for inner in nets))([net]),
        lambda net: (lambda service: lambda rows: service.run(rows))(Service(net)),
        lambda net: torch.no_grad()(lambda rows: net(rows)),
        lambda net: GLOBAL.update(net=net) or (lambda rows: through_global(rows)),
        lambda net: Service(net),
        lambda net: Service(net).run,
        lambda net: torch.compile(net, backend="eager", fullgraph=True),
    ],
)
def test_modules_inside_functions_run_in_eval_mode(net, wrap):
    close(predict(wrap(net), x), expected(net))
    assert all(module.training for module in net.modules())


def test_exported_modules(net):
    program = torch.export.export(net.eval(), (t,), dynamic_shapes=({0: torch.export.Dim("n")},))
    close(predict(program.module(), x), expected(net))
    fixed = torch.export.export(net, (t,))
    close(predict(fixed, x, batch_size=5), expected(net))


@pytest.mark.parametrize("fails", [False, True])
def test_modes_and_statistics_are_left_as_they_were(fails):
    model = nn.Sequential(
        nn.BatchNorm1d(3), nn.BatchNorm1d(3).eval(), nn.Linear(2 if fails else 3, 1)
    )
    before = copied(model.state_dict())
    if fails:
        with pytest.raises(RuntimeError, match="shapes"):
            predict(model, x)
    else:
        predict(model, x)
    assert [module.training for module in model.modules()] == [True, True, False, True]
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.is_grad_enabled()


def test_a_train_method_of_the_models_own_is_honoured():
    class Merging(nn.Module):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

        def forward(self, rows):
            return rows * self.merged

    model = nn.Sequential(Merging())
    close(predict(model, x), x)
    assert not model[0].merged


def test_labels_keep_their_kind(net, size):
    samples = [(row, f"file {number}", float(number)) for number, row in enumerate(t)]
    result, names, numbers = predict(net, DataLoader(samples, 2), has_label=True, batch_size=size)
    close(result, expected(net))
    assert (names, numbers.dtype) == ([f"file {number}" for number in range(5)], np.float64)
    days, tags = np.arange(5).astype("datetime64[D]"), Ragged([[n] * n for n in range(5)])
    _, found_days, found_tags = predict(net, (x, days, tags), has_label=True, batch_size=size)
    np.testing.assert_array_equal(found_days, days, strict=True)
    assert found_tags.tolist() == tags.tolist()


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ((x[:2], x), {}, ValueError, r"data\[1\] has 5 rows but data\[0\] has 2"),
        (Frozen(x, x[:2]), {}, ValueError, r"data\.b has 2 rows"),
        ([x, x], {}, TypeError, r"tuple\(data\).*stack.*DataLoader"),
        ([{"x": 1}], {}, TypeError, "three things"),
        ("text", {}, TypeError, "list of strings"),
        (None, {}, TypeError, "no rows"),
        (["a", None], {}, ValueError, "missing"),
        (iter([]), {}, ValueError, "spent"),
        (x, {"has_label": True}, TypeError, "prepare_batch"),
        (x, {"batch_size": 0}, ValueError, "batch_size"),
        (x, {"batch_size": 2.0}, TypeError, "batch_size"),
        (x, {"threads": 0}, ValueError, "threads"),
        (x, {"autocast": "float32"}, ValueError, "autocast"),
        (x, {"resume": True}, ValueError, "out="),
    ],
)
def test_bad_input_fails_before_any_work(data, options, error, message):
    spy = Spy(nn.Identity())
    with pytest.raises(error, match=message):
        predict(spy, data, **options)
    assert spy.sizes == []


def test_zero_rows(net):
    assert predict(net, x[:0]).shape == (0, 4)
    assert predict(net, DataLoader(TensorDataset(t[:0]))).shape == (0, 4)
    result, labels = predict(net, (x[:0], np.zeros(0, "i2")), has_label=True, tensors=True)
    assert (result.shape, labels.dtype) == ((0, 4), torch.int16)
    assert predict(net, [], prepare=lambda texts: torch.ones(len(texts), 3)).shape == (0, 4)
    assert len(predict(lambda v: Ragged(v), Ragged([]))) == 0


def test_a_model_that_caches_still_trains():
    model = nn.LazyLinear(1)
    predict(model, t)
    model(t).sum().backward()
    assert model.weight.grad is not None


def test_buffers_and_inputs_that_the_model_writes_into(size):
    buffer, data = torch.empty(5, 3), x.astype("f4")

    def model(rows):
        return buffer[: len(rows)].copy_(rows.mul_(2))

    for source in (data, torch.from_numpy(data), iter([data[:2], data[2:]])):
        close(predict(model, source, batch_size=size), 2 * x)
    close(np.concatenate(list(ferry.predict_iter(model, data, batch_size=size))), 2 * x)
    close(data, x)


def test_a_large_tensor_behind_a_view_is_freed():
    alive = []

    def model(rows):
        assert sum(ref() is not None for ref in alive) == 0
        hidden = rows[:, None].repeat(1, 100, 1)
        alive.append(weakref.ref(hidden.untyped_storage()))
        return hidden[:, 0]

    gc.disable()
    try:
        close(predict(model, x, batch_size=2), x)
    finally:
        gc.enable()


def limited(rows_that_fit):
    def model(rows):
        if len(rows) > rows_that_fit:
            torch.empty(2**60, dtype=torch.uint8)
        return rows.mul_(2)

    return model


@pytest.mark.parametrize(
    "message",
    [
        "Invalid buffer size: 14.40 GB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "MPS backend out of memory (MPS allocated: 9 GB)",
    ],
)
def test_each_back_ends_words_for_out_of_memory(message):
    def model(rows):
        if len(rows) > 2:
            raise RuntimeError(message)
        return rows

    assert predict(model, np.arange(8), batch_size=8).tolist() == [*range(8)]


@pytest.mark.parametrize("threads", [1, 2])
def test_out_of_memory_halves_the_batch(size, threads):
    for data in (x, DataLoader(list(x), 4)):
        close(predict(limited(1), data, batch_size=size, threads=threads), 2 * x)
    with pytest.raises(RuntimeError, match="allocate"):
        predict(limited(0), x, batch_size=size, threads=threads)


def test_a_shuffling_loader_warns(net):
    for loader in (DataLoader(t, shuffle=True), ferry.Batches(t, shuffle=True)):
        with pytest.warns(UserWarning, match="cannot be matched") as caught:
            predict(net, loader)
        assert caught[0].filename == __file__


def test_prepare_call_and_dtypes(net):
    def model(rows, ids, scale, meta):
        assert (rows.dtype, ids.dtype, type(meta)) == (torch.float32, torch.float64, np.ndarray)
        return net(rows) * scale

    prepare = prepare_batch("x", Field("x", dtype="float64"), "scale", Field("x", move=False))
    close(predict(model, iter([{"x": x, "scale": 2}]), prepare=prepare), 2 * expected(net))
    assert predict(lambda v: v, np.ones(3, "u1"), dtype="float16").dtype == np.float16
    half = predict(net, x, autocast="bfloat16", tensors=True, batch_size=2)
    assert half.dtype == torch.bfloat16
    np.testing.assert_allclose(half.float(), expected(net), atol=0.05)

    def saliency(model, rows):
        with torch.enable_grad():
            return torch.autograd.grad(model(rows.requires_grad_()).sum(), rows)[0]

    close(predict(net, x, call=saliency), net[0].weight.detach().sum(0).expand(5, 3))


def test_nested_lists_of_default_collate_are_tuples():
    loader = DataLoader([((row, row), 0) for row in t], 2)
    close(predict(lambda a, b: a + b, loader, has_label=True)[0], 2 * x)


def test_probes_draw_no_random_numbers():
    torch.manual_seed(1)
    wanted = torch.rand(5)
    torch.manual_seed(1)
    close(predict(lambda v: torch.rand(len(v)), x), wanted)


def test_automatic_size_follows_memory():
    def chosen(width):
        spy = Spy(nn.Sequential(nn.Linear(1, width), nn.Linear(width, 1)))
        predict(spy, np.ones((5000, 1)))
        assert spy.sizes[0] == 2
        return max(spy.sizes)

    assert chosen(2**10) == pytest.approx(2**23 / 2**12, rel=0.05)
    assert chosen(2**14) == pytest.approx(2**23 / 2**16, rel=0.05)
    opaque = Spy(lambda rows: rows.numpy() * 2)
    predict(opaque, np.ones((200, 1)))
    assert max(opaque.sizes) == 64


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=30), min_size=1, max_size=20),
    st.sampled_from([None, 3]),
)
def test_ragged_in_and_out(rows, size):
    def model(values, mask):
        kept = [row[flags] for row, flags in zip(values, mask, strict=True)]
        return values.sum(1), Ragged.from_padded(values, mask), [{"n": row} for row in kept]

    ragged = Ragged(rows)
    sums, same, records = predict(model, (ragged, ragged.mask()), batch_size=size)
    assert sums.tolist() == [sum(row) for row in rows]
    assert same.tolist() == [record["n"].tolist() for record in records] == rows


def test_text_is_sorted_in_windows_and_cut_by_elements():
    lengths = np.random.default_rng(0).integers(1, 2000, 9000)
    shapes = []

    def model(ids):
        shapes.append(ids.shape)
        return (ids[:, :, None] * torch.ones(16))[:, :, 0].sum(1)

    def tokenize(texts):
        counts = torch.tensor([len(text) for text in texts])
        return torch.arange(counts.max()) < counts[:, None]

    parts = list(ferry.predict_iter(model, ["a" * n for n in lengths], prepare=tokenize))
    assert [len(part) for part in parts] == [4096, 4096, 808]
    np.testing.assert_array_equal(np.concatenate(parts), lengths)
    elements = [rows * width for rows, width in shapes]
    assert sum(elements) < 1.1 * lengths.sum()
    assert max(elements) * 16 * 4 < 1.2 * 2**23


def test_a_dear_model_sorts_text_by_its_prepared_size():
    words = np.random.default_rng(0).integers(8, 40, 300)
    texts = [("w " * count).ljust(100 + row) for row, count in enumerate(words)]
    padded = []

    def tokenize(batch):
        counts = torch.tensor([len(text.split()) for text in batch])
        return torch.arange(counts.max()) < counts[:, None]

    def model(mask):
        padded.append(mask.numel())
        return (mask[:, :, None] * torch.ones(2**15))[:, :, 0].sum(1)

    texts[0] = "w"
    assert predict(model, texts, prepare=tokenize).tolist() == [1, *words[1:]]
    assert sum(padded) < 1.05 * words.sum()


def test_predict_iter_is_lazy_and_leaks_no_mode(net):
    def endless():
        while True:
            yield x

    results = ferry.predict_iter(net, endless(), autocast=True)
    assert next(results).shape == (5, 4)
    assert net.training and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_threads_overlap_and_restore_settings(net):
    before, meeting = torch.get_num_threads(), threading.Barrier(2, timeout=30)

    def model(rows):
        if threading.current_thread() is not threading.main_thread():
            assert (torch.is_grad_enabled(), torch.get_num_threads()) == (
                False,
                max(before // 2, 1),
            )
            meeting.wait()
        return net(rows)

    close(predict(model, x, batch_size=1, threads=2), expected(net))
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == before


@ferry.Predictor(batch_size=2)
def scaled(rows, scale=1):
    """Scale the rows."""
    return rows * scale


def test_predictor_as_a_decorator():
    class Owner:
        factor = 3

        @ferry.Predictor
        def triple(self, rows):
            return rows * self.factor

    close(scaled(x, scale=2), 2 * x)
    close(scaled(rows=x), x)
    close(Owner().triple(x), 3 * x)
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    assert scaled.__doc__ == "Scale the rows."


def test_predictor_keeps_its_plan_and_follows_the_model(net):
    spy = Spy(net)
    predictor = ferry.Predictor(spy)
    for rows in (5, 5, 1, 3, 0):
        close(predictor(x[:rows]), expected(net)[:rows])
    assert spy.sizes == [2, 5, 5, 1, 3, 2]
    close(pickle.loads(pickle.dumps(predictor))(x), expected(net))
    wanted = expected(net)
    net.double()
    close(predictor(x), wanted)
    assert net.training


def test_a_reused_predictor_is_as_careful_as_the_first_call():
    data, buffer = x.copy(), torch.empty(5, dtype=torch.float64)
    predictor = ferry.Predictor(lambda v: buffer[: len(v)].copy_(v.mul_(2)[:, 0]).squeeze())
    results = [predictor(data[:rows]) for rows in (5, 4, 1)] + [predictor(-data)]
    for result, wanted in zip(results, (x[:, 0], x[:4, 0], x[:1, 0], -x[:, 0]), strict=True):
        close(result, 2 * wanted)
    close(data, x)


def test_threads_may_share_a_predictor_of_a_training_model(net):
    predictor = ferry.Predictor(net)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(predictor, [x] * 200):
            close(result, expected(net))
    assert net.training


def test_dropout_that_call_switches_on_is_switched_off_again(net):
    assert (predict(net.eval(), x, call=lambda model, rows: model.train()(rows)) == 0).any()
    assert not any(module.training for module in net.modules())


def test_a_tuple_of_lists_is_several_inputs():
    assert predict(torch.add, ([1, 2, 3], [10, 20, 30])).tolist() == [11, 22, 33]


def test_a_predictor_reads_each_argument_as_one_input():
    scaled = ferry.Predictor(lambda a, b, by=1: (a - b) * by)
    assert scaled((5, 7, 9), [1, 2, 3]).tolist() == [4, 5, 6]
    assert scaled([5, 7, 9], [1, 2, 3], by=[1, 0, 2]).tolist() == [4, 0, 12]
    with pytest.raises(TypeError, match="no rows"):
        scaled(5, 1)


def test_probes_on_two_threads_leave_the_compiler_on():
    graphs = []
    compiled = torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first(rows):
        first_in.set()
        assert second_in.wait(30)
        return rows

    def second(rows):
        second_in.set()
        assert first_out.wait(30)
        return rows

    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(ferry.predict, first, np.ones(5))
        assert first_in.wait(30)
        late = pool.submit(ferry.predict, second, np.ones(5))
        early.result()
        first_out.set()
        late.result()
    compiled(torch.ones(1))
    assert len(graphs) == 1


def test_a_gpu_batch_is_bounded_in_rows_and_in_output():
    from torchferry._model.sizing import gpu_sizer, measure

    def size(model, rows):
        data = ferry.Batches(rows)._rows
        return gpu_sizer(measure(data, data.take, model, [model]), free=80 * 2**30)()

    assert size(nn.Linear(2, 2), torch.ones(9, 2)) == 65_535
    assert size(nn.Embedding(9, 1024), torch.ones(9, 64).long()) * 64 * 1024 * 4 == 256 * 2**20


CATEGORY_IDS = {
    "numbers": (lambda ids: pd.Series(ids, dtype="category"), [1007, 2**60 + 1, 1005]),
    "text": (lambda ids: pd.Series(ids, dtype="category"), ["c", "a", "b"]),
    "enum": (lambda ids: pl.Series(ids, dtype=pl.Enum(["a", "b", "c"])), ["c", "a", "b"]),
    "arrow": (lambda ids: pa.array(ids).dictionary_encode(), ["c", "a", "b"]),
}


@pytest.mark.parametrize("prepare", [None, ferry.prepare_batch(0, 1)])
@pytest.mark.parametrize("kind", CATEGORY_IDS)
def test_categories_are_codes_to_the_model_and_values_among_labels(kind, prepare, tmp_path):
    make, ids = CATEGORY_IDS[kind]
    data = (pd.Series(["y", "x", "z"], dtype="category"), make(ids))
    for out in (None, tmp_path / "out"):
        codes, found = ferry.predict(
            torch.neg, data, has_label=True, prepare=prepare, batch_size=2, out=out
        )
        assert (codes.tolist(), list(found)) == ([-1, 0, -2], ids)


def test_category_ids_in_a_frame_keep_their_values_or_are_refused():
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "id": pd.Categorical([7, 3, 5])})
    picked = ferry.predict(torch.neg, frame, prepare=ferry.prepare_batch("x", "id"), has_label=True)
    assert picked[1].tolist() == [7, 3, 5]
    with pytest.raises(ValueError, match=r"data\[1\] holds categories"):
        ferry.predict(torch.neg, (frame["x"], frame[["id"]]), has_label=True)


def test_has_label_takes_the_labels_of_a_mapping():
    data = {"labels": pd.Series(["c", "a", "b"], dtype="category"), "a": [5, 6, 7], "b": [1, 1, 2]}
    for source in (data, iter([data])):
        output, labels = ferry.predict(lambda a, b: a - b, source, has_label=True)
        assert (output.tolist(), labels) == ([4, 5, 5], ["c", "a", "b"])


def test_a_predictor_notices_other_categories():
    predictor = ferry.Predictor(torch.neg)
    for _ in range(2):
        predictor(pd.Series(["a", "b"], dtype="category"))
    with pytest.warns(RuntimeWarning, match="than in the first call"):
        predictor(pd.Series(["b", "c"], dtype="category"))


def test_forgotten_has_label_gets_a_note():
    with pytest.raises(TypeError) as caught:
        ferry.predict(nn.Linear(2, 1), (np.ones((3, 2)), [0, 1, 0]))
    assert "has_label=True" in caught.value.__notes__[0]


def test_a_field_called_labels_leaves_other_ids_exact():
    ids = [2**60 + 1, None, 3]
    data = {"x": np.ones(3), "id": pd.Series(ids, dtype="Int64"), "labels": [0, 1, 0]}
    prepare = ferry.prepare_batch("x", "id", "labels")
    assert ferry.predict(torch.neg, data, prepare=prepare, has_label=True)[1] == ids


def test_category_ids_with_a_gap_are_one_list():
    data = (np.ones(4), pd.Series([7, 3, None, 5], dtype="category"))
    options = {"prepare": ferry.prepare_batch(0, 1), "has_label": True, "batch_size": 2}
    assert ferry.predict(torch.neg, data, **options)[1] == [7, 3, None, 5]
