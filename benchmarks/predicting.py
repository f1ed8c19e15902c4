"""`predict`, with default arguments, against hand loops at every batch size and against peers."""

import lightning
import numpy as np
import poutyne
import skorch
import torch
from harness import OURS, fastest, race, report
from ignite.engine import Engine, Events
from networks import mlp, resnet
from peers import quiet_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchferry as ferry

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, dtype=np.float32)


def hand_loop(model, x, size):
    with torch.inference_mode():
        return torch.cat([model(part) for part in torch.from_numpy(x).split(size)]).numpy()


def against_hand_loops(title, model, x, sizes, *, rounds=7, peers=None, targets=None):
    model.eval()
    loops = {
        f"hand loop, {size} rows": lambda size=size: hand_loop(model, x, size) for size in sizes
    }
    rivals = {OURS: lambda: ferry.predict(model, x), **loops, **(peers or {})}
    times = race(rivals, rounds=rounds)
    report(title, times, {fastest(times, *loops): 1.15, **(targets or {})})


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


def other_models():
    images = floats(64, 3, 224, 224)
    against_hand_loops(
        "predict: ResNet-18, 64 images", resnet(18), images, (1, 2, 4, 8, 16, 64), rounds=5
    )
    wide, x = mlp(1024, 4096, 4096, 10), floats(4096, 1024)
    against_hand_loops("predict: MLP 1024-4096-4096-10", wide, x, (128, 512, 1024, 4096), rounds=3)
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
    other_models()
    reused_predictor()


if __name__ == "__main__":
    main()
