"""Scenarios that the tests launch with torchrun: `ranks.py SCENARIO FOLDER [ARGUMENT]`."""

import faulthandler
import functools
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from fitting import fit
from in_pieces import assert_same_run, tag, texts
from jobs import At, Augmented, augmented_loader, columns, train
from outputs import awkward_predictions, outcome
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import torchferry as ferry
from torchferry import Ragged, dist
from torchferry._train.state import run_of
from torchferry.callbacks import Checkpoint, EarlyStopping


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(4, 3), nn.Linear(4, 3)
        self.sometimes = nn.Linear(4, 3)

    def forward(self, x):
        """Only some rows, and so only some ranks and steps, use the third head."""
        picked = x[:, :1] > 1
        return self.used(x) + (picked * self.sometimes(x) if picked.any() else 0)


def plain_fit(data=None, seed=0, thaw=False, **options):
    """13 rows in batches of 4: the last has fewer rows than there are ranks."""
    torch.manual_seed(seed)
    model = TwoHeads()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    options = {"epochs": 2, "batch_size": 4, "valid": columns(5), "device": "cpu", **options}
    if thaw:
        model.used.bias.requires_grad_(False)
        options["callbacks"] = [At(2, lambda state: model.requires_grad_())]
    data = columns(13) if data is None else data
    state = ferry.fit(model, data, loss=cross_entropy, optimizer=optimizer, **options)
    return model.state_dict(), state.history


def same_steps(ranks=1):
    """What one process, with batches `ranks` times as large for loaders, must agree with."""
    dataset = TensorDataset(*columns(13))
    size = 2 * ranks // dist.world_size()
    return {
        "columns": plain_fit(seed=dist.rank()),
        "thawed": plain_fit(thaw=True),
        "accumulated": plain_fit(accumulate=3),
        "loader": plain_fit(DataLoader(dataset, size)),
        "stream": plain_fit(DataLoader(Stream(dataset), size)),
    }


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def assert_alike(value):
    everyone = dist.gather([{"value": value}])
    torch.testing.assert_close(everyone, [everyone[0]] * dist.world_size(), rtol=0, atol=0)


def check_gather():
    me, ranks = dist.rank(), dist.world_size()
    sizes = [2, 0, 1][:ranks]
    owners = [rank for rank, size in enumerate(sizes) for _ in range(size)]
    for dtype in (
        torch.bool,
        torch.int16,
        torch.uint64,
        torch.bfloat16,
        torch.float8_e5m2,
        torch.cfloat,
    ):
        found = dist.gather({"x": torch.full((sizes[me], 3), float(me)).to(dtype)})["x"]
        assert (found.dtype, found.shape) == (dtype, (len(owners), 3))
        assert torch.equal(
            found[:, 0].to(torch.cfloat), torch.tensor(owners).to(dtype).to(torch.cfloat)
        )
    mixed = dist.gather((np.full(sizes[me], me), ["a"] * sizes[me], torch.tensor(me), me, None))
    assert (mixed[0].tolist(), mixed[1]) == (owners, ["a"] * len(owners))
    assert mixed[2] == mixed[3] == (ranks - 1) / 2
    assert dist.gather(torch.ones(2, me), dim=1).shape == (2, sum(range(ranks)))
    assert dist.gather(None if me else torch.ones(2, 2)).shape == (2, 2)
    assert dist.gather(torch.empty(0) if me else torch.ones(2, 2)).shape == (2, 2)
    with pytest.raises(ValueError, match=r"data\['x'\] has shapes"):
        dist.gather({"x": torch.ones(1, me + 1)})


