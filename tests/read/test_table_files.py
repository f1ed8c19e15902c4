"""Files as people save them."""

import bz2
import csv
import datetime
import decimal
import gzip
import json
import lzma
import shutil
import subprocess
import sys
import zipfile

import datasets
import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torchferry as ferry
from torchferry.read import table

CLEAN = 'id,price,text\n1,2.5,"Zoë, ""hi"""\n2,-3,NA\n3,,"two\nlines"\n'
ROWS = {"id": [1, 2, 3], "price": [2.5, -3.0, None], "text": ['Zoë, "hi"', "NA", "two\nlines"]}


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def read(path, **options):
    return table(path, **options).to_arrow().to_pydict()


def separated(separator, **options):
    return pd.DataFrame(ROWS).to_csv(sep=separator, index=False, **options)


SAME = {
    "clean": CLEAN,
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "all quoted": separated(",", quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + CLEAN,
    "mixed line ends": CLEAN.replace("text\n", "text\r\n").replace("NA\n", "NA\r"),
    "blank rows": "\n" + CLEAN.replace("NA\n", "NA\n\n   \n,,\n") + "\n\n",
    "title": "Reviews, by day\n\n" + CLEAN,
    "padded title": "Reviews,,\nExported,today,\n,,\n" + CLEAN,
    "comments": "# one, two, three\n# four\n" + CLEAN,
    "hint for Excel": "sep=;\n" + separated(";"),
    "trailing separators": separated(",", lineterminator="#\n").replace("#", ","),
    "spaces after commas": 'id, price, text\n1, 2.5, "Zoë, ""hi"""\n2, -3, NA\n3, , "two\nlines"',
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "UTF-16 with its mark": separated("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_to_save_a_csv_give_the_clean_result(name, write):
    assert read(write(SAME[name])) == ROWS == pl.read_csv(CLEAN.encode()).to_dict(as_series=False)


def test_a_header_takes_the_callers_spelling(write):
    path = write(CLEAN.replace("id,price,text", "ID, Pri ce ,TEXT"))
    assert table(path).columns == ["ID", "Pri ce", "TEXT"]
    assert read(path, columns=list(ROWS)) == ROWS
    assert read(path, types={"id": str})["id"] == ["1", "2", "3"]
    assert read(write("a,A\n1,2\n"), columns=["A"]) == {"A": [2]}
    assert read(write("Cafe\u0301\n1\n"), columns=["café"]) == {"café": [1]}


@pytest.mark.parametrize(
    ("content", "message", "fix", "values"),
    [
        ("a;b\n1,5;x\n", r"row 1 has '1,5'.*'a'.*decimal=','", {"decimal": ","}, [1.5]),
        ("a\nx\né\n".encode("cp1252"), "line 3.*encoding=", {"encoding": "cp1252"}, ["x", "é"]),
        (
            'a\tb\n1\t"x\n2\ty"\n',
            "rows between two quotes.*quoted=False",
            {"quoted": False},
            [1, 2],
        ),
        ('a\tb\n1\t"x\n2\ty"\n', "rows between two quotes.*quoted=True", {"quoted": True}, [1]),
        ('a,b\n1,"Good" film\n', "line 2 does not end.*quoted=False", {"quoted": False}, [1]),
        ("1,2\n3,4\n", "no header in line 1.*names=", {"names": ["a", "b"]}, [1, 3]),
        ("Title\na,b\nx,y\n", "no header in line 2.*skip_rows=1", {"skip_rows": 1}, ["x"]),
        ("a\nx\n".encode("utf-16-le"), "line 1.*encoding=", {"encoding": "utf-16-le"}, ["x"]),
        (
            "a\n1\n\nsix\n",
            "row 2 has 'six'.*types={'a': str}",
            {"types": {"a": str}},
            ["1", "six"],
        ),
        ("By,Bob\na,b\n1,2\n", "no column 'a'.*'By', 'Bob'.*skip_rows=", {"skip_rows": 1}, [1]),
        ("a:b\n1:2\n", "no column 'a'.*separator=", {"separator": ":"}, [1]),
    ],
)
def test_an_error_names_the_place_and_the_option_that_fixes_it(
    content, message, fix, values, write
):
    path = write(content)
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read(path, columns=["a"])
    assert read(path, columns=["a"], **fix) == {"a": values}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,"open\n2,x\n', "line 2 does not end"),
        ('a,b\n1,"open\n2,"x"\n', "line 2 does not end"),
        ('a,b\n1,"Good" film\n', "line 2 does not end"),
        ("a,b\n1,2\n3\n", "line 3 has 1 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2 has 3 cells"),
        ("text\nyes, fine\nno, bad\n", "line 2 has 2 cells"),
        ("1.5,2\n3,4\n", "no header.*skip_rows=0"),
        ("a,a\n1,2\n", "several columns named 'a'"),
        ('a\n"1,234.5"\n', "row 1 has '1,234.5'"),
        ("a\n$5\n$6\n", r"row 1 has '\$5'"),
        ("tags\nred|blue\nsun|rain\nup|down\n", "may have no header"),
        ("# of rooms,town\nthree,Bonn\nfour,Ulm\nfive,Jena\n", "may have no header"),
        ("a,b\n1,2,\n3,4,5\n6,7,\n", "a row of 3 cells"),
        ('"a,b\n1,2\n', "header is misquoted"),
        pytest.param(gzip.compress(CLEAN.encode())[:-12], "is damaged", id="cut gzip"),
    ],
)
def test_a_csv_that_could_be_misread_is_refused(content, message, write):
    with pytest.raises(ValueError, match=f"data.csv.*{message}"):
        read(write(content))


def test_a_point_is_not_a_decimal_mark_beside_a_decimal_comma(write):
    with pytest.raises(ValueError, match=r"row 2 has '1\.234'"):
        read(write("a;b\n1,5;x\n1.234;y\n"), decimal=",")


def test_types_lose_nothing(write):
    path = write(
        f"zip,big,flag,day,n,none\n007,{2**63},TRUE,2024-01-02,+1,\n120,1,false,2024-01-03,NA,\n"
    )
    assert read(path) == {
        "zip": ["007", "120"],
        "big": [str(2**63), "1"],
        "flag": [True, False],
        "day": ["2024-01-02", "2024-01-03"],
        "n": [1, None],
        "none": [None, None],
    }
    found = table(path, types={"zip": int, "big": pa.uint64(), "day": pa.date32()}).to_arrow()
    assert found["zip"].to_pylist() == [7, 120] and found["big"][0].as_py() == 2**63
    assert found["day"].type == pa.date32()


@pytest.mark.parametrize(
    ("usual", "odd", "kind"),
    [
        ("1", "1.5", float),
        ("1", "007", str),
        ("1", "0x1F", str),
        ("1", "+4915112345", str),
        ("1", "9007199254740993", int),
        ("1", "1" * 20, str),
        ("1.0", "9007199254740993", str),
        ("9007199254740993", "1.0", str),
        ("0.30000000000000004", "1e20", float),
    ],
)
def test_a_type_fits_an_odd_value_far_down(usual, odd, kind, write):
    found = table(write("a\n" + f"{usual}\n" * 70_000 + odd)).to_arrow()["a"]
    assert [repr(found[n].as_py()) for n in (0, -1)] == [repr(kind(usual)), repr(kind(odd))]


def test_a_word_far_down_among_numbers_is_refused(write):
    with pytest.raises(ValueError, match=r"row 1200001 has 'word'.*'a': str"):
        read(write("a\n" + "1\n" * 1_200_000 + "word"))


@pytest.mark.parametrize(
    ("content", "options", "wanted"),
    [
        ('a,b\n,""\nx,\ny,""\nz,z', {}, {"a": ["x", "y", "z"], "b": [None, "", "z"]}),
        ('a\tb\n1\t"Good" film\n2\t"x"\n', {}, {"a": [1, 2], "b": ['"Good" film', '"x"']}),
        ('a,b\n15" wide,"x\ny"\n', {}, {"a": ['15" wide'], "b": ["x\ny"]}),
        ("a,\nann,x\nbob,y\n", {"skip_rows": 0}, {"a": ["ann", "bob"], "Unnamed: 1": ["x", "y"]}),
        ("sep=;\na;b\nx;y\n", {}, {"a": ["x"], "b": ["y"]}),
        ("a,b\n1,2,\n3,4,\n", {}, {"a": [1, 3], "b": [2, 4]}),
        ('a§b\n"x§y"§°\n', {"separator": "§"}, {"a": ["x§y"], "b": ["°"]}),
        ("\ufeffa\né\n", {"encoding": "cp1252"}, {"a": ["é"]}),
        ('"Yes", she said\n\nNo;\n', {"names": ["a"]}, {"a": ['"Yes", she said', "No;"]}),
    ],
)
def test_awkward_cells(content, options, wanted, write):
    assert read(write(content), **options) == wanted


def test_a_text_file_does_not_lose_its_first_line(write):
    for text in ("The food was cold.\nNever again!\n", "Well, fine.\nNo, never.\n"):
        with pytest.raises(ValueError, match=r"no header in line 1.*names="):
            read(write(text, "a.txt"))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_cell_may_hold_16_megabytes(name, write):
    text = 'A "word",\n' * (2**24 // 10)
    frame = pl.DataFrame({"n": [1, 2], "text": [text, "x"]})
    path = write(frame.write_csv() if name == "a.csv" else frame.write_ndjson(), name)
    assert read(path) == frame.to_dict(as_series=False)


def by_duckdb(frame, path):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        options = "(array true)" if path.suffix == ".json" else ""
        connection.sql(f"copy (select * from frame) to '{path}' {options}")


def by_pandas(frame, path):
    if "json" in path.suffix:
        return frame.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    return getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)


def by_datasets(frame, path):
    options = {"lines": False} if path.suffix == ".json" else {}
    getattr(datasets.Dataset.from_pandas(frame), f"to_{path.suffix[1:]}".removesuffix("l"))(
        path, **options
    )


def by_polars(frame, path):
    getattr(pl.from_pandas(frame), f"write_{path.suffix[1:]}".replace("jsonl", "ndjson"))(path)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
@pytest.mark.parametrize("writer", [by_pandas, by_polars, by_duckdb, by_datasets])
def test_what_other_libraries_write(writer, suffix, tmp_path):
    writer(pd.DataFrame(ROWS), tmp_path / f"a.{suffix}")
    assert read(tmp_path) == ROWS


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_index_that_pandas_stores_is_kept_and_is_no_feature(suffix, tmp_path):
    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0], "b": 1.0}, index=[7, 9, 8])
    getattr(frame, f"to_{suffix}")(tmp_path / f"a.{suffix}")
    assert ferry.predict(lambda x: x.sum(1), table(tmp_path)).tolist() == [2, 3, 5]
    index, sums = ferry.predict_table(lambda x: x.sum(1), table(tmp_path)).to_pydict().values()
    assert [*map(int, index)] == [7, 9, 8] and sums == [2, 3, 5]


