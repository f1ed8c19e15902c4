"""Each task on a trained model, against the library's own call."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import transformers as hf
from language_references import choice_shares, greedy_answer
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_models import assert_same_rows

import torchferry as ferry
from torchferry import tasks

pytestmark = pytest.mark.slow

TEXTS = ["Anna Schmidtke lost her card in Berlin.", "A joy!", "Où est mon argent ?"]
FILLER = "The film was shown in the town hall on a day in May. " * 42  # 546 tokens.


def test_classify():
    classify = tasks.Classify("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert_same_rows(ferry.predict_table(classify, TEXTS).to_pylist(), classify.owner(TEXTS))
    furious = "I loved it. " * 102 + "The rest was the worst rubbish that I have ever seen. " * 70
    assert classify.owner(furious, truncation=True)[0]["label"] == "POSITIVE"
    assert classify([furious])["label"] == ["NEGATIVE"]


def test_embed():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    *found, cats, stocks = tasks.Embed(name)(
        [*TEXTS, FILLER + "Cats purr.", FILLER + "Stocks fell."]
    )
    assert_same_rows(found, SentenceTransformer(name).encode(TEXTS))
    assert not np.allclose(cats, stocks, atol=1e-3)


def test_rerank():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where did Anna lose her card?"
    pairs = [(query, text) for text in (*TEXTS, FILLER, FILLER + TEXTS[0])]
    *found, without, with_answer = tasks.Rerank(name)(pairs)["score"]
    assert_same_rows(found, CrossEncoder(name).predict(pairs[:3]))
    assert with_answer > without + 3


def test_entities():
    name = "dslim/distilbert-NER"
    *found, late = tasks.Entities(name)([*TEXTS, FILLER + TEXTS[0]])
    assert_same_rows(found, hf.pipeline("ner", name, aggregation_strategy="first")(TEXTS))
    assert [entity["word"] for entity in late] == ["Anna Schmidtke", "Berlin"]


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_transcribe(tmp_path, caplog, monkeypatch):
    paths = [tmp_path / "0.wav", tmp_path / "1.wav"]
    for path, words in zip(paths, ["Good morning to you.", "Thank you very much."], strict=True):
        subprocess.run(["espeak-ng", "-v", "en-us", "-w", path, words], check=True)
    first, last = ferry.read.audio(paths)
    long = np.r_[first, np.zeros(30 * 16000, np.float32), last]
    transcribe = tasks.Transcribe("openai/whisper-tiny", language="en", num_beams=1)
    monkeypatch.setattr(hf.logging.get_logger(), "propagate", True)
    found = transcribe([*paths, long])
    assert not caplog.messages
    options = {"language": "en", "num_beams": 1}
    wanted = [transcribe.owner(sound, **options)["text"] for sound in (first, last)]
    wanted.append(transcribe.owner(long, return_timestamps=True, **options)["text"])
    assert found == {"text": wanted}
    assert "morning" in wanted[2] and "very much" in wanted[2]


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ""),
        ("google/flan-t5-small", ""),
        ("distilbert/distilgpt2", " "),
    ],
)
def test_language_models(name, space):
    prompt, choices = "Is this good or very bad? {text} Answer:", ["good", "very bad", "very good"]
    generate = tasks.Generate(name, prompt, max_new_tokens=5, dtype="float32")
    owner, prompts = generate.owner, [prompt.format(text=text) for text in TEXTS]
    wanted = [greedy_answer(owner, text, max_new_tokens=5)[0] for text in prompts]
    assert generate(TEXTS)["output"] == wanted

    shares = np.array([choice_shares(owner, p, [space + c for c in choices]) for p in prompts])
    wanted = {"label": [choices[best] for best in shares.argmax(1)], "score": shares.max(1)}
    assert_same_rows(tasks.Choose(owner, prompt, choices)(TEXTS), wanted)

    special = owner.tokenizer.eos_token
    counts = [row.count(generate._ends[0]) for row in generate._prepare(["a", f"a{special}b"])]
    assert counts[0] == counts[1]

    if "t5" in name:
        with pytest.raises(ValueError, match="no tokens for JSON"):
            tasks.Extract(owner, prompt, {"is_good": bool})
    else:
        answers = [json.dumps({"is_good": value}) + special for value in (True, False, None)]
        allowed = owner.tokenizer(answers)["input_ids"]
        wanted, _ = greedy_answer(owner, prompts[1], allowed=allowed, max_new_tokens=9)
        found = tasks.Extract(owner, prompt, {"is_good": bool})(TEXTS[1:2])
        assert found == {"is_good": [json.loads(wanted)["is_good"]]}