def check_evaluation():
    import torchmetrics

    metrics = {
        "rows": lambda output, target: len(target),
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
        "auc": torchmetrics.classification.MulticlassCalibrationError(3),
    }
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Softmax(1))
    wrapped = dist.wrap(model)
    for rows in (5, 1):
        dataset = TensorDataset(*columns(rows))
        wanted = ferry.evaluate(
            model, dataset, loss=cross_entropy, metrics=metrics, distributed=False
        )
        assert wanted["rows"] == rows
        padded = DataLoader(dataset, 2, sampler=DistributedSampler(dataset))
        loaders = (padded, DataLoader(dataset, 1, shuffle=True), DataLoader(Stream(dataset), 2))
        for data in (columns(rows), *loaders):
            found = ferry.evaluate(wrapped, data, loss=cross_entropy, metrics=metrics)
            assert found == pytest.approx(wanted, abs=1e-6)
    whole = TensorDataset(*columns(12))
    mine = [*range(dist.rank(), 12, dist.world_size())]
    wanted = ferry.evaluate(model, whole, loss=cross_entropy, metrics=metrics, distributed=False)
    for split_by_hand in (
        DataLoader(Subset(whole, mine), 2),
        DataLoader(TensorDataset(*whole[mine]), 2),
        DataLoader(whole, 2, sampler=SubsetRandomSampler(mine)),
    ):
        with pytest.raises(ValueError, match=r"dist\.local"):
            ferry.evaluate(model, split_by_hand, loss=cross_entropy)
        found = ferry.evaluate(
            model, dist.local(split_by_hand), loss=cross_entropy, metrics=metrics
        )
        assert found == pytest.approx(wanted, abs=1e-6)
    with pytest.raises(ValueError, match="different data"):
        ferry.evaluate(model, Subset(whole, mine), loss=cross_entropy)
    seeded = Augmented()
    seeded.seeds = np.full(len(seeded), dist.rank())
    assert ferry.evaluate(model, DataLoader(seeded, 2), metrics=metrics)["rows"] == len(seeded)
    on_this_machine = TensorDataset(*columns(12))
    on_this_machine.files = [f"/disk{dist.rank()}/{row}.png" for row in range(12)]
    assert ferry.evaluate(model, DataLoader(on_this_machine, 2), metrics=metrics)["rows"] == 12
    assert sorted(
        dist.gather([int(n) for n in dist.shard(DataLoader(range(5), shuffle=True))])
    ) == [*range(5)]


def check_prediction(folder):
    x = np.arange(14.0).reshape(7, 2)
    for make in (
        lambda: x,
        lambda: DataLoader(list(x), 2),
        lambda: DataLoader(list(x), 9),
        lambda: DataLoader(TensorDataset(torch.tensor(x)), 2),
        lambda: iter([x[:3], x[3:]]),
    ):
        for out in (None, folder / "y.npy"):
            np.testing.assert_array_equal(
                ferry.predict(torch.neg, make(), distributed=True, out=out), -x
            )
    for rows in (0, 1):
        assert ferry.predict(torch.neg, x[:rows], distributed=True).shape == (rows, 2)

    rows, elements = Ragged([[1] * 60] * 6 + [[2] * 3] * 120), []

    def model(values, mask):
        elements.append(int(mask.sum()))
        return Ragged.from_padded(values, mask), [str(n) for n in mask.sum(1).tolist()]

    for out in (None, folder / "tree"):
        elements.clear()
        same, text = ferry.predict(
            model, (rows, rows.mask()), batch_size=3, distributed=True, out=out
        )
        assert (same.tolist(), text) == (rows.tolist(), ["60"] * 6 + ["3"] * 120)
        # Probes run two long rows and one alone, then a long one with a short one, and that alone.
        assert 0 <= sum(elements) - 720 / dist.world_size() <= 180 + 66, elements

    def stops(rows):
        if "STOP" in os.environ and len(rows) == 3 and rows[0] >= 3 * dist.world_size():
            raise KeyError  # In each rank's second batch.
        return -rows

    numbers = np.arange(6.0 * dist.world_size())
    options = {"distributed": True, "out": folder / "z.npy", "resume": True, "batch_size": 3}
    os.environ["STOP"] = "1"
    with pytest.raises(KeyError):
        ferry.predict(stops, numbers, **options)
    del os.environ["STOP"]
    dist.barrier()
    with pytest.raises(ValueError, match="change in"):
        ferry.predict(torch.exp, numbers, **options)
    np.testing.assert_array_equal(ferry.predict(stops, numbers, **options), -numbers)

    with pytest.raises(ValueError, match="different data"):
        ferry.predict(torch.neg, x + dist.rank(), distributed=True)


