"""Tiny random Hugging Face models, with tokenizers or processors, and a task of each kind."""

import functools
import json
import string
from types import SimpleNamespace

import numpy as np
import sentence_transformers
import tokenizers
import torch
import transformers as hf
from PIL import Image

from torchferry import tasks

WINDOW = 32
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, "##x"]
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
SIZES |= {"num_hidden_layers": 2, "initializer_range": 0.5}
CHAT = (
    "{% for turn in messages %}<s>{{ turn.role }}:{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>bot:{% endif %}"
)
TOKENS = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SIZES | TOKENS | {"num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "llama": lambda: hf.LlamaConfig(**DECODER),
    "gpt2": lambda: hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, initializer_range=0.5, **TOKENS),
    "short sliding window": lambda: hf.MistralConfig(sliding_window=8, **DECODER),
    "long sliding window": lambda: hf.MistralConfig(sliding_window=512, **DECODER),
    "rescaled positions": lambda: hf.Phi3Config(
        original_max_position_embeddings=76,
        rope_parameters={"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [4] * 4},
        **DECODER,
    ),
    "offset positions": lambda: hf.RobertaConfig(is_decoder=True, **SIZES, **TOKENS),
    "alibi": lambda: hf.BloomConfig(hidden_size=16, n_layer=1, initializer_range=0.5, **TOKENS),
    "recurrent": lambda: hf.MambaConfig(hidden_size=16, num_hidden_layers=1, **TOKENS),
    "t5": lambda: hf.T5Config(
        d_model=16, d_ff=16, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0, **TOKENS
    ),
}
NLI = {0: "contradiction", 1: "neutral", 2: "entailment"}


def text(words, seed=0):
    """A text of this many tokens."""
    return " ".join(np.random.default_rng(seed).choice(list(string.ascii_lowercase), words))


def word_tokenizer(**options):
    vocab = {word: number for number, word in enumerate(WORDS)}
    return hf.BertTokenizer(vocab=vocab, **{"model_max_length": WINDOW} | options)


def byte_tokenizer(template=CHAT):
    symbols = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": None}
    vocab = {symbol: number for number, symbol in enumerate(symbols)}
    return hf.GPT2Tokenizer(vocab=vocab, merges=[], chat_template=template, **special)


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def bert(folder, cls=hf.BertForSequenceClassification, **config):
    torch.manual_seed(0)
    config = hf.BertConfig(vocab_size=len(WORDS), max_position_embeddings=WINDOW, **SIZES, **config)
    return save(folder, cls(config), word_tokenizer())


def nli(folder):
    return bert(folder, id2label=NLI, label2id={label: number for number, label in NLI.items()})


def tagger(folder):
    return bert(folder, hf.BertForTokenClassification, id2label={0: "B-A", 1: "B-B"})


def language_model(family="llama", template=CHAT):
    torch.manual_seed(0)
    config = FAMILIES[family]()
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    tokenizer = byte_tokenizer(None if config.is_encoder_decoder else template)
    return SimpleNamespace(model=auto.from_config(config).eval(), tokenizer=tokenizer)


def chat(folder, family="llama"):
    return save(folder, *vars(language_model(family)).values())


def vit(folder):
    torch.manual_seed(0)
    config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=4, **SIZES)
    processor = hf.ViTImageProcessorPil(size={"height": 8, "width": 8})
    return save(folder, hf.ViTForImageClassification(config), processor)


def clip(folder):
    torch.manual_seed(0)
    words = SIZES | {"vocab_size": len(WORDS), "bos_token_id": 2, "eos_token_id": 3}
    pixels = SIZES | {"image_size": 8, "patch_size": 4}
    config = hf.CLIPConfig(text_config=words, vision_config=pixels, projection_dim=8)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    tokenizer = word_tokenizer(model_input_names=["input_ids", "attention_mask"])
    return save(folder, hf.CLIPModel(config), hf.CLIPProcessor(images, tokenizer))


def wav2vec2(folder, cls=hf.Wav2Vec2ForSequenceClassification):
    """It hears 100 samples a second."""
    torch.manual_seed(0)
    convolutions = {"conv_dim": [4], "conv_stride": [10], "conv_kernel": [10]}
    config = hf.Wav2Vec2Config(**convolutions, num_conv_pos_embedding_groups=1, **SIZES)
    parts = [cls(config), hf.Wav2Vec2FeatureExtractor(1, 100)]
    save(folder, *parts)
    if cls is hf.Wav2Vec2ForCTC:
        letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
        (folder / "vocab.json").write_text(json.dumps({c: n for n, c in enumerate(letters)}))
        save(folder, hf.Wav2Vec2CTCTokenizer(folder / "vocab.json"))
    return str(folder)


def photo(seed, size=(12, 9)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def sound(seconds, seed=0):
    return np.random.default_rng(seed).uniform(-0.5, 0.5, int(100 * seconds)).astype(np.float32)


def normalizing_encoder(folder):
    modules = sentence_transformers.sentence_transformer.modules
    network = modules.Transformer(bert(folder, hf.BertModel))
    layers = [network, modules.Pooling(SIZES["hidden_size"]), modules.Normalize()]
    sentence_transformers.SentenceTransformer(modules=layers).save(
        str(folder), create_model_card=False
    )
    return str(folder)


TEXTS = [text(words, words) for words in (3, 80, 1, 7, 7, 30, 12)]
FIELDS = {"kind": ["a", "b"], "is_new": bool}
_speech = functools.partial(wav2vec2, cls=hf.Wav2Vec2ForCTC)
JOBS = {
    "Classify": (lambda folder: tasks.Classify(bert(folder)), TEXTS),
    "Embed": (lambda folder: tasks.Embed(normalizing_encoder(folder)), TEXTS),
    "Rerank": (lambda f: tasks.Rerank(bert(f, num_labels=1)), [["a b", row] for row in TEXTS]),
    "Entities": (lambda folder: tasks.Entities(tagger(folder)), TEXTS),
    "Transcribe": (lambda f: tasks.Transcribe(_speech(f)), [sound(s, s) for s in (2, 40, 1, 2)]),
    "Generate": (lambda f: tasks.Generate(chat(f), max_new_tokens=6, temperature=1), TEXTS),
    "Choose": (lambda folder: tasks.Choose(chat(folder), None, ["a", "b", "ab"]), TEXTS),
    "Extract": (lambda folder: tasks.Extract(chat(folder), None, FIELDS), TEXTS[2:]),
}
"""For each task, a function that makes one in a folder, and its rows. One row is long."""


def assert_same_rows(found, wanted):
    """Compare trees of plain values, whose floats may differ by rounding."""
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list | tuple | np.ndarray):
        assert len(found) == len(wanted)
        for ours, theirs in zip(found, wanted, strict=True):
            assert_same_rows(ours, theirs)
    elif isinstance(wanted, float | np.floating):
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=1e-4)
    else:
        assert found == wanted
