"""`Embed`, `Choose` and `Generate` on a GPU, against sentence-transformers and the pipeline."""

import argparse
import sys
from functools import partial

import embedding
import prompts
import torch
from harness import OURS, race, report
from sentence_transformers import SentenceTransformer

import torchferry as ferry

DEVICE = ferry.default_device()
ROUNDS = 3
PIPELINE_SIZES = (64, 256)


def time_embed(name):
    texts = [f"{number}. {text}" for number in range(20) for text in embedding.paragraphs(1000)]
    task, theirs = ferry.tasks.Embed(name), SentenceTransformer(name, device=str(DEVICE))
    tokens = theirs.tokenizer(texts, verbose=False)["input_ids"]
    # The peer cuts longer ones, where we read them whole.
    texts = [t for t, ids in zip(texts, tokens, strict=True) if len(ids) <= theirs.max_seq_length]
    rivals = {OURS: partial(ferry.predict, task, texts, device=DEVICE, progress=False)}
    for size in (32, 256):
        rivals[f"encode, batches of {size}"] = partial(theirs.encode, texts, batch_size=size)
    report(f"Embed: {len(texts):,} paragraphs", race(rivals, rounds=ROUNDS))


def time_language_model(name):
    texts = prompts.short_texts(1000)
    pipe = prompts.load_pipeline(name, "bfloat16", DEVICE)
    prompts.time_choose(pipe, None, texts, ROUNDS, PIPELINE_SIZES)
    # In bfloat16, rounding would soon part the rivals' answers, which must agree.
    pipe = prompts.load_pipeline(name, "float32", DEVICE)
    prompts.time_generate(pipe, None, texts[:256], ROUNDS, prompts.SUM_UP, None, None, (256,))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default=embedding.NAME, help="a name or a folder")
    parser.add_argument("--language-model", default=prompts.NAME, help="a name or a folder")
    args = parser.parse_args()
    if DEVICE.type == "cpu":
        sys.exit("These benchmarks need an accelerator, and a build of torch for it.")
    time_embed(args.encoder)
    time_language_model(args.language_model)


if __name__ == "__main__":
    main()
