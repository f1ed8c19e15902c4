"""Documents as a table. Matplotlib writes the PDFs."""

import random
import sys
import zipfile
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

import torchferry as ferry
from torchferry._formats.documents import chunks
from torchferry.read import documents

PROSE = "\n\n".join(topics[name] for name in ("types", "specialnames"))[:60_000]
WORD = """<document xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main"><body>
<p><pPr><tabs><tab/></tabs></pPr><r><t>Ca</t></r><r><t>fé</t><tab/></r>
<del><r><delText>old</delText></r></del><ins><r><t>new</t></r></ins></p>
<tbl><tr><tc><p><r><t>left</t></r></p></tc><tc><p><r><t>right</t></r></p></tc></tr></tbl>
</body></document>"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_pdf(name, *pages):
    """A page is a text, or `None` for a picture."""
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(name) as file:
        for text in pages:
            figure = Figure()
            figure.figimage([[0, 1]]) if text is None else figure.text(0.1, 0.5, text)
            file.savefig(figure)


def rows(*arguments, **options):
    return [tuple(row.values()) for row in documents(*arguments, **options).to_arrow().to_pylist()]


def lengths(texts):
    return [len(text) for text in texts]


@pytest.mark.parametrize("body", ["document.xml", "document2.xml"])
def test_each_format_gives_its_words(body):
    write_pdf("a.pdf", "One\ntwo", "Café")
    with zipfile.ZipFile("b.docx", "w") as archive:
        archive.writestr(f"word/{body}", WORD)
        archive.writestr(
            "word/footnotes.xml", "<footnotes><p><r><t>A note.</t></r></p></footnotes>"
        )
    html = "<meta charset=cp1252><title>T</title><script>no()</script><p>C<b>af</b>é &amp;\n tea"
    Path("c.HTML").write_text(html + "<p>a<br>b<table><tr><td>c<td>d</table>", "cp1252")
    Path("d.md").write_bytes("# Café\r\ntea".encode("utf-16"))
    Path("e.txt").touch()
    Path("f.png").touch()
    assert rows(".") == [
        ("./a.pdf", 1, 0, "One\ntwo"),
        ("./a.pdf", 2, 0, "Café"),
        ("./b.docx", None, 0, "Café\tnew\n\nleft\n\nright\n\nA note."),
        ("./c.HTML", None, 0, "T\n\nCafé & tea\n\na\nb\n\nc d"),
        ("./d.md", None, 0, "# Café\ntea"),
        ("./e.txt", None, 0, ""),
    ]
    assert len(documents(".", chunk=1000)) == 6
    assert list(ferry.predict(lengths, documents(["d.md", "e.txt"]))) == [10, 0]


@pytest.mark.parametrize("name", ["letter.docx", "letter.pdf"])
def test_what_libreoffice_writes(name):
    pages = rows(Path(__file__).parents[1] / "samples/libreoffice" / name)
    words = [word for *_, text in pages for word in text.split()]
    assert " ".join(words) == "Café hours We open at nine. Monday closed Sunday ten"


@pytest.mark.parametrize("name", ["bad.pdf", "bad.docx", "bad.doc", "bad.txt", "bad.html"])
def test_a_damaged_file_or_a_scanned_page_is_one_failed_row(name):
    write_pdf("a.pdf", "One", None, "Three")
    Path(name).write_bytes("Café".encode("cp1252"))
    with pytest.warns(RuntimeWarning, match="2 of 4 rows failed"):
        found = ferry.predict_table(lengths, documents(".", chunk=9), max_errors=2).to_pydict()
    assert list(found) == ["path", "page", "start", "text", "output", "error"]
    assert found["page"] == [1, 2, 3, None] and found["output"] == [3, None, 5, None]
    assert "pictures and no text" in found["error"][1] and f"{name}' cannot" in found["error"][3]
    with pytest.raises(ValueError, match="pictures and no text"):
        ferry.predict(lengths, documents("."))


@pytest.mark.parametrize("seed", range(30))
def test_chunks_are_short_enough_and_lose_no_word(seed):
    draw = random.Random(seed)
    words = ["a", "word", "Stop.", "語。", "x" * 9, " ", "\n", "\n\n", "\t" * 30]
    text = " ".join(draw.choices(words, k=300)) if seed % 3 else PROSE[:20_000] + "y" * 500
    size = draw.randint(20, 300)
    overlap = draw.choice([0, draw.randint(0, size // 2)])
    spans, covered = list(chunks(text, size, overlap)), 0
    for start, end in spans:
        assert 0 < end - start <= size and start >= covered - overlap
        assert not text[covered:start].strip()
        if seed % 3:  # Its words are all shorter than half a chunk.
            assert text[end - 1 : end + 1].split() != [text[end - 1 : end + 1]] or end == len(text)
        covered = end
    assert not text[covered:].strip()


def test_a_chunk_knows_its_place_and_ends_with_a_paragraph_where_it_can():
    Path("a.txt").write_text(
        text := "".join(f"Part {n}. It is short.\n\n" for n in range(99)), "utf-8"
    )
    for _, _, start, piece in rows("a.txt", chunk=100, overlap=20):
        assert text[start:].startswith(piece) and piece.endswith("short.")


@pytest.mark.parametrize("text", [PROSE, " ".join(PROSE.split())], ids=["paragraphs", "one line"])
def test_after_an_edit_the_later_chunks_are_as_they_were(text):
    def pieces(text):
        return {text[start:end] for start, end in chunks(text, 1000)}

    places = range(0, 50_000, 2500)
    changed = [
        len(pieces(f"{text[:at]}{'New words. ' * 30}{text[at:]}") - pieces(text)) for at in places
    ]
    assert min(changed) >= 1 and sum(changed) / len(changed) < 4


def test_a_rerun_computes_only_the_chunks_that_changed(capsys):
    def run():
        data = documents("a.md", chunk=1000)
        return ferry.predict_table(
            lambda t: print(*lengths(t)) or lengths(t), data, out="o.parquet", resume=True
        )

    Path("a.md").write_text(PROSE, "utf-8")
    assert len(run()) > 60
    capsys.readouterr()
    Path("a.md").write_text("A new first sentence. " + PROSE, "utf-8")
    found = run().to_arrow().to_pydict()
    assert found["output"] == lengths(found["text"]) and len(capsys.readouterr().out.split()) < 10


def test_a_missing_extra_is_named_and_fails_no_row(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(ImportError, match=r"torchferry\[documents\]"):
        rows(["a.pdf"])


@pytest.mark.parametrize("options", [{"chunk": 0}, {"overlap": 1}, {"overlap": 6, "chunk": 10}])
def test_a_bad_option_fails_when_it_is_given(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        documents([], **options)
