import os
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import tables
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import torchferry as ferry
from torchferry import io

DTYPES = [
    *["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
    *["float16", "float32", "float64", "longdouble", "complex64", "complex128", "clongdouble"],
    *[">f4", ">i8", "S3"],
]
CODECS = ["lz4", "lz4hc", "blosclz", "zlib", "zstd"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "array.h5"


def sample(shape, dtype="float32"):
    values = np.random.default_rng(0).uniform(0, 120, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * np.sqrt(values)
    return np.asarray(values > 60 if dtype == "bool" else values).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def pytables_save(path, array, codec="blosc:lz4"):
    with tables.open_file(path, "w", filters=tables.Filters(3, codec)) as file:
        create = file.create_carray if array.ndim and array.size else file.create_array
        create("/", "data", obj=array)


def pytables_load(path):
    with tables.open_file(path) as file:
        return file.root.data.read()


def run_python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 4), (7,), (50, 3, 2)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_round_trips_alone_and_through_pytables(path, dtype, shape):
    array = sample(shape, dtype)
    native = array.dtype.newbyteorder("=")  # PyTables reads into the machine's byte order.
    io.save_array(path, array)
    assert type(io.load_array(path)) is np.ndarray
    assert_same(io.load_array(path), array)
    theirs = pytables_load(path)
    assert theirs.dtype.newbyteorder("=") == native
    assert_same(theirs.astype(native), array.astype(native))
    pytables_save(path, array.astype(native))
    assert_same(io.load_array(path), array.astype(native))


@given(
    arrays.arrays(
        st.sampled_from(["?", "i1", "u8", "f2", "f4", "f8", "c8", ">f8", "S2"]),
        arrays.array_shapes(min_dims=0, min_side=0, max_dims=4),
    )
)
def test_every_bit_survives(tmp_path_factory, array):
    path = tmp_path_factory.getbasetemp() / "bits.h5"
    io.save_array(path, array)
    loaded = io.load_array(path)
    assert (loaded.shape, loaded.dtype) == (array.shape, array.dtype)
    assert loaded.tobytes() == array.tobytes()


@pytest.mark.parametrize("shape", [(4_500_001,), (3, 70_001), (31, 3, 225, 224)], ids=str)
def test_large_views_cross_chunks_and_slabs(path, shape):
    array = np.asfortranarray(sample(shape))[::-1]
    io.save_array(path, array)
    assert_same(pytables_load(path), array)
    with h5py.File(path) as file:
        assert 16 << 10 <= np.prod(file["data"].chunks) * 4 <= 64 << 10


@pytest.mark.parametrize("codec", CODECS)
def test_codecs_by_name_in_both_directions(path, codec):
    array = np.arange(100_000).reshape(-1, 10)
    io.save_array(path, array, compression=codec, level=5)
    assert path.stat().st_size < array.nbytes / 4
    with tables.open_file(path) as file:
        filters = file.root.data.filters
        assert (filters.complib, filters.complevel) == (f"blosc:{codec}", 5)
        assert_same(file.root.data.read(), array)
    pytables_save(path, array, f"blosc:{codec}")
    assert_same(io.load_array(path), array)


def test_the_one_bit_bools_of_pytables_3_12():
    array = np.arange(12).reshape(4, 3) % 3 == 0
    with io.open_array(Path(__file__).parent / "samples/pytables-3.12-bools.h5") as stored:
        for index in (..., 1, (2, 0), (slice(1, None, 2), 1), [3, 0]):
            assert_same(stored[index], array[index])


@pytest.mark.parametrize("options", [{"compression": None}, {"level": 0}])
def test_no_compression(path, options):
    array = np.zeros(10_000)
    io.save_array(path, array, **options)
    assert path.stat().st_size > array.nbytes
    assert_same(pytables_load(path), array)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.arange(6).reshape(2, 3).T, np.arange(6).reshape(2, 3).T),
        (torch.tensor(1.5, requires_grad=True), np.array(1.5, "float32")),
        (torch.tensor([1.5, -2], dtype=torch.bfloat16), np.array([1.5, -2], "float32")),
        (torch.tensor([1j]).conj(), np.array([-1j], "complex64")),
        (torch.tensor([True, False]), np.array([True, False])),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
    ],
)
def test_tensors_and_lists(path, value, expected):
    io.save_array(path, value)
    assert_same(io.load_array(path), expected)


