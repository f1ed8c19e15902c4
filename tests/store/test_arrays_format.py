import json
import random

import pyarrow as pa
import pytest
import torch
from stored_results import Failing, interrupt, x

import torchferry as ferry
from torchferry import Ragged, predict
from torchferry._store import log


@pytest.mark.parametrize("seed", range(12))
def test_a_flipped_bit_anywhere_costs_only_time(tmp_path, seed):
    def both(rows):
        return 2 * rows, Ragged(rows)

    draw, out = random.Random(seed), tmp_path / "out"
    interrupt(Failing(18, both), x, out)
    path = draw.choice(sorted(p for p in tmp_path.rglob("*") if p.is_file() and p.stat().st_size))
    data = bytearray(path.read_bytes())
    data[draw.randrange(4096 if path.suffix == ".npy" else 0, len(data))] ^= 1 << draw.randrange(8)
    path.write_bytes(data)
    doubled, rows = predict(Failing(fn=both), x, out=out, resume=True)
    assert (doubled.tolist(), rows.tolist()) == ((2 * x).tolist(), x.tolist())


def test_a_damaged_part_costs_only_its_own_rows(tmp_path):
    path = tmp_path / "log"
    parts = [log.append(path, {"n": n}, [bytes([n]) * 100]) for n in range(3)]
    whole = path.read_bytes()
    for at in range(parts[0].offset + 104, parts[1].offset + 104):
        path.write_bytes(
            whole[:at] + bytes([whole[at] ^ 128]) + whole[at + 1 : -1] + b"\0\x89ferry"
        )
        assert [bytes(part.section(0))[0] for part in log.intact_parts(path)] == [0, 2]


def test_zero_rows_are_stored(tmp_path):
    result = predict(
        lambda v: (v, Ragged(v), [""] * len(v)), torch.ones(0, 3), out=tmp_path / "out"
    )
    assert (result[0].shape, len(result[1]), len(result[2])) == ((0, 3), 0, 0)


def test_a_newer_format_is_refused(tmp_path):
    predict(lambda v: (v, Ragged(v), [""] * len(v)), torch.ones(0, 3), out=tmp_path / "out")
    (tmp_path / "out/torchferry.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(ValueError, match="Upgrade"):
        ferry.load_predictions(tmp_path / "out")


@pytest.mark.parametrize("ids", [[None, "b", "c"], ["a", "b", None], [2**60 + 1, None, 3]])
def test_ids_with_nulls_are_stored(tmp_path, ids):
    data = (x[:3], pa.array(ids))
    assert predict(Failing(), data, has_label=True, batch_size=1, out=tmp_path / "out")[1] == ids
