"""Train a GAN on digits, with averaged generator weights. Stop it at any time and run it again."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import torchferry as ferry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=5000, help="the total, counting earlier runs")
parser.add_argument("--folder", type=Path, default="runs/gan")
args = parser.parse_args()

NOISE = 16


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, outputs),
    )


ferry.rng.seed(0)
generator, critic = nn.Sequential(network(NOISE, 64), nn.Sigmoid()), network(64, 1)
generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3, betas=(0.5, 0.999))
ema = ferry.callbacks.EMA(generator, decay=0.99)


def step(real):
    fake = generator(torch.randn(len(real), NOISE, device=real.device))

    def critic_loss():
        return F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()

    def generator_loss():
        return F.softplus(-critic(fake)).mean()

    return {
        "critic_loss": ferry.optimizer_step(critic_optimizer, critic_loss),
        "generator_loss": ferry.optimizer_step(generator_optimizer, generator_loss),
    }


recipe = ferry.Recipe(
    step,
    ferry.Batches(ferry.tensor(load_digits().data / 16), 64, shuffle=True),
    device="auto",
    parts={
        "generator": generator,
        "critic": critic,
        "generator_optimizer": generator_optimizer,
        "critic_optimizer": critic_optimizer,
    },
    callbacks=[ema, ferry.callbacks.Checkpoint(args.folder, every_steps=500)],
)
state = recipe.run(steps=args.steps)

samples = ferry.predict(ema.module, torch.randn(32, NOISE))
figure = ferry.plot.batch(samples.reshape(-1, 8, 8), items=32, cols=8, figsize=(8, 4))
figure.savefig(args.folder / "samples.png")
plt.close(figure)
print(f"Trained to step {state.steps_done}. Saved {args.folder / 'samples.png'}")