def check_training(folder):
    results = same_steps(dist.world_size())
    assert_alike(results)
    if dist.is_main():
        torch.save(results, folder / "same_steps.pt")

    draws = []
    plain_fit(callbacks=[At(1, lambda state: draws.append(torch.rand(1)))])
    assert len(dist.gather(draws[0]).unique()) == dist.world_size()
    assert_alike(torch.rand(1))

    def stop_alone(state):
        if dist.rank() == 1:
            state.stop()

    assert train(folder / "stopped", epochs=9, callbacks=[At(3, stop_alone)])[1].steps_done == 3
    patience = [EarlyStopping(patience=1, min_delta=9)]
    assert len(plain_fit(epochs=9, callbacks=patience)[1]) == 2
    uneven = DataLoader(TensorDataset(*columns(5 + 4 * dist.rank())), 2)
    assert_alike(plain_fit(dist.local(uneven)))

    for name, data in {"columns": columns, "loader": augmented_loader}.items():
        wanted, whole = train(folder / name / "whole", data, steps=6, valid=columns(), width=512)
        for stop in (1, 3, 4, 6):
            model, state = train(
                folder / name / "parts", data, steps=stop, valid=columns(), width=512
            )
        torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
        assert state.history == whole.history


def check_own_wrapper(folder):
    model, syncs = dist.wrap(nn.Linear(4, 3)), []

    def count(group, bucket):
        syncs.append(1)
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, count)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    state = ferry.fit(
        model,
        columns(24),
        loss=cross_entropy,
        optimizer=optimizer,
        epochs=1,
        batch_size=4,
        accumulate=3,
    )
    assert len(syncs) == state.steps_done == 2

    def step(batch):
        return {
            "loss": ferry.optimizer_step(
                optimizer, lambda: cross_entropy(model(batch[0]), batch[1])
            )
        }

    with pytest.raises(ValueError, match=r"dist\.wrap"):
        ferry.Recipe(step, [], parts={"model": model.module})
    parts, loader = {"model": model, "optimizer": optimizer}, DataLoader(TensorDataset(*columns(5)))
    state = ferry.Recipe(step, loader, parts=parts, callbacks=[Checkpoint(folder / "recipe")]).run(
        2
    )
    assert_alike((model.state_dict(), state.history))
    assert "weight" in torch.load(max((folder / "recipe").iterdir()))["parts"]["model"]


class Picks(Sampler):
    def __init__(self, rows, shuffle=False):
        self.rows, self.shuffle = list(rows), shuffle

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        order = torch.randperm(len(self)) if self.shuffle else range(len(self))
        return (self.rows[int(number)] for number in order)


class Opaque:
    def __init__(self, numbers):
        self.numbers = numbers


def numbered(numbers):
    return TensorDataset(*[torch.tensor(numbers, dtype=torch.float32)[:, None]] * 2)


def hidden(numbers, noise=float):
    """A Dataset whose attributes show nothing of its rows."""

    def item(self, index):
        x, y = numbered(numbers)[index]
        return x + noise(), y

    return type("Hidden", (Dataset,), {"__len__": lambda _: len(numbers), "__getitem__": item})()


def unseedable_noise():
    return np.random.default_rng().random()


def rare_unseedable_noise():
    return float(np.random.default_rng().random() < 0.2)


class OwnNoise(Dataset):
    """Draws from a generator that differs between ranks, and fills a cache."""

    def __init__(self, rows):
        self.rows, self.noise = numbered(rows), np.random.default_rng()
        self.cache = np.zeros(len(rows))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.cache[index] = self.rows[index][0].item()
        return self.rows[index][0] + self.noise.random() + np.random.rand(), self.rows[index][1]


class OpensLazily(OwnNoise):
    def __getitem__(self, index):
        assert get_worker_info() is not None, "A file opened here would be shared by all workers."
        return super().__getitem__(index)


