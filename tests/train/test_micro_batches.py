"""`micro_batch_size`: the same update from pieces, with less padding and less memory."""

import itertools

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from fitting import fit, twins, x, y
from in_pieces import Tagger, assert_same_run, tag, tagged, texts
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry._train.splitter import split_cheaply
from torchferry.callbacks import Checkpoint, Metrics


def ragged():
    pairs = [tagged([text]) for text in texts()]
    return ferry.Ragged([ids[0] for ids, _ in pairs])


def from_ids(ids):
    return ids, torch.where(ids > ord(" "), ids % 3, -100)


def from_column(batch):
    return tagged(list(batch["text"]))


def table(folder):
    pd.DataFrame({"text": texts()}).to_parquet(folder / "texts.parquet")
    return ferry.read.table(folder / "texts.parquet")


SOURCES = {
    "list": lambda _: (texts(), tagged),
    "frame": lambda _: (pd.DataFrame({"text": texts()}), from_column),
    "dataset": lambda _: (datasets.Dataset.from_dict({"text": texts()}), from_column),
    "ragged": lambda _: (ragged(), from_ids),
    "rows": lambda _: (ferry.Rows(texts(), load=str.lower, length=len), tagged),
    "table": lambda folder: (table(folder), lambda batch: tagged(batch["text"].to_pylist())),
    "loader of text": lambda _: (DataLoader(texts(), 8), tagged),
}


@pytest.mark.slow
@pytest.mark.parametrize("size", ["auto", 3])
@pytest.mark.parametrize("source", SOURCES)
def test_pieces_make_the_same_update_with_less_padding(source, size, tmp_path):
    data, prepare = SOURCES[source](tmp_path)
    whole, cut = tag(data, prepare=prepare), tag(data, prepare=prepare, micro_batch_size=size)
    assert_same_run(cut, whole)
    assert sum(rows for rows, _ in cut[0].shapes) == 2 * 22
    assert sum(map(np.prod, cut[0].shapes)) < 0.6 * sum(map(np.prod, whole[0].shapes))
    assert size == "auto" or max(rows for rows, _ in cut[0].shapes) == 3


@pytest.mark.parametrize("seed", range(8))
def test_no_way_of_cutting_changes_the_update(seed):
    random = np.random.default_rng(seed)
    data = [*texts(int(random.integers(3, 14)), seed, longest=30), "  ", "   "]
    options = {
        "batch_size": int(random.integers(2, 7)),
        "accumulate": int(random.integers(1, 3)),
        "clip_norm": [None, 0.5][seed % 2],
        "loss": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2])),
    }
    memory = {"room": 40, "during": str(random.choice(["forward", "backward"]))}
    size = ["auto", 1, 2, 5][seed % 4]
    assert_same_run(tag(data, micro_batch_size=size, **memory, **options), tag(data, **options))


def test_the_cuts_are_the_cheapest_of_all():
    def cost(sizes, bounds):
        return sum(sizes[start] * (stop - start) + 7 for start, stop in itertools.pairwise(bounds))

    random = np.random.default_rng(0)
    for _ in range(30):
        sizes = -np.sort(-random.integers(1, 20, 7)).astype(float)
        every = [[0, *cuts, 7] for n in range(7) for cuts in itertools.combinations(range(1, 7), n)]
        found = split_cheaply(sizes, 7, np.inf)
        assert cost(sizes, found) == min(cost(sizes, bounds) for bounds in every)
    assert split_cheaply(np.array([9.0, 2, 2, 2, 2]), 100, 4) == [0, 1, 3, 5]


def test_auto_leaves_a_small_batch_of_one_length_whole():
    sizes = []
    model, twin = twins()
    model.register_forward_hook(lambda m, i, out: sizes.append(len(out)) if m.training else None)
    torch.manual_seed(0)
    fit(model, batch_size=10, micro_batch_size="auto")
    torch.manual_seed(0)
    fit(twin, batch_size=10)
    assert sizes == [10, 10]
    assert torch.equal(model.weight, twin.weight)


def test_a_loss_weight_weighs_each_piece():
    def masked(output, target):
        return cross_entropy(output.transpose(1, 2)[target >= 0], target[target >= 0])

    options = {"loss": masked, "loss_weight": lambda batch: (batch[1] >= 0).sum()}
    assert_same_run(tag(micro_batch_size=2, **options), tag())


def test_a_causal_model_gets_the_same_update():
    def run(**options):
        torch.manual_seed(0)
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        sizes = {"vocab_size": 128, "n_embd": 16, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
        return model, fit(model, texts(longest=40), loss="model", prepare=causal, **options)

    def causal(rows):
        ids = tagged(rows)[0]
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}

    assert_same_run(run(batch_size=8, micro_batch_size=3), run(batch_size=8))