def test_partitions_are_columns(tmp_path):
    rows = {"n": [1, 2, 3], "shop": ["a b/c", "north", None], "year": [2024, 2024, 2025]}
    pq.write_to_dataset(pa.table(rows), folder := tmp_path / "by=me", ["shop", "year"])
    for path in (folder, folder / "*/*/*.parquet"):
        assert table(path).to_arrow().sort_by("n").to_pydict() == rows


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json"])
@pytest.mark.parametrize("place", ["", "data", "data/*.parquet"])
def test_a_table_with_a_log_of_deleted_rows_is_refused(log, place, write, tmp_path):
    write("{}", log)
    pq.write_table(pa.table({"a": [1]}), write("", "data/part-0.parquet"))
    with pytest.raises(ValueError, match=r"table of (Delta|Iceberg)"):
        table(tmp_path / place)


def test_shards_of_json_are_not_left_out(write, tmp_path):
    write('{"a": 1}', "0.jsonl"), write('{"a": 2, "b": {"x": 1}}', "part-0-c000.json")
    write(pa.compress(b'{"b": {"y": "z"}}', "zstd", asbytes=True), "z.jsonl.zst")
    write('{"about": 1}', "dataset_info.json")
    pairs = [None, {"x": 1, "y": None}, {"x": None, "y": "z"}]
    assert read(tmp_path) == {"a": [1, 2, None], "b": pairs}
    assert len(table(tmp_path / "*")) == 4


