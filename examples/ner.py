"""Tag each token of each text with a named entity. Rows differ in length, so they are Ragged."""

import argparse

from transformers import AutoModelForTokenClassification, AutoTokenizer

import torchferry as ferry

SAMPLES = [
    "The ferry leaves Dover at nine and reaches Calais before noon.",
    "It rained.",
    "Ada Lovelace wrote the first published program in London, for a machine never finished.",
    "UNESCO has its headquarters in Paris.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("texts", nargs="*", default=SAMPLES)
parser.add_argument("--model", default="dslim/distilbert-NER")
parser.add_argument("--batch-size", type=int)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForTokenClassification.from_pretrained(args.model)


def tokenize(texts):
    return tokenizer(texts, padding=True, truncation=True, return_special_tokens_mask=True)


def tag(special_tokens_mask, **tokens):
    tags = model(**tokens).logits.argmax(-1)
    keep = special_tokens_mask == 0  # Padding counts as special, like [CLS] and [SEP].
    return {
        "ids": ferry.Ragged.from_padded(tokens["input_ids"], keep),
        "tags": ferry.Ragged.from_padded(tags, keep),
    }


result = ferry.predict(tag, args.texts, prepare=tokenize, batch_size=args.batch_size, device="auto")

for ids, tags in zip(result["ids"], result["tags"], strict=True):
    pieces = tokenizer.convert_ids_to_tokens(ids)
    names = [model.config.id2label[number] for number in tags]
    print(*(p if name == "O" else f"{p}/{name}" for p, name in zip(pieces, names, strict=True)))
