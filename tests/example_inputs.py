"""Tiny random models for the examples. Those that write a table get files too, one row bad."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch
import transformers as hf
from PIL import Image

MODEL = "runs/model"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d", "##a"]
TEXTS = ["a b c d a", "b", None, "NA", 'c, "da"\nd', "d c ba " * 30, "b b c"]
IDS = [f"{number:03}" for number in range(len(TEXTS))]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def save(model, *processors):
    for part in (model, *processors):
        part.save_pretrained(MODEL)
    return f"--model={MODEL}"


def photos():
    Path("runs/photos").mkdir(parents=True)
    for number, colour in enumerate(["red", "lime", "blue", "white"]):
        Image.new("RGB", (60, 40 + 9 * number), colour).save(f"runs/photos/{colour}.jpg")
    Path("runs/photos/damaged.jpg").write_bytes(b"not a photo")
    config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=9, initializer_range=1.0, **TINY)
    processor = hf.ViTImageProcessorPil(size={"height": 8, "width": 8})
    return ["runs/photos", save(hf.ViTForImageClassification(config), processor)]


def texts(cls, labels):
    Path("runs").mkdir()
    pd.DataFrame({"id": IDS, "body": TEXTS}).to_csv("runs/texts.csv", index=False)
    sizes = {"vocab_size": len(WORDS), "max_position_embeddings": 32, **TINY}
    config = hf.BertConfig(id2label=dict(enumerate(labels)), initializer_range=1.0, **sizes)
    vocab = {word: number for number, word in enumerate(WORDS)}
    tokenizer = hf.BertTokenizer(vocab=vocab, model_max_length=32)
    return ["runs/texts.csv", "--column=body", save(cls(config), tokenizer)]


def recordings():
    Path("runs/recordings").mkdir(parents=True)
    for name, samples in [("long.wav", 900), ("short.flac", 200), ("usual.wav", 500)]:
        soundfile.write(f"runs/recordings/{name}", np.asarray(torch.rand(samples) - 0.5), 8000)
    Path("runs/recordings/damaged.wav").write_bytes(b"not a recording")
    vocab = {token: number for number, token in enumerate(["<pad>", "<unk>", "|", *"abcde"])}
    Path("runs/vocab.json").write_text(json.dumps(vocab))
    sizes = {"conv_dim": [4], "conv_stride": [5], "conv_kernel": [10], "vocab_size": len(vocab)}
    config = hf.Wav2Vec2Config(num_conv_pos_embedding_groups=1, **sizes, **TINY)
    extractor = hf.Wav2Vec2FeatureExtractor(sampling_rate=8000)
    tokenizer = hf.Wav2Vec2CTCTokenizer("runs/vocab.json")
    return ["runs/recordings", save(hf.Wav2Vec2ForCTC(config), extractor, tokenizer)]


def causal_model():
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    return [save(hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=1)), tokenizer)]


WRITERS = {
    "lora.py": causal_model,
    "label_photos.py": photos,
    "review_sentiment.py": lambda: texts(hf.BertForSequenceClassification, ["BAD", "GOOD"]),
    "find_entities.py": lambda: texts(hf.BertForTokenClassification, ["O", "B-PER", "B-LOC"]),
    "transcribe.py": recordings,
}


def write_inputs(example):
    """Write the example's files under runs/, and return its arguments."""
    torch.manual_seed(0)
    return WRITERS[example]()