def seed_by_rank(worker):
    np.random.seed(dist.rank())
    get_worker_info().dataset.noise = np.random.default_rng(dist.rank())


class Shuffled(IterableDataset):
    def __init__(self, rows, generator=None):
        self.rows, self.generator = rows, generator

    def __iter__(self):
        order = (self.generator or np.random.default_rng()).permutation(len(self.rows))
        return (self.rows[index] for index in order)


class UnseedablePicks(Picks):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.rows))


def same_on_every_rank(rows):
    everything = [*range(rows)]
    whole = numbered(everything)
    turned = everything[dist.rank() :] + everything[: dist.rank()]
    return {
        "columns": whole.tensors,
        "dataset": hidden(everything),
        "shuffled": DataLoader(hidden(everything), 2, shuffle=True),
        "own generator": DataLoader(
            whole, 2, shuffle=True, generator=torch.Generator().manual_seed(dist.rank())
        ),
        "own sampler": DataLoader(whole, 2, sampler=Picks(everything, shuffle=True)),
        "unseedable sampler": DataLoader(whole, 2, sampler=UnseedablePicks(everything)),
        "tuples": DataLoader(whole, batch_sampler=[(row,) for row in turned]),
        "weighted": DataLoader(whole, 2, sampler=WeightedRandomSampler([1] * rows, rows, False)),
        "augmented": OwnNoise(everything),
        "augmented loader": DataLoader(OwnNoise(everything), 2, shuffle=True),
        "unseedable": DataLoader(hidden(everything, unseedable_noise), 2),
        "rarely augmented": hidden(everything, rare_unseedable_noise),
        "cached": DataLoader(ferry.CachedDataset(whole, transform=torch.rand_like), 2),
        "workers": DataLoader(
            OpensLazily(everything), 2, num_workers=1, worker_init_fn=seed_by_rank
        ),
        "stream": DataLoader(Stream(whole), 2),
        "shuffled stream": DataLoader(Shuffled(whole, np.random.default_rng()), 2),
        "rows": ferry.Rows(everything, load=whole.__getitem__, workers=2),
        "random rows": (ferry.Rows(everything, load=lambda row: torch.rand(1)), whole.tensors[1]),
        "stream of rows": ferry.Rows(Stream(whole)),
    }


def split_by_hand(rows):
    """Loaders that hold only this rank's rows, and do not say so."""
    everything, mine = [*range(rows)], [*range(dist.rank(), rows, dist.world_size())]
    whole, weights = numbered(everything), [row in mine for row in everything]
    pairs = [mine[start : start + 2] for start in range(0, len(mine), 2)]
    return {
        "dataset": DataLoader(hidden(mine), 2),
        "unseedable": DataLoader(hidden(mine, unseedable_noise), 2),
        "sampler": DataLoader(whole, 2, sampler=Picks(mine, shuffle=True)),
        "batches": DataLoader(whole, batch_sampler=pairs),
        "weights": DataLoader(whole, 2, sampler=WeightedRandomSampler(weights, len(mine), False)),
        "stream": DataLoader(Stream(numbered(mine)), 2),
        "stream of rows": ferry.Batches(ferry.Rows(Stream(numbered(mine))), 2),
        "loaded rows": ferry.Batches(ferry.Rows(range(len(mine)), load=hidden(mine).__getitem__)),
        "Batches": ferry.Batches(numbered(mine), 2, shuffle=True),
    }


def rows_used(data, **options):
    """The rows that all ranks train on, and those that they evaluate."""
    model, seen, loss = nn.Linear(1, 1), [], nn.L1Loss()

    class Note:
        def on_batch_end(self, state):
            # A rank with no rows repeats a batch, which counts for nothing.
            if run_of(state).last_step.rows:
                seen.extend(state.device_batch[1].flatten().int().tolist())

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ferry.fit(model, data, loss=loss, optimizer=optimizer, epochs=1, callbacks=[Note()], **options)
    metrics = {"rows": lambda output, target: target.flatten().int()}
    scored = ferry.evaluate(model, data, metrics=metrics, **options)["rows"]
    return sorted(dist.gather(seen)), sorted(scored)


