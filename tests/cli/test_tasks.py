"""--task, on tiny random models in local folders."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import torchferry as ferry

hf = pytest.importorskip("transformers")
st = pytest.importorskip("sentence_transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d"]
TEXTS = ["a b", "c", "d a b"]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
CLASSIFY = "model in.csv out.parquet --task text-classification"
EMBED = "model in.csv out.parquet --task embed --inputs text"


def save(*parts):
    for part in parts:
        part.save_pretrained("model")


def save_bert(cls):
    tokenizer = hf.BertTokenizer(vocab={w: n for n, w in enumerate(WORDS)}, model_max_length=32)
    save(cls(hf.BertConfig(vocab_size=len(WORDS), initializer_range=1.0, **TINY)), tokenizer)


def result():
    return ferry.read.table("out.parquet").to_arrow().to_pydict()


def test_a_pipeline_gets_its_options(predict):
    save_bert(hf.BertForSequenceClassification)
    said = predict(f"{CLASSIFY} --inputs text --keep id --option function_to_apply=none")
    expected = hf.pipeline("text-classification", "model")(TEXTS, function_to_apply="none")
    assert said.startswith("Wrote") and list(result()) == ["id", "label", "score"]
    assert result()["score"] == pytest.approx([row["score"] for row in expected], abs=1e-4)


def test_two_columns_of_text_are_pairs(predict):
    save_bert(hf.BertForSequenceClassification)
    Path("in.csv").write_text("first,second\na b,c\n")
    predict(f"{CLASSIFY} --inputs first second")
    expected = hf.pipeline("text-classification", "model")({"text": "a b", "text_pair": "c"})
    assert result()["score"] == pytest.approx([expected["score"]], abs=1e-4)


def test_other_options_are_not_resumed(predict):
    save_bert(hf.BertForSequenceClassification)
    Path("in.csv").write_text("text\na\nb c\nd\n" + "a " * 600)
    assert "--traceback" in predict(f"{CLASSIFY} --batch-size 1", 1)
    assert "change in the option truncation. Pass --overwrite" in predict(
        f"{CLASSIFY} --option truncation=true", 1
    )
    assert "4 computed" in predict(f"{CLASSIFY} --option truncation=true --overwrite")


def test_embed(predict):
    save_bert(hf.BertModel)
    predict(f"{EMBED} --option normalize_embeddings=true 'prompt=d '")
    expected = st.SentenceTransformer("model").encode(TEXTS, normalize_embeddings=True, prompt="d ")
    np.testing.assert_allclose(result()["output"], expected, atol=1e-4)


def test_images(predict):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **TINY))
    save(model, hf.ViTImageProcessorPil(size={"height": 8, "width": 8}))
    Image.new("RGB", (20, 10), "red").save("a.png")
    predict("model . out.parquet --task image-classification --option top_k=1")
    [[found]], expected = result()["output"], hf.pipeline("image-classification", "model")("a.png")
    assert found == pytest.approx(expected[0])


def test_sound_is_read_at_the_rate_of_the_model(predict):
    sizes = {"conv_dim": [4], "conv_stride": [5], "conv_kernel": [10]}
    config = hf.Wav2Vec2Config(**sizes, num_conv_pos_embedding_groups=1, **TINY)
    save(hf.Wav2Vec2ForSequenceClassification(config), hf.Wav2Vec2FeatureExtractor(1, 8000))
    soundfile.write("a.wav", np.sin(np.arange(2000)), 16000)
    command = "model a.wav out.parquet --task audio-classification"
    assert "with --sample-rate 8000." in predict(f"{command} --sample-rate 16000", 1)
    predict(command)
    wave = ferry.read.audio("a.wav", sample_rate=8000)[0]
    assert result()["output"][0][0] == pytest.approx(
        hf.pipeline("audio-classification", "model")(wave)[0]
    )


def test_an_unknown_task_lists_the_known(predict):
    said = predict("model in.csv out.csv --task sentiment --inputs text", 1)
    assert "embed" in said and "text-classification" in said


@pytest.mark.parametrize(
    ("command", "file", "content"),
    [
        *(
            (command, "config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
            for command in (f"{CLASSIFY} --inputs text", EMBED)
        ),
        (EMBED, "modules.json", [{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]),
    ],
)
def test_code_that_comes_with_a_model_never_runs(predict, command, file, content):
    save_bert(hf.BertModel)
    Path("model/own.py").write_text("open('ran', 'w').close()\nclass Own: ...")
    Path("model", file).write_text(json.dumps(content))
    assert "--task never runs" in predict(command, 1)
    assert not Path("ran").exists()