def test_the_first_release_s_file_still_opens():
    loaded = io.load_array(Path(__file__).parent / "samples" / "array-v1.h5")
    assert_same(loaded, np.arange(240, dtype="float32").reshape(20, 3, 4) / 8)


@pytest.mark.parametrize(
    ("array", "options", "error", "message"),
    [
        (np.array(["text"]), {}, TypeError, "<U4"),
        (np.array([{}]), {}, TypeError, "object"),
        (np.array(["2020-01-01"], "datetime64[D]"), {}, TypeError, "datetime64"),
        (np.ones(2, ml_dtypes.bfloat16), {}, TypeError, "bfloat16"),
        (np.ma.array([1, 2], mask=[0, 1]), {}, TypeError, "filled"),
        (np.ones(2), {"compression": "gzip"}, ValueError, "zstd.*'gzip'"),
        (np.ones(2), {"level": 10}, ValueError, "at most 9"),
        (np.ones(2), {"level": 2.5}, TypeError, "whole number"),
    ],
)
def test_a_refused_save_keeps_the_old_file(path, array, options, error, message):
    io.save_array(path, np.arange(3))
    with pytest.raises(error, match=message):
        io.save_array(path, array, **options)
    assert_same(io.load_array(path), np.arange(3))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_full_disk_keeps_the_old_file_and_torch_is_not_needed(path):
    io.save_array(path, np.arange(3))
    code = """
import errno, resource, sys
import numpy as np
from torchferry import io
for shape in [(), (0,), (100,), (200_000,)]:
    for limit in [10, 500, 1000, 1300, *([100_000, 1_000_000] if shape == (200_000,) else [])]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, 1 << 40))
        try:
            io.save_array(sys.argv[1], np.random.default_rng(0).random(shape))
        except OSError as error:
            print(error.errno == errno.EFBIG and error.filename == sys.argv[1])
print("torch" not in sys.modules)
"""
    assert run_python(code, path) == ["True"] * 19
    assert_same(io.load_array(path), np.arange(3))
    assert list(path.parent.iterdir()) == [path]


def test_errors_about_paths_name_the_path(tmp_path):
    missing = tmp_path / "absent" / "array.h5"
    for call in (io.load_array, lambda path: io.save_array(path, [1])):
        with pytest.raises(FileNotFoundError) as caught:
            call(missing)
        assert caught.value.filename == str(missing)
        with pytest.raises(IsADirectoryError):
            call(tmp_path)


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file(path, kept):
    io.save_array(path, sample((100, 100)))
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(OSError, match=r"array\.h5 is damaged, cut short"):
        io.load_array(path)


def test_one_flipped_bit_in_the_values_is_noticed(path):
    io.save_array(path, sample((100, 100)))
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    with pytest.raises(OSError, match="damaged"):
        io.load_array(path)


def virtual(file, other):
    layout = h5py.VirtualLayout((3,), "int64")
    layout[:] = h5py.VirtualSource(other, "data", (3,))
    file.create_virtual_dataset("data", layout)


@pytest.mark.parametrize(
    ("fill", "error", "message"),
    [
        (lambda f, _: f.update(other=[1]), ValueError, r"no /data, only \['other'\]"),
        (lambda f, _: f.create_group("data"), ValueError, "not an array"),
        (lambda f, _: f.update(data=h5py.Empty("f4")), ValueError, "not an array"),
        (lambda f, o: f.update(data=h5py.ExternalLink(o, "data")), ValueError, "not an array"),
        (lambda f, o: f.create_dataset("data", 8, "u1", external=o), ValueError, "other files"),
        (virtual, ValueError, "other files"),
        (lambda f, _: f.update(data=["text"]), TypeError, "dtype object"),
    ],
)
def test_a_file_without_an_array_of_its_own(path, fill, error, message):
    other = str(path.with_name("other.h5"))
    io.save_array(other, np.arange(3))
    with h5py.File(path, "w") as file:
        fill(file, other)
    with pytest.raises(error, match=message):
        io.load_array(path)
    h5py.File(path, "w").close()  # HDF5 would refuse, had the file been left open.


