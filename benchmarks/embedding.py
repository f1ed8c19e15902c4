"""all-MiniLM-L6-v2 on real paragraphs, tokenizing included, against sentence-transformers."""

import random
from pydoc_data.topics import topics

import torch
from harness import OURS, race, report
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer

import torchferry as ferry

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def paragraphs(count=400):
    """From Python's language reference, which every installation has."""
    found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    return random.Random(0).sample(sorted(part for part in found if len(part) > 40), count)


def embed(model, inputs):
    hidden, mask = model(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
    return torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))


def main():
    texts, theirs = paragraphs(), SentenceTransformer(NAME, device="cpu")
    model, tokenizer = AutoModel.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)

    task = ferry.tasks.Embed(NAME, long="cut")  # As the peers do.

    def tokenize(batch):
        return tokenizer(batch, padding=True, truncation=True, max_length=256, return_tensors="pt")

    @torch.inference_mode()
    def by_budget(tokens=1024):
        lengths = [len(ids) for ids in tokenizer(texts, truncation=True, max_length=256).input_ids]
        order = sorted(range(len(texts)), key=lengths.__getitem__, reverse=True)
        result = torch.empty(len(texts), 384)
        while order:
            size = tokens // lengths[order[0]]
            rows, order = order[:size], order[size:]
            result[rows] = embed(model, tokenize([texts[row] for row in rows]))
        return result.numpy()

    rivals = {
        OURS: lambda: ferry.predict(task, texts),
        "torchferry, own call": lambda: ferry.predict(model, texts, prepare=tokenize, call=embed),
        "SentenceTransformer.encode": lambda: theirs.encode(texts),
        "SentenceTransformer.encode, batches of 8": lambda: theirs.encode(texts, batch_size=8),
        "hand loop, sorted, 1,024 tokens": by_budget,
    }
    report("Embedding 400 paragraphs", race(rivals, rounds=3), {"SentenceTransformer.encode": 0.67})


if __name__ == "__main__":
    main()
