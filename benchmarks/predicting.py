"""`predict`, with default arguments, against hand loops at every batch size and against peers."""

from functools import partial

import lightning
import numpy as np
import poutyne
import skorch
import torch
from embedding import paragraphs
from harness import OURS, fastest, race, report
from ignite.engine import Engine, Events
from networks import Logits, mlp, resnet
from peers import quiet_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

import torchferry as ferry

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, dtype=np.float32)


def hand_loop(model, x, size):
    with torch.inference_mode():
        return torch.cat([model(part) for part in torch.from_numpy(x).split(size)]).numpy()


def against_hand_loops(title, model, x, sizes, *, rounds=7, target=1.15):
    model.eval()
    loops = {
        f"hand loop, {size} rows": lambda size=size: hand_loop(model, x, size) for size in sizes
    }
    rivals = {OURS: lambda: ferry.predict(model, x), **loops}
    times = race(rivals, rounds=rounds)
    report(title, times, {fastest(times, *loops): target})


class Lit(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def predict_step(self, batch):
        return self.model(batch[0])


def peers_at(size, model, x):
    loader = DataLoader(TensorDataset(torch.from_numpy(x)), size)
    net = skorch.NeuralNetRegressor(model, batch_size=size).initialize()
    trainer = quiet_trainer()

    def with_ignite():
        engine, parts = Engine(lambda engine, batch: model(batch[0])), []
        engine.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: parts.append(engine.state.output)
        )
        with torch.inference_mode():
            engine.run(loader)
        return torch.cat(parts).numpy()

    return {
        f"poutyne, {size} rows": lambda: poutyne.Model(model, None, None).predict(
            x, batch_size=size, verbose=False
        ),
        f"ignite, {size} rows": with_ignite,
        f"Lightning, {size} rows": lambda: torch.cat(trainer.predict(Lit(model), loader)).numpy(),
        f"skorch, {size} rows": lambda: net.predict(x),
    }


def small_mlp():
    model, x = mlp().eval(), floats(200_000, 32)
    sizes = (256, 1024, 2048, 4096, 8192, 16384, 200_000)
    against_hand_loops("predict: MLP 32-128-128-10, 200,000 rows", model, x, sizes, rounds=15)
    times = race({OURS: lambda: ferry.predict(model, x), **peers_at(256, model, x)}, rounds=3)
    report("predict: the same against other libraries", times, {"poutyne, 256 rows": 0.25})
    many = np.tile(x, (10, 1))
    times = race(
        {
            OURS: lambda: ferry.predict(model, many)[: len(x)],
            "a tenth of the rows": lambda: ferry.predict(model, x),
        },
        rounds=5,
    )
    report("predict: ten times the rows", times)


def large_models():
    images = floats(96, 3, 224, 224)
    vit = Logits(AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"))
    wide, x = mlp(1024, 4096, 4096, 10), floats(4096, 1024)
    for title, model, rows, sizes in [
        ("ResNet-18, 96 images", resnet(18), images, (1, 2, 4, 8, 16)),
        ("ResNet-50, 48 images", resnet(50), images[:48], (1, 2, 4, 8)),
        ("ViT-B/16, 32 images", vit, images[:32], (1, 4, 8)),
        ("MLP 1024-4096-4096-10", wide, x, (128, 512, 1024, 4096)),
    ]:
        against_hand_loops(f"predict: {title}", model, rows, sizes, rounds=5, target=1.1)


def generation():
    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    prompts = [" ".join(text.split()[: 4 + row % 12]) for row, text in enumerate(paragraphs(192))]
    tokenize = partial(tokenizer, padding=True, return_tensors="pt")

    def continuation(model, inputs, tokens=24):
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(**inputs, **lengths, pad_token_id=tokenizer.pad_token_id)[:, -tokens:]

    @torch.inference_mode()
    def loop(size):
        batches = (prompts[start : start + size] for start in range(0, len(prompts), size))
        return torch.cat([continuation(model, tokenize(batch)) for batch in batches]).numpy()

    loops = {f"hand loop, {size} rows": partial(loop, size) for size in (32, 64, 192)}
    ours = partial(ferry.predict, model, prompts, prepare=tokenize, call=continuation)
    times = race({OURS: ours, **loops}, rounds=5)
    report("predict: distilgpt2 adds 24 tokens to 192 prompts", times, {fastest(times): 1.1})


def small_models():
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU()]
    convnet = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    small = floats(2048, 3, 32, 32)
    against_hand_loops(
        "predict: small CNN, 32 px", convnet, small, (8, 16, 32, 64, 256, 1024), rounds=15
    )
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    encoder, tokens = nn.TransformerEncoder(layer, 4), floats(256, 64, 256)
    against_hand_loops(
        "predict: transformer, 64 tokens", encoder, tokens, (2, 8, 16, 32, 128), rounds=5
    )


def reused_predictor():
    model, x = mlp().eval(), floats(8, 32)
    predictor, tensor = ferry.Predictor(model), torch.from_numpy(x)
    rivals = {OURS: lambda: predictor(x), "bare model call": lambda: model(tensor)}
    with torch.no_grad():
        times = race(rivals, rounds=21, calls=500)
    report("A reused Predictor on 8 rows", times, {"bare model call": 2})


def main():
    small_mlp()
    small_models()
    large_models()
    generation()
    reused_predictor()


if __name__ == "__main__":
    main()
