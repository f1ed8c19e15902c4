"""Hugging Face models by the command: tiny random ones in local folders."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers as st
import soundfile
import tiny_models as tiny
import torch
import transformers as hf
from tiny_models import assert_same_rows

import torchferry as ferry
from torchferry import tasks
from torchferry._cli import main
from torchferry._cli.arguments import parse
from torchferry._cli.models import load_model
from torchferry.tasks import _loading

TEXTS = ["a b", "c", "d a b"]
MODEL = Path("model")
ON_TEXT = "model in.csv out.parquet --inputs text --keep"
CLASSIFY = f"{ON_TEXT} --task text-classification"
EMBED = f"{ON_TEXT} --task embed"


def result():
    return ferry.read.table("out.parquet").to_arrow().to_pydict()


def test_a_classifier_gets_its_options(predict):
    tiny.bert(MODEL)
    said = predict(f"{CLASSIFY} --keep id --option function_to_apply=none truncation=true")
    expected = hf.pipeline("text-classification", "model")(TEXTS, function_to_apply="none")
    assert said.startswith("Wrote") and said.count("\n") == 1
    assert list(result()) == ["id", "label", "score"]
    assert_same_rows(result()["score"], [row["score"] for row in expected])


def test_an_earlier_releases_encoder_keeps_its_saved_dtype(tmp_path, monkeypatch):
    """Its unfinished work is taken over only by the very same weights."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_loading, "cpu_has", lambda dtype: False)
    st.SentenceTransformer(tiny.bert("full", hf.BertModel)).to(torch.bfloat16).save("model")
    encode = load_model(parse(["predict", *EMBED.split()]), is_plain=True).model
    assert {weight.dtype for weight in encode.func.__self__.parameters()} == {torch.bfloat16}


def test_two_columns_of_text_are_pairs(predict):
    tiny.bert(MODEL)
    Path("in.csv").write_text("first,second\na b,c\n")
    predict("model in.csv out.parquet --task sentiment-analysis --inputs first second")
    expected = hf.pipeline("text-classification", "model")({"text": "a b", "text_pair": "c"})
    assert_same_rows(result()["score"], [expected["score"]])


def test_long_rows_are_counted_and_other_options_are_another_job(predict):
    tiny.bert(MODEL)
    Path("in.csv").write_text("text\na\nb c\nd\n" + "a " * 600)
    assert predict(CLASSIFY).endswith(" s. 1 row took several windows.\n")
    assert "up to date" in predict(f"{ON_TEXT} --batch-size 2")
    assert "change in the option long. Pass --overwrite" in predict(f"{CLASSIFY} --long cut", 1)
    assert predict(f"{CLASSIFY} --long cut --overwrite").endswith(" s.\n")


@pytest.mark.parametrize(
    ("save", "flags", "make"),
    [
        (tiny.bert, "--top-k 2", lambda: tasks.Classify(MODEL, top_k=2)),
        (tiny.nli, "--choices a 'b c'", lambda: tasks.Classify(MODEL, labels=["a", "b c"])),
        (tiny.normalizing_encoder, "--prompt 'd '", lambda: tasks.Embed(MODEL, prompt="d ")),
        (tiny.tagger, "", lambda: tasks.Entities(MODEL)),
        (tiny.chat, "--option max_new_tokens=3", lambda: tasks.Generate(MODEL, max_new_tokens=3)),
        (
            lambda folder: tiny.chat(folder, "t5"),
            "--prompt '{text}?' --system Hi --choices a b",
            lambda: tasks.Choose(MODEL, "{text}?", ["a", "b"], system="Hi"),
        ),
        (
            tiny.chat,
            "--fields kind=a,b is_new=bool",
            lambda: tasks.Extract(MODEL, None, tiny.FIELDS),
        ),
    ],
)
def test_the_model_and_the_flags_give_the_task(predict, save, flags, make):
    save(MODEL)
    predict(f"{ON_TEXT} {flags}")
    assert_same_rows(result(), ferry.predict_table(make(), TEXTS).to_pydict())


def test_a_prompt_names_the_inputs(predict):
    tiny.chat(MODEL)
    said = predict("model in.csv out.parquet --prompt '{x} {y}: {id}' --option max_new_tokens=4")
    prompts = ["1 0.5: 007", "2 1.5: 008", "3 2.5: 009"]
    assert_same_rows(result(), {"text": TEXTS} | tasks.Generate(MODEL, max_new_tokens=4)(prompts))
    assert said.endswith("3 rows ran out of tokens.\n")
    assert "--prompt" in predict("model in.csv new.csv --inputs id text", 1)
    assert "no column 'z'" in predict("model in.csv new.csv --prompt '{z}'", 1)


def test_a_prompt_takes_the_text_of_documents_and_no_pictures(predict):
    tiny.chat(MODEL)
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("One fish.\nTwo, too.\n")
    predict("model notes out.parquet --chunk 12 --prompt '{text}?' --option max_new_tokens=4")
    wanted = tasks.Generate(MODEL, max_new_tokens=4)(["One fish.?", "Two, too.?"])
    assert result()["output"] == wanted["output"]
    tiny.photo(0).save("a.png")
    assert "holds no table" in predict("model a.png new.csv --prompt '{text}?'", 1)


