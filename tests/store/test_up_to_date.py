"""A table that is computed again: what is reused, what is refused, and what is kept beside it."""

import datetime
import os
import random
import subprocess
import sys
import threading
import time
from decimal import Decimal
from pathlib import Path

import duckdb
import jobs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import up_to_date
from PIL import Image
from stored_results import PROBED, Tally
from torch.utils.data import DataLoader

import torchferry as ferry
from torchferry._formats.tables import WRITERS

pytestmark = pytest.mark.filterwarnings("ignore:.*rows failed:RuntimeWarning")

FILES = [f"out{suffix}" for suffix in WRITERS]
NAMES = [*FILES, "out/"]
TALLY = Tally()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TALLY.reset()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_the_table_is_that_of_a_fresh_run(tmp_path, name, seed):
    up_to_date.check_law(tmp_path, name, seed + 4 * NAMES.index(name))


@pytest.mark.slow
def test_the_same_holds_on_two_ranks(tmp_path):
    launch = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [sys.executable, "-m", *launch, up_to_date.__file__, tmp_path, *NAMES]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr


def test_equal_rows_keep_their_own_samples(tmp_path):
    up_to_date.check_equal_rows_keep_their_samples(tmp_path)


def doubled(x):
    TALLY.count(len(x))
    return 2 * x


def numbers(rows=50):
    return pa.table({"id": [f"secret-{n}" for n in range(rows)], "x": np.arange(rows, dtype=float)})


def run(model=doubled, data=None, out="out.parquet", **options):
    """The outputs, and how many rows the model saw."""
    TALLY.reset()
    options = {"inputs": "x", "resume": True, "batch_size": 10, **options}
    table = ferry.predict_table(model, numbers() if data is None else data, out=out, **options)
    return table.to_arrow()["output"].to_pylist(), TALLY.seen


def slowly(x):
    time.sleep(0.002 * len(x) * ("SLOW" in os.environ))
    return doubled(x)


def run_slowly(rows):
    os.environ["SLOW"] = "1"
    run(slowly, numbers(rows))


@pytest.mark.slow
def test_kills_at_any_moment_lose_little_and_change_nothing():
    draw, stored = random.Random(0), 0
    for rows in (400, 800, 1200):
        process = jobs.start(run_slowly, rows)
        jobs.wait_for(lambda: any(Path().glob("*.partial/parts/*")), process)
        time.sleep(draw.uniform(0, 0.3))
        process.kill()
        process.join()
        outputs, seen = run(slowly, numbers(rows))
        assert outputs == list(range(0, 2 * rows, 2)) and seen < rows - stored + PROBED
        stored = rows