def check_every_row_is_used_once():
    for rows in (13, 4 * dist.world_size()):
        wanted = ([*range(rows)],) * 2
        for kind, data in same_on_every_rank(rows).items():
            assert rows_used(data) == wanted, kind
        for kind, data in split_by_hand(rows).items():
            with pytest.raises(ValueError, match=r"dist\.local"):
                rows_used(data)
            assert rows_used(dist.local(data)) == wanted, kind

    whole = numbered([*range(12)])
    with_sampler = DataLoader(whole, 2, sampler=DistributedSampler(whole))
    for says_it_is_split in (
        with_sampler,
        ferry.prefetch(with_sampler, "cpu"),
        ferry.prefetch(dist.shard(DataLoader(whole, 2)), "cpu"),
        ferry.prefetch(dist.local(split_by_hand(12)["stream"]), "cpu"),
    ):
        assert rows_used(says_it_is_split) == ([*range(12)],) * 2
    padded = DataLoader(range(7), 2, sampler=DistributedSampler(range(7), shuffle=False))
    assert ferry.predict(torch.neg, padded, distributed=True).tolist() == [-n for n in range(7)]


def check_different_data_is_refused():
    mine = [*range(dist.rank(), 12, dist.world_size())]
    unlabelled = hidden([0] * 12, unseedable_noise)
    opaque = [Opaque(torch.tensor([[float(row)]])) for row in mine]
    unwrap = lambda batch: (batch.numbers, batch.numbers)  # noqa: E731
    for data, prepare in [
        (hidden(mine), None),
        (DataLoader(numbered([*range(12)]), 2, sampler=Picks({*mine, *range(7)})), None),
        (DataLoader(Subset(unlabelled, mine), 2), None),
        (DataLoader(Stream(numbered([0, 0, 0, 0, dist.rank()])), 2), None),
        (DataLoader(Shuffled(numbered([*range(12)])), 2), None),
        (DataLoader(Stream(opaque), None), unwrap),
        (ferry.Rows(Stream(opaque)), lambda rows: unwrap(rows[0])),
    ]:
        with pytest.raises(ValueError, match=r"dist\.local"):
            rows_used(data, prepare=prepare)
    for kind in ("batches", "dataset", "stream"):
        with pytest.raises(ValueError, match="distributed=True"):
            ferry.predict(torch.add, split_by_hand(12)[kind], distributed=True)
        with pytest.raises(ValueError, match="no one order"):
            ferry.predict(torch.add, dist.local(split_by_hand(12)[kind]), distributed=True)


def check_a_shared_cycle_resumes(folder):
    seen = []
    for steps in (1, 3):
        batches = ferry.cycle([torch.tensor([number]) for number in range(20)])
        saving = [Checkpoint(folder / "cycle")]
        recipe = ferry.Recipe(lambda batch: seen.append(int(batch)), batches, callbacks=saving)
        recipe.run(steps=steps)
    assert sorted(dist.gather(seen)) == [*range(3 * dist.world_size())]


def masked_updates():
    """With ignored labels, class weights and time first. The first rows have no label at all."""
    generator = torch.Generator().manual_seed(0)
    x, y = (
        torch.randn(12, 4, 5, generator=generator),
        torch.randint(3, (12, 5), generator=generator),
    )
    y[torch.rand(12, 5, generator=generator) < 0.4], y[:3] = -100, -100

    def run(data, loss, **options):
        torch.manual_seed(0)
        model = nn.Conv1d(4, 3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        options |= {"valid": data, "shuffle": False, "device": "cpu", "epochs": 2, "batch_size": 6}
        state = ferry.fit(model, data, loss=loss, optimizer=optimizer, **options)
        return model.state_dict(), state.history

    def own_mean(output, target):
        return cross_entropy(output, target, reduction="sum") / (target >= 0).sum()

    def masked_mean(output, target):
        return (output[:, 0] - target)[target > 0].abs().mean()

    def own_sum(output, target):
        return (output[:, 0] - target.clamp(0)).square().sum() / 50

    def time_first(samples):
        inputs, targets = default_collate(samples)
        return inputs.permute(2, 0, 1), targets

    size = 6 // dist.world_size()
    loader = DataLoader([*zip(x, y.clamp(0).float(), strict=True)], size, collate_fn=time_first)
    return [
        run((x, y), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]))),
        run(DataLoader(TensorDataset(x, y), size), cross_entropy, accumulate=2),
        run((x, y), own_mean, loss_weight=lambda batch: (batch[1] >= 0).sum()),
        run(loader, nn.MSELoss(), call=lambda model, x: model(x.permute(1, 2, 0))[:, 0]),
        *(
            run((x, y), loss, **options)
            for loss in (own_mean, masked_mean, nn.CrossEntropyLoss(reduction="sum"), own_sum)
            for options in ({}, {"micro_batch_size": 2} if dist.world_size() > 1 else {})
        ),
    ]


