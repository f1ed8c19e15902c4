"""Seeded fuzzing of the parsing that is ours, and input past a limit."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys
import wave
import zipfile

import numpy as np
import openpyxl
import pytest
import soundfile

from torchferry._formats import text
from torchferry.read import audio, documents, table

SEEDS = range(150)
BITS = ['"', '""', ",", ";", "\t", "\n", "\r", "\r\n", " ", "a", "é", "0", "1", ".", "-", "#", "\0"]
JSON_BITS = [*'{}[],:"\n\\ 1', "null", '"a"', "1e999", "NaN", '"\\ud800"', "9" * 20, "true", "{}"]


def mutated(data, draw, bits):
    data = bytearray(data)
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(len(data) + 1)
        new = draw.choice(bits).encode() if draw.random() < 0.9 else draw.randbytes(1)
        data[at : at + draw.choice([0, 0, 1, 5])] = new
    return bytes(data[: draw.choice([len(data), draw.randint(0, len(data))])])


def test_any_csv_that_python_writes_is_read_back_wherever_the_blocks_end(tmp_path, monkeypatch):
    for seed in SEEDS:
        draw, file = random.Random(seed), io.StringIO()
        monkeypatch.setattr(text, "BLOCK_BYTES", draw.randint(16, 200))
        cells = ["".join(draw.choices(BITS[:-1], k=draw.randint(0, 5))) for _ in range(40)]
        rows = [[f"x{a}", b] for a, b in zip(cells[:20], cells[20:], strict=True)]
        csv.writer(file, delimiter=(mark := draw.choice(",;\t"))).writerows([["a", "b"], *rows])
        (tmp_path / "a.csv").write_text(
            file.getvalue(), draw.choice(["utf-8", "utf-16"]), newline=""
        )
        options = {"separator": mark, "quoted": True, "skip_rows": 0, "types": {"b": str}}
        found = table(tmp_path / "a.csv", **options).to_arrow().to_pylist()
        assert [[row["a"], row["b"] or ""] for row in found] == rows, seed


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt", "a.jsonl", "a.json"])
def test_a_mutated_table_is_read_or_refused_by_name(name, tmp_path, monkeypatch):
    rows = [{"id": n, "x": n / 2, "text": 'a, "b"', "v": [{"k": n}]} for n in range(4)]
    clean = {"a.json": json.dumps(rows), "a.jsonl": "\n".join(map(json.dumps, rows))}.get(name)
    bits, outcomes = JSON_BITS if clean else BITS, set()
    clean = clean or ("id,x,text\n" + '1,0.5,"a ""b"""\n' * 4).replace(
        ",", "\t" if "tsv" in name else ","
    )
    for seed in SEEDS:
        draw = random.Random(seed)
        monkeypatch.setattr(text, "BLOCK_BYTES", draw.choice([32, 2**20]))
        (tmp_path / name).write_bytes(mutated(clean.encode(), draw, bits))
        try:
            data = table(tmp_path / name)
            found = data.to_arrow()
            assert len(found) == len(data) or not data.columns, seed
            found.validate(full=True)
            outcomes.add("read")
        except ValueError as error:
            assert type(error).__module__.startswith(("builtins", "torchferry")), seed
            assert name in str(error), seed
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("kind", ["WAV", "OGG", "MP3", "FLAC"])
def test_a_mutated_recording_is_read_or_refused(kind):
    soundfile.write(file := io.BytesIO(), np.sin(np.arange(4000) / 9) / 2, 8000, format=kind)
    for seed in SEEDS[:100]:
        draw, clean = random.Random(seed), file.getvalue()
        data = mutated(clean[:64], draw, ["\0", "\x7f", "OggS", "ID3"]) + clean[64:]
        try:
            assert audio([data[: draw.choice([len(data), 30, 100])]])[0].dtype == np.float32
        except OSError as error:
            assert "cannot be read as sound" in str(error), seed


def test_a_mutated_page_gives_a_row(tmp_path):
    for seed in SEEDS:
        page = mutated(b"<p>a<br>b<table><td>c<script>d</script><img>", random.Random(seed), BITS)
        (tmp_path / f"{seed:03}.html").write_bytes(page)
    assert len(set(documents(tmp_path, chunk=2, overlap=1).to_arrow()["path"])) == len(SEEDS)


CAPPED = """
import resource, sys, torchferry as ferry, av, pyarrow, pyarrow.csv, pyarrow.json
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**31,) * 2)
for path in sys.argv[1:]:
    try:
        if path.endswith("wav"):
            ferry.read.audio(path)[0]
        elif path.endswith("docx"):
            ferry.predict(len, ferry.read.documents(path))
        else:
            ferry.read.table(path).to_arrow()
    except (OSError, ValueError) as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or sys.version_info < (3, 11), reason="Needs limits.")
def test_input_past_a_limit_is_refused_in_little_time_and_memory(tmp_path):
    def endless(name, start, unit):  # 16 GB, as a chain of gzip streams.
        (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(unit * 2**24) * 1000)

    endless("line.csv", b"a,b\n", b"x")
    endless("commas.csv", b"a,b\n1,2\n", b",")
    endless("quote.csv", b'a,b\n1,"', b"x\n")
    endless("array.json", b"[", b"{},")
    (tmp_path / "header.csv").write_text("a" + "," * 2**24 + "\n")
    (tmp_path / "row.csv").write_text("a,b\n1,2\n3" + "," * 2**24 + "\n")
    (tmp_path / "deep.jsonl").write_text('{"a": ' + "[" * 10**6)
    with wave.open(str(tmp_path / "slow.wav"), "wb") as file:
        file.setparams((1, 2, 1, 0, "NONE", ""))
        file.writeframes(bytes(200_000))
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "x"
    book.save(tmp_path / "corners.xlsx")
    with zipfile.ZipFile(tmp_path / "big.docx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("word/document.xml", bytes(2**28 + 1))
    causes = {
        "line.csv": "limit of 32 MB",
        "commas.csv": "limit of 32 MB",
        "quote.csv": "limit of 32 MB",
        "array.json": "limit of 256 MB",
        "header.csv": "over 1 MB",
        "row.csv": "line 3 has 16,777,217 cells",
        "deep.jsonl": "line 1 is not a JSON object",
        "slow.wav": "rate of 1 Hz",
        "corners.xlsx": "limit",
        "big.docx": "limit of 256 MB",
    }
    command = [sys.executable, "-c", CAPPED, *causes]
    said = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60).splitlines()
    for (name, cause), line in zip(causes.items(), said, strict=True):
        assert name in line and cause in line