@pytest.mark.parametrize("name", NAMES)
def test_a_result_that_is_up_to_date_is_not_touched(name):
    run(out=name)
    before = os.stat(name)
    assert run(out=name, batch_size=7)[1] == 2
    assert (os.stat(name).st_ino, os.stat(name).st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert run(out=name, keep=[])[1] == 2
    assert ferry.read.table(name).columns == ["output"]


def test_another_job_is_named_and_computed_afresh(capsys):
    def scaled(factor):
        return lambda x: doubled(x) * factor

    run(scaled(1))
    outputs, seen = run(scaled(1.02))
    assert outputs == pytest.approx(2.04 * np.arange(50)) and seen >= 50
    assert "computed afresh: there is a change in factor" in capsys.readouterr().err


def from_a_file(x):
    return doubled(x) * float(Path("factor").read_text())


def test_what_the_code_reads_from_a_file_is_noticed(capsys):
    Path("factor").write_text("1")
    run(from_a_file)
    Path("factor").write_text("1.02")
    reordered = numbers(200).take(np.arange(200)[::-1])  # The stored rows come last.
    assert run(from_a_file, reordered)[0] == pytest.approx(2.04 * np.arange(200)[::-1])
    assert "other values" in capsys.readouterr().err
    TALLY.reset(budget=30)
    with pytest.raises(KeyboardInterrupt):
        ferry.predict_table(
            from_a_file, numbers(), inputs="x", out="new.csv", resume=True, batch_size=10
        )
    Path("factor").write_text("1")
    with pytest.raises(ValueError, match=r"other values.*resume=False.*resume='force'"):
        run(from_a_file, out="new.csv")


def test_the_rows_of_each_earlier_run_are_checked():
    Path("factor").write_text("1")
    run(from_a_file)
    Path("factor").write_text("2")
    pq.write_table(numbers(200)[::-1], "in.parquet", row_group_size=50)  # New rows come first.
    TALLY.reset(budget=60)
    with pytest.raises(KeyboardInterrupt):
        options = {"inputs": "x", "out": "out.parquet", "resume": True, "batch_size": 10}
        ferry.predict_table(from_a_file, ferry.read.table("in.parquet"), **options)
    with pytest.raises(ValueError, match="other values"):
        run(from_a_file, ferry.read.table("in.parquet"))


def crashing(x):
    assert x.max() < 30
    return 3 * x


def test_force_keeps_the_rows_of_a_job_that_crashed():
    with pytest.raises(AssertionError):
        run(crashing)
    with pytest.raises(ValueError, match="change in the code of"):
        run()
    with pytest.raises(ValueError, match="other columns"):
        run(lambda x: {"other": x}, resume="force")
    outputs, seen = run(resume="force")
    assert outputs == [3 * n if n < 30 else 2 * n for n in range(50)] and seen <= 20 + 11


def test_work_without_keys_goes_on_only_by_force():
    with pytest.raises(AssertionError):
        run(crashing, resume=False)
    with pytest.raises(ValueError, match="begun without resume=True"):
        run(crashing)
    assert run(resume="force")[0][29:31] == [87, 60]
    assert run()[0] == list(range(0, 100, 2))  # Those rows got no key.


def test_an_out_that_was_edited_is_computed_afresh():
    run(out="out.csv")
    Path("out.csv").write_text(Path("out.csv").read_text().replace(",98", ",99"))
    outputs, seen = run(out="out.csv")
    assert outputs[-1] == 98 and seen >= 50


@pytest.mark.parametrize("name", FILES)
def test_what_is_kept_beside_the_result_is_private(name):
    Path(name).touch(0o640)
    hidden = Path(f".{name}.torchferry")
    run(lambda x, option="very-private": x + 0.125, out=name)
    assert hidden.stat().st_mode & 0o777 == os.stat(name).st_mode & 0o777 == 0o640
    assert b"secret" not in hidden.read_bytes() and b"very-private" not in hidden.read_bytes()
    last = np.float64(49.125).tobytes()
    assert (last in hidden.read_bytes()) == (name != "out.parquet")
    run(lambda x, option="very-private": x + 0.125, numbers(49), out=name)
    assert last not in hidden.read_bytes()
    os.chmod(name, 0o600)
    run(lambda x, option="very-private": x + 0.125, numbers(49), out=name)
    assert hidden.stat().st_mode & 0o777 == 0o600
    run(out=name, resume=False)
    assert os.listdir() == [name]


def test_beside_parquet_a_row_takes_few_bytes():
    run(data=numbers(1000), batch_size=None)
    assert os.path.getsize(".out.parquet.torchferry") <= 32 * 1000


def test_a_kill_between_the_last_two_renames_loses_nothing(monkeypatch):
    def killed_at_the_sidecar():
        replace = os.replace
        os.replace = lambda a, b: os._exit(9) if str(b).endswith("ferry") else replace(a, b)
        run(data=numbers(60))

    run()
    if not (child := os.fork()):
        torch.set_num_threads(1)
        killed_at_the_sidecar()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert run(data=numbers(60)) == (list(range(0, 120, 2)), 2)


def test_ctrl_c_while_a_folder_is_swapped_loses_nothing(monkeypatch):
    def interrupted(source, target, replace=os.replace):
        replace(source, target)
        if target.name == "replaced":
            raise KeyboardInterrupt

    run(out="out/")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        run(data=numbers(40), out="out/")
    assert run(data=numbers(40), out="out/") == (list(range(0, 80, 2)), 2)


def mean(pixels):
    TALLY.count(len(pixels))
    return pixels.float().mean((1, 2, 3))


def test_a_photo_counts_by_its_bytes(monkeypatch):
    def photos(**options):
        return run(mean, ferry.read.images("photos", **options), inputs=None, max_errors=1)

    os.mkdir("photos")
    for shade in range(20):
        Image.new("L", (4, 4), shade).save(f"photos/{shade:02}.png")
    Path("photos/07.png").write_bytes(b"damaged")
    assert photos()[0][6:9] == [6, None, 8]
    Image.new("L", (4, 4), 7).save("photos/07.png")
    times = os.stat("photos/03.png")
    Image.new("L", (4, 4), 33).save("photos/03.png")
    os.utime("photos/03.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    os.rename("photos/00.png", "photos/99.png")
    outputs, seen = photos()
    assert outputs == [1, 2, 33, *range(4, 20), 0] and seen <= 2 + PROBED
    opened, real = set(), Image.open
    monkeypatch.setattr(Image, "open", lambda file, **k: opened.add(file.name) or real(file, **k))
    assert photos()[0] == outputs and len(opened) == 2
    assert photos(size=2)[1] >= 20


def spelt(rows):
    TALLY.count(len(rows))
    return [repr(row) for row in rows]


DAY = datetime.date(2020, 1, 1)
LOOKALIKES = [
    (DAY, DAY.replace(day=2)),
    (1, 1.0),
    (1, True),
    ("1", b"1"),
    (0.0, -0.0),
    (None, "None"),
    (Decimal("1.0"), Decimal("1.00")),
    (["ab", "c"], ["a", "bc"]),
    ({"a": 1}, {"b": 1}),
    (np.zeros((2, 3)), np.zeros((3, 2))),
    (torch.zeros(2, dtype=torch.int32), torch.zeros(2)),
    (torch.ones(1).bfloat16(), torch.ones(1)),
    (Path("a"), Path("b")),
    (complex(1, 2), complex(1, 3)),
]


@pytest.mark.parametrize(("before", "after"), LOOKALIKES)
def test_values_that_look_alike_have_other_keys(before, after):
    def spell(value):
        rows = ferry.Rows([*range(9), value, *range(9, 20)])
        return run(spelt, rows, inputs=None, prepare=ferry.Rows)

    spell(before)
    outputs, seen = spell(after)
    assert outputs[9] == repr(after) and seen <= 1 + PROBED


class Squares(torch.utils.data.Dataset):
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        return torch.tensor([self.values[row], 0.0])


def total(x):
    TALLY.count(len(x))
    return x.sum(1)


FORMS = {
    "array": lambda values: np.array([[value, 0.0] for value in values]),
    "ragged": lambda values: ferry.Ragged([[value, *[0.0] * int(value % 3)] for value in values]),
    "pandas": lambda values: pd.DataFrame(
        {"a": values, "b": 0}, index=np.arange(len(values))[::-1]
    ),
    "polars": lambda values: pl.DataFrame({"a": values, "b": [0] * len(values)}),
    "dataset": Squares,
    "loader": lambda values: DataLoader(Squares(values), 7),
    "iterator": lambda values: iter(DataLoader(Squares(values), 7)),
    "rows": lambda values: ferry.Rows(iter(values), load=np.atleast_1d),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_kind_of_data_has_keys(form):
    values = [float(n) for n in range(50)]
    run(total, form(values), inputs=None, batch_size=None)
    values = [77.0, *values[:20], 88.0, *values[21:]]
    outputs, seen = run(total, form(values), inputs=None, batch_size=None)
    assert outputs == values and seen <= 2 + 2 + 8


def test_a_frame_for_prepare_counts_by_values_nulls_and_codes():
    def codes(rows):
        TALLY.count(len(rows))
        return rows["kind"].cat.codes.to_numpy() + rows["n"].fillna(-1).to_numpy(int)

    def score(kinds, last):
        frame = pd.DataFrame(
            {"kind": pd.Categorical(["b"] * 9, kinds), "n": pd.array([0] * 4 + [last] + [0] * 4)}
        )
        return run(torch.nn.Identity(), frame, inputs=["kind", "n"], prepare=codes)[0]

    assert score(["b"], 0) == [0] * 9
    assert score(["b"], None)[4] == -1
    assert score(["a", "b"], None) == [1] * 4 + [0] + [1] * 4


def test_rows_that_cannot_be_hashed_are_computed_again():
    def count(rows):
        TALLY.count(len(rows))
        return [row["n"] for row in rows]

    def score(numbers):
        rows = ferry.Rows([{"n": n, "lock": threading.Lock()} for n in numbers])
        return run(count, rows, inputs=None, prepare=ferry.Rows)[0]

    assert score(range(20)) == list(range(20))
    assert score([0, 7, *range(2, 20)])[1] == 7


def test_a_deleted_row_leaves_no_trace_in_the_types():
    def parse(x):
        return ferry.Rows([{"n": 0.5, "extra": "a"} if v == 49 else {"n": int(v)} for v in x])

    ferry.predict_table(parse, numbers(), inputs="x", out="out.parquet", resume=True)
    ferry.predict_table(parse, numbers(49), inputs="x", out="out.parquet", resume=True)
    assert pq.read_schema("out.parquet") == pa.schema({"id": pa.string(), "n": pa.int64()})


def test_a_folder_of_parts_follows_the_input_and_links_what_is_unchanged():
    def inodes():
        return [path.stat().st_ino for path in sorted(Path("out").iterdir())]

    os.mkdir("in")
    pq.write_table(numbers(30), "in/b.parquet", row_group_size=20)
    pq.write_table(numbers(40)[30:], "in/c.parquet")
    run(data=ferry.read.table("in"), out="out/")
    before = inodes()
    assert [pq.read_metadata(path).num_rows for path in sorted(Path("out").iterdir())] == [
        20,
        10,
        10,
    ]
    pq.write_table(numbers(45)[40:], "in/a.parquet")
    pq.write_table(numbers(39)[30:], "in/c.parquet")
    outputs, seen = run(data=ferry.read.table("in"), out="out/")
    assert inodes()[1:3] == before[:2] and seen <= 5 + PROBED
    assert outputs == [2 * n for n in (*range(40, 45), *range(39))]
    assert pd.read_parquet("out")["output"].tolist() == outputs
    assert [row[1] for row in duckdb.sql("from 'out/*.parquet'").fetchall()] == outputs
    assert run(data=ferry.read.table("in"), out="out/") == (outputs, 2)


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_that_holds_anything_else_is_refused(resume):
    assert run(data=numbers(0), out="out/", resume=resume)[0] == []
    with pytest.raises(ValueError, match="input's files"):
        run(data=ferry.read.table("out"), out="out/", resume=resume)
    pq.write_table(numbers(), "out/part-0.parquet")
    with pytest.raises(FileExistsError, match=r"part-0\.parquet"):
        run(out="out/", resume=resume)