@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("loader", [False, True])
def test_running_out_of_memory_halves_the_pieces_for_good(during, loader):
    rows = [text.ljust(10, "a")[:10] for text in texts(24)]
    options = {"data": DataLoader(rows, 8, collate_fn=tagged), "prepare": None} if loader else {}
    options = {"data": rows, **options}
    cut = tag(room=25, during=during, micro_batch_size="auto", **options)
    assert_same_run(cut, tag(**options))
    assert [rows for rows, _ in cut[0].shapes] == [8, 4, *[2] * 24]


def test_a_row_that_does_not_fit_raises_and_leaves_the_weights():
    model = Tagger(room=100)
    before = model.head.weight.clone()
    with pytest.raises(torch.OutOfMemoryError):
        fit(model, ["a" * 101, "bb"], prepare=tagged, micro_batch_size="auto")
    assert torch.equal(model.head.weight, before)


def test_batch_norm_in_train_mode_keeps_the_batch_whole():
    def limit(layer, inputs, output):
        if len(output) > 5:
            raise torch.OutOfMemoryError("out of memory")

    model, twin = twins(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
    with pytest.raises(ValueError, match="cannot cut this batch: batch norm"):
        fit(model, micro_batch_size=5)
    model.register_forward_hook(limit)
    with pytest.raises(ValueError, match=r"does not fit in memory.* batch norm"):
        fit(model, micro_batch_size="auto")
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    model[0].eval()
    assert fit(model, micro_batch_size="auto").steps_done == 1


@pytest.mark.parametrize("room", [None, 450])
@pytest.mark.parametrize("source", ["list", "loader of text", "table"])
@pytest.mark.slow
def test_a_resume_is_exact(source, room, tmp_path):
    def run(folder, steps):
        data, prepare = SOURCES[source](tmp_path)
        options = {"dropout": 0.3, "room": room, "micro_batch_size": "auto", "epochs": None}
        return tag(data, prepare=prepare, steps=steps, callbacks=[Checkpoint(folder)], **options)

    for stop in (1, 2, 4, 7):
        found = run(tmp_path / "parts", stop)
    assert_same_run(found, run(tmp_path / "whole", 7), exactly=True)


def test_a_folder_of_images_is_cut(tmp_path):
    for number in range(6):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (2, 2), (number, 0, 3)).save(tmp_path / f"{number % 2}/{number}.png")

    def run(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
        photos = ferry.read.images(tmp_path, labels=True)
        return model, fit(model, photos, call=lambda net, pixels: net(pixels.float()), **options)

    assert_same_run(run(micro_batch_size=2), run())


def test_callbacks_see_a_list_of_pieces():
    class Sizes:
        def on_batch_end(self, state):
            seen.append([len(inputs) for inputs, _ in state.device_batch])

    seen = []
    fit(nn.Linear(4, 3), batch_size=13, micro_batch_size=4, callbacks=[Sizes()])
    assert seen == [[4, 3, 3, 3], [4, 3]]


def test_a_batch_whose_fields_do_not_line_up_is_never_cut():
    batches = [((x, torch.eye(4)), y)]
    options = {"call": lambda model, inputs: model(inputs[0] @ inputs[1])}
    model, twin = twins()
    with pytest.raises(ValueError, match="cannot cut this batch"):
        fit(model, iter(batches), micro_batch_size=4, **options)
    fit(model, iter(batches), micro_batch_size="auto", **options)
    fit(twin, iter(batches), **options)
    assert torch.equal(model.weight, twin.weight)


@pytest.mark.parametrize("size", [0, "Auto", 2.5, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises((TypeError, ValueError), match="micro_batch_size"):
        fit(nn.Linear(4, 3), micro_batch_size=size)


def test_a_batch_that_prepare_turns_time_first_is_not_cut_along_time():
    def time_first(batch):
        return tuple(field.transpose(0, 1) for field in batch)

    loader = DataLoader([(torch.ones(12, 4), torch.ones(12, 3))] * 8, 8)
    with pytest.raises(ValueError, match="cannot cut this batch"):
        fit(nn.Linear(4, 3), loader, prepare=time_first, loss=nn.MSELoss(), micro_batch_size=4)


def test_training_metrics_get_the_rows_of_pieces_without_weight():
    loss, count = nn.CrossEntropyLoss(torch.eye(3)[0]), Metrics({"rows": lambda _, t: len(t)})
    state = fit(nn.Linear(4, 3), loss=loss, micro_batch_size=1, callbacks=[count])
    assert state.metrics["rows"] == len(y)