def check_reentrant_checkpointing():
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True)

    model = Net(nn.Linear(4, 4), nn.Linear(4, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        ferry.fit(model, columns(), loss=cross_entropy, optimizer=optimizer, steps=2)


def check_labels_that_one_rank_masks():
    (x, y), model = columns(8), nn.Linear(4, 3)
    masking = At(1, lambda state: dist.rank() and y[5].fill_(-100))
    options = {"loss": cross_entropy, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    assert ferry.fit(model, (x, y), epochs=3, callbacks=[masking], **options).steps_done == 3


def check_tables(folder):
    """Ranks share a small table's rows and a large one's groups, and count errors together."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    seen = []

    def model(n):
        if (n % 100_000 == 7).any():
            raise ValueError("seven")
        seen.append(len(n))
        return 2 * n

    small = pa.table({"id": [f"r{row}" for row in range(20)], "n": np.arange(20)})
    large = pa.table({"id": np.arange(800_000), "n": np.arange(800_000)})
    if dist.is_main():
        pa.csv.write_csv(small, folder / "small.csv")
        pq.write_table(large, folder / "large.parquet", row_group_size=40_000)
    dist.barrier()
    lazy = [ferry.read.table(folder / name) for name in ("small.csv", "large.parquet")]
    run = functools.partial(ferry.predict_table, model, inputs="n", distributed=True)
    for table, data in [(small, small), (small[:1], small[:1]), (small, lazy[0]), (large, lazy[1])]:
        for out in (None, folder / "table.parquet"):
            seen.clear()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                result = run(data, out=out, max_errors=8)
            result, numbers = result.to_arrow() if out else result, table["n"].to_numpy()
            assert result["id"] == table["id"]
            assert result["output"].combine_chunks() == pa.array(
                2 * numbers, mask=numbers % 100_000 == 7
            )
            assert sum(seen) <= 0.6 * len(table) + 10
            dist.barrier()
    with pytest.raises(ValueError, match="seven"):  # No rank is past the limit on its own.
        run(lazy[1], out=folder / "table.parquet", max_errors=7)

    texts = pa.table({"text": ["a", None, "ccc", "dd", None, "e"]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = ferry.predict_table(
            lambda rows: [row.upper() for row in rows],
            texts,
            inputs="text",
            max_errors=2,
            distributed=True,
        )
    assert result["output"].to_pylist() == ["A", None, "CCC", "DD", None, "E"]
    assert len(caught) == dist.is_main()


def laws(folder):
    check_tables(folder)
    check_labels_that_one_rank_masks()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check_every_row_is_used_once()
        check_different_data_is_refused()
    check_a_shared_cycle_resumes(folder)
    results = masked_updates()
    if dist.is_main():
        torch.save(results, folder / "masked.pt")
    for name, (model, data) in awkward_predictions().items():
        wanted = outcome(model, data, batch_size=5)
        for out in (None, folder / name):
            assert outcome(model, data, batch_size=2, distributed=True, out=out) == wanted, name
    check_reentrant_checkpointing()


def everything(folder):
    warnings.filterwarnings("error", category=RuntimeWarning)
    check_gather()
    check_evaluation()
    check_training(folder)
    check_own_wrapper(folder)
    check_prediction(folder)


def fault(folder, kind):
    """Rank 1 meets a fault after step 3, but only on the first attempt."""
    is_victim = dist.rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

    def strike(state):
        if is_victim and kind == "raise":
            raise KeyError("the cause")
        if is_victim and kind in ("SIGKILL", "SIGTERM"):
            os.killpg(0, getattr(signal, kind))

    def poison(batch):
        poison.calls = getattr(poison, "calls", 0) + 1
        return (
            (batch[0] * torch.nan, batch[1])
            if is_victim and kind == "nan" and poison.calls == 4
            else batch
        )

    options = {"every_steps": 2, "epochs": 3, "prepare": poison}
    data = functools.partial(augmented_loader, workers=1)
    model, _ = train(folder / "run", data, callbacks=[At(3, strike)], **options)
    wanted, _ = train(folder / "whole", data, **options)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def updates_in_pieces(**options):
    """17 rows in batches of 8 leave a rank without any. Only the last rank runs out of memory."""
    room = 450 if dist.rank() == dist.world_size() - 1 and options else None
    runs = {
        during: tag(texts(17), room=room, during=during, **options)
        for during in ("forward", "backward")
    }
    found = {name: (model.state_dict(), state.history) for name, (model, state) in runs.items()}
    return found | {"unused": plain_fit(**options), "thawed": plain_fit(thaw=True, **options)}


def pieces(folder):
    found = [updates_in_pieces(micro_batch_size=size) for size in ("auto", 2)]
    if dist.is_main():
        torch.save(found, folder / "pieces.pt")

    def run(name, steps):
        options = {"dropout": 0.3, "room": 450, "micro_batch_size": "auto", "epochs": None}
        return tag(steps=steps, callbacks=[Checkpoint(folder / name)], **options)

    for stop in (2, 5):
        resumed = run("parts", stop)
    assert_same_run(resumed, run("whole", 5), exactly=True)

    model = dist.wrap(nn.Linear(4, 3))
    with pytest.raises(TypeError, match="Pass the unwrapped model"):
        fit(model, micro_batch_size=2)


def divided_files(folder):
    """A rank reads only its own files. One file alone, or a rerun's new one, is shared."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def add(days, rows=500):
        for day in days if dist.is_main() else ():
            texts = pa.array([os.urandom(500 + day).hex() for _ in range(rows)], pa.string())
            pq.write_table(pa.table({"text": texts}), folder / f"in/{day}.parquet")
        dist.barrier()

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def run(out, distributed=True):
        """The rows that this rank has computed, and the bytes that it has read."""
        table, before = ferry.read.table(folder / "in"), bytes_read()
        options = {"out": f"{folder}/{out}/", "resume": True, "distributed": distributed}
        result = ferry.predict_table(lengths, table, inputs="text", batch_size=10, **options)
        read = bytes_read() - before
        expected = [len(text) for text in table.to_arrow()["text"].to_pylist()]
        assert result.to_arrow()["output"].to_pylist() == expected
        dist.barrier()
        return int(os.environ.pop("ROWS_SEEN", "0")), read

    def lengths(texts):  # The environment is no part of the job's identity.
        os.environ["ROWS_SEEN"] = str(int(os.environ.get("ROWS_SEEN", "0")) + len(texts))
        return [len(text) for text in texts]

    (folder / "in").mkdir(exist_ok=True)
    add([0])
    assert 240 <= run("one")[0] < 280
    add([1], rows=0)
    add(range(2, 9))
    rows, read = run("all")
    assert 2000 <= rows < 2030
    assert read < 0.6 * run(f"alone-{dist.rank()}", distributed=False)[1]
    add([9])
    assert 240 <= run("all")[0] < 280


def killed_prediction(folder):
    def slow(rows):
        if len(list(folder.glob("*/parts/*"))) == 2 and rows[0] > 80:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        return 2 * rows

    ferry.predict(slow, np.arange(1000.0), batch_size=1, out=folder / "y.npy", distributed=True)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(190)  # Just before the test gives up, say where a hang is.
    dist.init(timeout=60)
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