def test_a_trial_is_printed_and_gone_on_from(predict, capsys):
    tiny.bert(MODEL)
    trial = ["predict", *shlex.split(f"{CLASSIFY} --keep '*' --limit 2")]
    assert main(trial) == 0
    printed = capsys.readouterr().out
    header, *rows = [line.split() for line in printed.splitlines()]
    assert header == list(result()) and [row[0] for row in rows] == result()["id"] == ["007", "008"]
    assert "2 reused, 1 computed" in predict(CLASSIFY)
    assert main(trial) == 0
    out, err = capsys.readouterr()
    assert out == printed and "Left out.parquet as it is" in err and len(result()["label"]) == 3


def test_a_trial_shortens_a_vector(predict, capsys):
    tiny.bert(MODEL, hf.BertModel)
    assert main(["predict", *shlex.split(f"{EMBED} --limit 1")]) == 0
    vector = result()["output"][0]
    shown = f"[{vector[0]:.6g}, {vector[1]:.6g}, {vector[2]:.6g}, ... {len(vector)} values]"
    assert shown in capsys.readouterr().out


def test_another_model_is_refused_by_its_weights(predict):
    tiny.bert(MODEL)
    predict(CLASSIFY)
    tiny.bert(MODEL, hf.BertModel)
    assert "the weights of model" in predict(EMBED, 1)


def test_embed_and_rerank(predict):
    tiny.bert(MODEL, hf.BertModel)
    assert "Pass --task" in predict(ON_TEXT, 1)
    predict(f"{EMBED} --option normalize_embeddings=true 'prompt=d '")
    expected = st.SentenceTransformer("model").encode(TEXTS, normalize_embeddings=True, prompt="d ")
    assert_same_rows(result()["output"], expected)
    tiny.bert(MODEL, num_labels=1)
    predict(f"{ON_TEXT} --inputs id --task rerank --overwrite")
    pairs = list(zip(TEXTS, ["007", "008", "009"], strict=True))
    assert_same_rows(result(), {"score": st.CrossEncoder("model").predict(pairs)})


@pytest.mark.slow
def test_the_libraries_reports_and_advice_are_not_shown(python):
    tiny.bert(MODEL, hf.BertForMaskedLM)  # Loaded to embed, it has a head too many and no pooler.
    Path("in.csv").write_text("text\n" + "a " * 600)
    run = python(f"-m torchferry predict {EMBED}")
    assert run.stdout == ""
    assert re.fullmatch(r"Wrote out.parquet: .* 1 row took several windows.\n", run.stderr)


def test_images_from_a_folder_or_a_column(predict):
    tiny.vit(MODEL)
    tiny.photo(0).save("a.png")
    expected = hf.pipeline("image-classification", "model")("a.png")[0]
    predict("model '*.png' out.parquet --task image-classification --option top_k=1 --keep")
    assert_same_rows(result(), {key: [value] for key, value in expected.items()})
    Path("in.csv").write_text("photo\na.png\n")
    predict("model in.csv out.parquet --overwrite")
    assert_same_rows(result(), {key: [value] for key, value in expected.items()})


def test_sound_is_read_at_the_rate_of_the_model(predict):
    tiny.wav2vec2(MODEL)
    soundfile.write("a.wav", np.sin(np.arange(16000) / 100), 16000)
    command = "model a.wav out.parquet --task audio-classification --keep"
    assert "with --sample-rate 100." in predict(f"{command} --sample-rate 16000", 1)
    predict(command)
    wave = ferry.read.audio("a.wav", sample_rate=100)[0]
    expected = hf.pipeline("audio-classification", "model")(wave)[0]
    assert_same_rows(result(), {key: [value] for key, value in expected.items()})


def test_another_task_is_the_pipelines_own_call(predict):
    tiny.bert(MODEL, hf.BertForMaskedLM)
    Path("in.csv").write_text("text\na [MASK]\n")
    predict(f"{ON_TEXT} --option top_k=2")
    assert_same_rows(result()["output"], [hf.pipeline("fill-mask", "model")("a [MASK]", top_k=2)])
    assert "Did you mean top_k?" in predict(f"{ON_TEXT} --option topk=2", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task sentiment", "There are embed, rerank, text-generation"),
        ("--option trunction=true", "Did you mean truncation?"),
        ("--prompt {text}", "no option 'prompt'"),
        ("--task ner", "is a model for text-classification"),
        ("--task zero-shot-classification", "--choices goes with"),
    ],
)
def test_mistakes(predict, flags, message):
    tiny.bert(MODEL)
    assert message in predict(f"{ON_TEXT} {flags}", 1)


@pytest.mark.parametrize(
    ("command", "file", "content"),
    [
        *(
            (command, "config.json", {"model_type": kind, "auto_map": {"AutoModel": "own.Own"}})
            for command in (CLASSIFY, EMBED)
            for kind in ("own", "bert")
        ),
        (EMBED, "modules.json", [{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]),
    ],
)
def test_code_that_comes_with_a_model_never_runs(predict, command, file, content):
    tiny.bert(MODEL, hf.BertModel)
    Path("model/own.py").write_text("open('ran', 'w').close()\nclass Own: ...")
    Path("model", file).write_text(json.dumps(content))
    assert "which a task never runs" in predict(command, 1)
    assert not Path("ran").exists()
