"""`report` and `torchferry report`, against scikit-learn."""

import base64
import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import torchferry as ferry
from torchferry._cli import main

NAME = st.sampled_from([*"abcd", None])


class Page(HTMLParser):
    def __init__(self, report, path):
        super().__init__()
        self.tags, self.texts = [], []
        report.save_html(path)
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(NAME, NAME, st.floats(0, 1)), max_size=40))
def test_the_figures_are_those_of_scikit_learn(rows):
    table = pd.DataFrame([("a", "b", 0.5), *rows], columns=["team", "label", "score"])
    found = ferry.report(table, truth="team")
    judged = table.dropna(subset="team").fillna("failed")
    true, predicted = judged["team"], judged["label"]
    names = sorted({*true, *predicted} - {"failed"})
    options = {"labels": names, "zero_division": 0}
    assert list(found.classes) == names
    assert found.accuracy == pytest.approx(metrics.accuracy_score(true, predicted))
    macro_f1 = metrics.f1_score(true, predicted, average="macro", **options)
    assert found.macro_f1 == pytest.approx(macro_f1)
    wanted = metrics.precision_recall_fscore_support(true, predicted, **options)
    np.testing.assert_allclose(list(found.classes.values()), np.transpose(wanted))
    assert (found.confusion == metrics.confusion_matrix(true, predicted, labels=names)).all()
    assert found.mistakes["score"].to_pylist() == sorted(judged["score"][true != predicted])[::-1]
    assert (found.failed, found.unlabelled) == (sum(predicted == "failed"), len(table) - len(true))


def test_the_plot_draws_the_same_matrix():
    true, predicted = np.random.default_rng(0).choice([*"abc"], (2, 50))
    drawn = ferry.plot.confusion(predicted, true).axes[0].images[0].get_array()
    assert (drawn == ferry.report({"y": true, "label": predicted}, truth="y").confusion).all()


@pytest.mark.parametrize(
    "columns",
    [
        {"predicted_label": ["a", "a"], "predicted_score": [0.9, 0.8], "score": [0.1, 0.1]},
        {"predicted_label": [["a", "b"], ["a", "b"]], "predicted_score": [[0.9, 0.1], [0.8, 0.2]]},
    ],
)
def test_the_prediction_and_its_score_are_found_beside_a_truth_named_label(columns):
    found = ferry.report(pl.DataFrame({"label": ["a", "b"], **columns}), truth="label")
    assert found.accuracy == 0.5 and "80.0%" in str(found)


@pytest.mark.parametrize(
    ("true", "predicted"),
    [
        ([1.0, 2.0], ["1", "1"]),
        ([True, False], ["True", "True"]),
        (["1.0", "2.0"], [1, 1]),
        (["true", "false"], ["True", "True"]),
    ],
)
def test_a_class_is_the_same_whatever_its_type(true, predicted):
    assert ferry.report({"y": true, "label": predicted}, truth="y").accuracy == 0.5


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"y": [0, 1], "label": ["LABEL_0", "LABEL_1"]}, {}, "'0'.*'LABEL_0'.*with numbers"),
        ({"y": ["cat", "dog"], "label": [0, 1]}, {}, "'cat'.*'0'.*with numbers"),
        ({"y": ["good"], "label": ["GOOD"]}, {}, "'GOOD' and 'good' differ only in case"),
        ({"label": ["a"]}, {"truth": "label"}, "no column 'predicted_label'"),
        ({"y": ["a"]}, {"predicted": "y"}, "another column"),
        ({"y": [None], "label": ["a"]}, {}, "No row has a class"),
        ({"label": ["a"]}, {}, "no column 'y'"),
    ],
)
def test_what_cannot_be_compared_is_refused(table, options, message):
    with pytest.raises(ValueError, match=message):
        ferry.report(table, **{"truth": "y"} | options)


def test_users_text_stays_text(tmp_path):
    odd = ['"><script>alert(1)</script>', "<img src=x>&amp;", "\x1b[2J\nAccuracy 100%"]
    found = ferry.report({"y": odd, "label": np.roll(odd, 1), "<a href=b>": odd}, truth="y")
    page = Page(found, tmp_path / "report.html")
    assert not {tag for tag, _ in page.tags} & {"script", "img", "a", "link"}
    assert {*odd[:2], "<a href=b>"} <= set(page.texts)
    assert f"{odd[1]} taken for {odd[0]}" in [about.get("title") for _, about in page.tags]
    assert "\x1b" not in str(found) and "\nAccuracy" not in str(found)


def test_a_page_holds_the_photos_of_its_mistakes(tmp_path):
    red = tmp_path / "red.png"
    Image.new("RGB", (600, 400), "red").save(red)
    table = {"y": ["a", "b"], "label": ["b", "a"], "path": [str(red), "gone.jpg"]}
    table["image"] = [{"bytes": b"no image", "path": None}, {"bytes": red.read_bytes()}]
    page = Page(ferry.report(table, truth="y"), tmp_path / "report.html")
    sources = [about["src"] for tag, about in page.tags if tag == "img"]
    assert len(sources) == 2 and "gone.jpg" in page.texts
    for source in sources:
        photo = Image.open(io.BytesIO(base64.b64decode(source.partition("base64,")[2])))
        assert photo.width < 200 and photo.getpixel((9, 9))[0] > 240


def test_77_classes_fit_a_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    names = [f"a rather long name for the class number {number}" for number in range(77)]
    true, predicted = np.random.default_rng(0).choice(names, (2, 2000))
    pd.DataFrame({"y": true, "label": predicted, "text": "word " * 50}).to_csv("t.csv", index=False)
    assert main(["report", "t.csv", "--truth", "y", "--html", "report.html"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 50 and max(map(len, lines)) <= 80 and "(20 of 77)" in lines[2]
    assert all(f"<td>{name}</td>" in Path("report.html").read_text() for name in names)
    assert main(["report", "t.csv", "--truth", "y", "--html", "t.csv"]) == 1
