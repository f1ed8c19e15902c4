"""The law of a result that stays up to date. torchrun can run this file.

After any series of edits, kills and damage, the table is a fresh run's, and the model has seen
little more than the rows that had to be computed.
"""

import contextlib
import os
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import torchferry as ferry

# Of each rank: two to recognise the model, and one or two pairs to see that rows do not mix.
CHECKED_ROWS = 6


class Diary(contextlib.AbstractContextManager):
    """What the model was asked. The environment carries it, which is no part of a job."""

    def __init__(self, stop_after=None):
        os.environ.update(SEEN="", STOP_AFTER=str(stop_after or 10**9))

    def __exit__(self, *error):
        self.seen = set(os.environ.pop("SEEN").split())


def model(texts):
    """Its rows have several types, so the table's depend on which rows there are."""
    if len(set(os.environ["SEEN"].split())) >= int(os.environ["STOP_AFTER"]):
        raise KeyboardInterrupt
    os.environ["SEEN"] += " " + " ".join(texts)
    numbers = [int(text[1:]) for text in texts]
    if any(number % 17 == 0 for number in numbers):
        raise ArithmeticError("A multiple of 17.")
    notes = [{"half": n / 2, "odd": True} if n % 13 == 0 else {"half": n // 2} for n in numbers]
    return {
        "vector": torch.tensor(numbers)[:, None] / torch.tensor([1, 3]),
        "note": ferry.Rows(notes),
    }


def edit(rows, draw):
    """Insert, repeat, change, delete or move some rows of (id, text)."""
    kind = draw.choice(["insert", "repeat", "edit", "rename", "delete", "shuffle", "nothing"])
    for _ in range(draw.randint(1, 12)):
        at, new = draw.randrange(len(rows)), (f"id{draw.random()}", f"t{draw.randrange(10**4)}")
        if kind == "insert":
            rows.insert(at, new if draw.random() < 0.9 else (new[0], None))
        elif kind == "repeat":
            rows.insert(at, draw.choice(rows))
        elif kind in ("edit", "rename"):
            rows[at] = (rows[at][0], new[1]) if kind == "edit" else (new[0], rows[at][1])
        elif kind == "delete" and len(rows) > 20:
            del rows[at]
    if kind == "shuffle":
        draw.shuffle(rows)


def as_data(rows, source):
    table = pa.table({"id": [row[0] for row in rows], "text": [row[1] for row in rows]})
    if source is None:
        return table
    if ferry.dist.is_main():
        pq.write_table(table, source, row_group_size=9)
    ferry.dist.barrier()
    return ferry.read.table(source)


def damage(files, draw):
    """Flip a bit in one of the files. Returns whether there was one."""
    files = sorted(path for path in files if path.is_file() and path.stat().st_size)
    choice, place = draw.random(), draw.random()
    ferry.dist.barrier()
    if files and ferry.dist.is_main():
        path = files[int(choice * len(files))]
        data = bytearray(path.read_bytes())
        data[int(place * len(data))] ^= 4
        path.write_bytes(data)
    ferry.dist.barrier()


def everyones(seen):
    return set(ferry.dist.gather(sorted(seen)) or ())


def check_law(folder, name, seed, steps=10):
    draw, out = random.Random(seed), f"{folder}/{name}"
    source = Path(folder, "in.parquet") if seed % 2 else None
    rows = [(f"id{n}", f"t{draw.randrange(10**4)}") for n in range(60)]
    options = {"inputs": "text", "max_errors": 1000, "distributed": True, "progress": False}
    stored = Counter()

    def run(data, out, **more):
        return ferry.predict_table(
            model, data, out=out, batch_size=sizes.randint(1, 9), **options | more
        )

    for step in range(steps):
        edit(rows, draw)
        sizes = random.Random(draw.random())
        data, before_kill = as_data(rows, source), set()
        wanted = Counter(text for _, text in rows if text and int(text[1:]) % 17)
        needed = set(wanted - stored)
        if draw.random() < 0.5:
            with Diary(draw.randint(3, 30)) as diary, contextlib.suppress(KeyboardInterrupt):
                if ferry.dist.is_main():  # Alone, as others would wait for one that is interrupted.
                    run(data, out, resume=True, distributed=False)
            before_kill, sizes = everyones(diary.seen), random.Random(draw.random())
        if is_damaged := draw.random() < 0.25:
            damage([*Path(folder).glob("*.partial/parts/*"), *Path(folder).glob(".*")], draw)
        with Diary() as diary:
            found = run(data, out, resume=True).to_arrow()
        with Diary():
            fresh = run(data, f"{folder}/fresh/{name}").to_arrow()
        assert found.equals(fresh), (seed, step)
        assert found["id"].to_pylist() == [row[0] for row in rows]
        seen = everyones(diary.seen) & set(wanted)
        # A row that stands twice may have been computed once before the kill.
        done = {text for text in before_kill if wanted[text] == 1}
        extra = seen - (needed - done)
        slack = CHECKED_ROWS * ferry.dist.world_size() + 9 * bool(before_kill)
        assert is_damaged or len(extra) <= slack, (seed, step, extra)
        stored = wanted
    assert sorted(os.listdir(folder)) == sorted(
        [
            name.rstrip("/"),
            f".{name.rstrip('/')}.torchferry",
            "fresh",
            *(["in.parquet"] if source else []),
        ]
    )


def check_equal_rows_keep_their_samples(folder):
    def run(rows):
        data, options = np.zeros(rows), {"resume": True, "distributed": True, "batch_size": 4}
        result = ferry.predict_table(sample, data, out=f"{folder}/sampled.parquet", **options)
        return result.to_arrow()["output"].to_pylist()

    first = run(40)
    assert len(set(first)) == 40 and run(40) == first
    more = run(50)
    assert len(set(more)) == 50 and set(first) < set(more)


def clipped(x):
    return x.clamp(max=float(os.environ["MOST"]))


def check_ranks_reuse_nothing_that_one_finds_stale(folder):
    def run(most):
        os.environ["MOST"] = str(most)
        options = {"out": f"{folder}/clipped.parquet", "resume": True, "distributed": True}
        return ferry.predict_table(clipped, np.arange(8.0), **options).to_arrow()["output"]

    run(7)
    with contextlib.suppress(RuntimeError):  # Only the last rank's rows show the change.
        run(6)
        raise AssertionError("One rank has reused the rows of another job.")
    assert run(6).to_pylist() == [*range(7), 6]


def sample(rows):
    return np.random.default_rng().random(len(rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for number, name in enumerate(sys.argv[2:]):
        folder = Path(sys.argv[1], str(number))
        folder.mkdir(exist_ok=True)
        check_law(folder, name, seed=number, steps=6)
    check_equal_rows_keep_their_samples(sys.argv[1])
    check_ranks_reuse_nothing_that_one_finds_stale(sys.argv[1])
    torch.distributed.destroy_process_group()
    # A thread that is left may abort the process while Python exits.
    assert not any("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