def test_a_zip_of_tables(write, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("n=2/b.csv", "n=1/a.csv", "__MACOSX/a.csv", "README.md", "about.json"):
            archive.writestr(name, "a\nx\n")
    assert read(tmp_path) == {"a": ["x", "x"], "n": [1, 2]}
    write("a\nx\n")
    with pytest.raises(ValueError, match="several formats"):  # It may have been unpacked there.
        table(tmp_path)


def test_one_json_object_is_not_taken_for_a_row(write):
    with pytest.raises(ValueError, match=r"one object.*orient='records'"):
        read(write(pd.DataFrame(ROWS).to_json(), "a.json"))


def test_json_text_and_long_ids_stay_as_they_are(write):
    usual = '{"day": "2024-01-02 03:04:05", "id": 0.5}\n'
    found = table(write(usual * 9000 + '{"id": 9007199254740993}', "a.jsonl")).to_arrow()
    assert found["day"][0].as_py() == "2024-01-02 03:04:05"
    assert found["id"][-1].as_py() == "9007199254740993"


def test_far_dates_of_spark(tmp_path):
    rows = {"until": [datetime.datetime(9999, 12, 31)]}
    old = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet", **old)
    assert read(tmp_path) == rows


@pytest.mark.parametrize("kind", [pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_text_stored_in_two_ways_is_one_column(kind, tmp_path):
    pq.write_table(pa.table({"a": ["x"]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": pa.array(["y"], kind)}), tmp_path / "2.parquet")
    assert read(tmp_path) == {"a": ["x", "y"]}


def test_decimals_are_not_rounded_to_another_files_floats(tmp_path):
    pq.write_table(pa.table({"a": [decimal.Decimal("1234567.89")]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": pa.array([1.5], pa.float32())}), tmp_path / "2.parquet")
    with pytest.raises(ValueError, match="types="):
        read(tmp_path)


def test_a_column_that_starts_empty_is_typed_by_its_first_values(write):
    assert read(write("a,b\n" + "1,\n" * 70_000 + "2,late\n"))["b"][-2:] == [None, "late"]


def test_what_pandas_writes(write):
    assert read(write(pd.DataFrame({"a": [1.5, None]}).to_csv(index=False))) == {"a": [1.5, None]}
    path = write(pd.DataFrame([[5, 6]]).to_csv())
    assert read(path) == pd.read_csv(path).to_dict("list")
    assert read(write("0,1\n5,6\n")) == {"0": [5], "1": [6]}


NESTED = [
    {"id": 1, "day": "2024-01-02", "v": [1.5, 2.0], "spans": [{"word": "a", "score": 0.5}]},
    {"id": 2, "day": None, "v": None, "spans": []},
]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "A.JSONL.GZ"])
def test_nested_columns(name, tmp_path, write):
    text = "\ufeff" + "\r\n\n".join(map(json.dumps, NESTED))
    path = write(gzip.compress(text.encode()) if name.endswith("GZ") else text, name)
    if name.endswith("parquet"):
        pl.DataFrame(NESTED).write_parquet(path)
    assert table(path).to_arrow().to_pylist() == NESTED


def test_json_keys_and_types_that_come_late_are_kept(write):
    last = {"n": 1.5, "error": "bad", "at": {"x": 0.5, "y": "z"}, "new": [1]}
    path = write('{"n": 1, "error": null, "at": {"x": 1}}\n' * 70_000 + json.dumps(last), "a.jsonl")
    found = table(path).to_arrow()
    assert found[-1:].to_pylist() == [last]
    assert found[:1].to_pylist() == [
        {"n": 1, "error": None, "at": {"x": 1, "y": None}, "new": None}
    ]


@pytest.mark.parametrize("pair", [(1, "x"), (1.5, True), (["a"], "bc"), ({"k": 1}, 2), ("a", [1])])
def test_mixed_json_values_are_refused_only_if_used(pair, write):
    path = write("".join(json.dumps({"a": value, "b": 1}) + "\n" for value in pair), "a.jsonl")
    with pytest.raises(ValueError, match=r"column 'a'.*types={'a': str}"):
        read(path)
    assert read(path, columns=["b"]) == {"b": [1, 1]}
    as_text = [value if isinstance(value, str) else json.dumps(value) for value in pair]
    assert read(path, types={"a": str})["a"] == as_text


@pytest.mark.parametrize("line", ['{"a": ', "[1]", "null"])
def test_a_bad_json_line_is_named(line, write):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 3 is not a JSON object"):
        read(write('{"a": 1}\n\n' + line, "a.jsonl"))


def test_files_with_no_rows(write, tmp_path):
    assert read(write("a,b\n")) == {"a": [], "b": []}
    assert read(write("")) == read(write("", "a.jsonl")) == {}
    schema = pa.schema({"a": pa.list_(pa.int8())})
    pq.ParquetWriter(tmp_path / "a.parquet", schema).close()
    assert table(tmp_path / "a.parquet").to_arrow() == schema.empty_table()
    write("", "parts/0.jsonl"), write('{"a": 1}', "parts/1.jsonl")
    assert read(tmp_path / "parts") == {"a": [1]}


def test_a_folder_or_glob_gives_its_tables_in_order(write, tmp_path):
    write("a,b\n1,x\n"), write("B;A\ny;2.5\n", "more/Z.CSV"), write("a\tb\n3\tz\n", "表[1].tsv")
    for name in (".hidden.csv", "notes.txt", "info.json", "_SUCCESS", "_temporary/part.csv"):
        write("junk", name)
    expected = {"a": [1, 2.5, 3], "b": ["x", "y", "z"]}
    assert read(tmp_path) == read(tmp_path / "[!_]*") == expected
    assert read(tmp_path / "*.csv") == {"a": [1], "b": ["x"]}
    assert read(tmp_path / "表[1].tsv") == {"a": [3], "b": ["z"]}
    write("{}", "other.jsonl")
    with pytest.raises(ValueError, match="several formats"):
        table(tmp_path)


@pytest.mark.parametrize("names", [("1.csv", "2.csv"), ("2.csv", "1.csv")])
def test_files_whose_columns_differ(names, write, tmp_path):
    write("a,b\n1,2\n", names[0]), write("a\n1\n", names[1])
    with pytest.raises(ValueError, match=f"{names[1]} has no column 'b'.*columns="):
        read(tmp_path)
    assert read(tmp_path, columns=["a"]) == {"a": [1, 1]}


def test_parquet_files_whose_types_differ(tmp_path):
    pq.write_table(pa.table({"a": pa.array([1], pa.int8())}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": [1000]}), tmp_path / "2.parquet")
    assert read(tmp_path) == {"a": [1, 1000]}
    pq.write_table(pa.table({"a": ["x"]}), tmp_path / "3.parquet")
    with pytest.raises(ValueError, match=r"3\.parquet has string in the column 'a'.*types="):
        read(tmp_path)
    with pytest.raises(ValueError, match=r"3\.parquet, data row 1 has 'x'"):
        read(tmp_path, types={"a": int})
    assert read(tmp_path, types={"a": str}) == {"a": ["1", "1000", "x"]}


def test_paths_that_are_not_tables(write, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.csv"):
        table(tmp_path / "missing.csv")
    with pytest.raises(FileNotFoundError, match=f"no table in.*{tmp_path.name}"):
        table(tmp_path)
    with pytest.raises(ValueError, match=r"a\.sav.*\.parquet"):
        table(write("", "a.sav"))
    with pytest.raises(ValueError, match=r"a\.parquet is damaged"):
        read(write(CLEAN, "a.parquet"))


@pytest.mark.parametrize(
    "option",
    [
        {"columns": "id"},
        {"columns": []},
        {"types": {"id": "int"}},
        {"separator": "\\t"},
        {"decimal": ";"},
        {"skip_rows": -1},
        {"encoding": "none"},
    ],
)
def test_a_bad_option_fails_when_it_is_given(option, write):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        table(write(CLEAN), **option)


@pytest.mark.slow
def test_the_extra_is_imported_late_and_named_if_missing():
    code = """
import sys, torchferry.read
assert "pyarrow" not in sys.modules
sys.modules["pyarrow"] = None
torchferry.read.table("a.csv")
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "torchferry[tables]" in run.stderr


def test_the_fingerprint_follows_contents_and_options_but_not_the_folder(write, tmp_path):
    path = write(CLEAN, "here/a.csv")
    shutil.copytree(path.parent, tmp_path / "there")
    before = table(path)._fingerprint()
    assert before == table(tmp_path / "there")._fingerprint()
    assert before != table(path, decimal=",")._fingerprint()
    assert before != table(write(CLEAN.replace("2.5", "2.6"), "here/a.csv"))._fingerprint()


def test_a_header_may_be_longer_than_a_cell(write):
    names = [f"gene_{n}" for n in range(20_000)]
    path = write(",".join(names) + "\n" + ",".join(["1"] * len(names)))
    assert read(path, columns=names[-1:]) == {names[-1]: [1]}


def test_parquet_names_may_hold_dots(tmp_path):
    pq.write_table(pa.table({"a.b": [1], "a": [{"b": 2, "c": 3}]}), tmp_path / "a.parquet")
    assert read(tmp_path, columns=["a.b"]) == {"a.b": [1]}
    assert read(tmp_path, columns=["a.b", "a"]) == {"a.b": [1], "a": [{"b": 2, "c": 3}]}
