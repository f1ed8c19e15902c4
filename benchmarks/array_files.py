"""Saving and loading 256 MB against PyTables, set up as fastai sets it up."""

import tempfile
from pathlib import Path

import numpy as np
import tables
from harness import OURS, race, report

from torchferry import io
from torchferry._base.files import atomic_write

SIZE = 256 << 20
COLUMNS = 1024


def pytables_save(path, array):
    with tables.open_file(path, "w", filters=tables.Filters(3, "blosc:lz4")) as file:
        file.create_carray("/", "data", obj=array)


def pytables_save_synced(path, array):
    with atomic_write(path) as draft:
        pytables_save(draft, array)


def pytables_load(path):
    with tables.open_file(path) as file:
        return file.root.data.read()


def equal(ours, theirs):
    assert np.array_equal(ours, theirs)


def compare(title, array, folder):
    def saving(save, name):
        def run():
            save(folder / name, array)
            return folder / name

        return run

    savers = {
        OURS: saving(io.save_array, "ours.h5"),
        "PyTables": saving(pytables_save, "theirs.h5"),
        "PyTables with the same fsync": saving(pytables_save_synced, "synced.h5"),
    }
    times = race(savers, agree=lambda a, b: equal(pytables_load(a), io.load_array(b)), rounds=5)
    sizes = [(folder / name).stat().st_size / 2**20 for name in ("ours.h5", "theirs.h5")]
    report(
        f"Saving 256 MB of {title} (files of {sizes[0]:.0f} and {sizes[1]:.0f} MB)",
        times,
        {name: 1.1 for name in savers if name != OURS},
    )
    loaders = {
        OURS: lambda: io.load_array(folder / "ours.h5"),
        "PyTables": lambda: pytables_load(folder / "theirs.h5"),
    }
    report(f"Loading 256 MB of {title}", race(loaders, agree=equal, rounds=5), {"PyTables": 1.1})


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        floats = rng.standard_normal((SIZE // 4 // COLUMNS, COLUMNS), dtype=np.float32)
        compare("random floats", floats, Path(folder))
        ids = rng.integers(0, 50_000, (SIZE // 8 // COLUMNS, COLUMNS))
        compare("token ids", ids, Path(folder))


if __name__ == "__main__":
    main()