@pytest.mark.parametrize("rows", [10**10, 2**50])
def test_a_size_beyond_memory_is_refused_but_can_be_read_in_parts(path, rows):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", (rows, 1000), "float64", chunks=(8, 1000), fillvalue=7)
    with pytest.raises(MemoryError, match="open_array"):
        io.load_array(path)
    with io.open_array(path) as stored:
        assert_same(stored[[rows - 1, 0]], np.full((2, 1000), 7.0))


def test_pickled_attributes_are_not_loaded(path):
    marker = path.with_name("unpickled")

    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    with tables.open_file(path, "w") as file:
        file.create_array("/", "data", np.arange(3)).attrs.note = Marks()
    assert_same(io.load_array(path), np.arange(3))
    assert not marker.exists()
    with tables.open_file(path) as file:
        file.root.data.attrs.note  # noqa: B018
    assert marker.exists()


def test_a_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(ImportError, match=r"torchferry\[hdf5\]"):
        io.save_array(path, [1])


@pytest.fixture(scope="module", params=["float64", "bool"])
def opened(request, tmp_path_factory):
    array = sample((40, 4000), request.param)
    path = tmp_path_factory.mktemp("opened") / "rows.h5"
    io.save_array(path, array)
    with io.open_array(path) as stored:
        yield stored, array


ROWS = st.integers(-40, 39)
SLICES = st.builds(slice, st.none() | st.integers(-50, 50), st.integers(-50, 50), st.integers(1, 3))


@given(
    index=ROWS
    | SLICES
    | st.tuples(ROWS | SLICES, ROWS | SLICES)
    | st.lists(ROWS)
    | arrays.arrays("int8", (2, 3), elements=ROWS)
    | arrays.arrays("bool", 40)
)
def test_indexing_equals_numpy_s(opened, index):
    stored, array = opened
    assert_same(stored[index], array[index])


@pytest.mark.parametrize("index", [40, [0, 40], [-41], [0.5], [True, False], "name"])
def test_bad_indices(opened, index):
    with pytest.raises(IndexError):
        opened[0][index]


def test_an_open_array_can_be_sent_to_workers(opened):
    stored, array = opened
    assert (len(stored), stored.shape, stored.ndim) == (40, array.shape, 2)
    rows = ferry.parallel.map(lambda row: stored[row], range(40), workers=2)
    assert_same(np.stack(rows), array)


def test_saving_over_an_open_array(path):
    io.save_array(path, np.arange(5))
    with io.open_array(path) as stored:
        sent = pickle.dumps(stored)
        io.save_array(path, stored, compression="zstd")
        assert_same(io.load_array(path), np.arange(5))
        io.save_array(path, np.ones(1000))
        assert_same(stored[:], np.arange(5))
        with pytest.raises(OSError, match="has changed"):
            pickle.loads(sent)
    with pytest.raises(ValueError, match="closed"):
        stored[0]


@pytest.mark.parametrize("save", [io.save_array, pytables_save])
def test_open_arrays_are_columns_for_predict(tmp_path, save):
    x, keep = sample((50, 700)) / 100, sample((50, 1), "bool")
    save(tmp_path / "x.h5", x)
    save(tmp_path / "keep.h5", keep)
    net = torch.nn.Linear(700, 3)
    expected = net(torch.from_numpy(x)).detach().numpy() * keep
    with io.open_array(tmp_path / "x.h5") as rows, io.open_array(tmp_path / "keep.h5") as mask:
        result = ferry.predict(lambda x, m: torch.where(m, net(x), 0), (rows, mask), batch_size=16)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("shuffle", [False, True])
def test_open_arrays_are_columns_for_batches(opened, shuffle):
    stored, array = opened
    seen = []
    for rows, ids in ferry.Batches((stored, np.arange(40)), 16, shuffle=shuffle, seed=0):
        assert_same(np.asarray(rows), array[ids.tolist()])
        seen += ids.tolist()
    assert sorted(seen) == list(range(40))
    assert (seen != sorted(seen)) == shuffle
