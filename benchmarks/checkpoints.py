"""distilgpt2 with LoRA and early stopping: trainable-only checkpoints against full ones."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from harness import OURS, report, verdict
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import torchferry as ferry
from torchferry.callbacks import Checkpoint, EarlyStopping

FULL = "a full checkpoint"
COPYING = "the same, with a best copy of every weight"
EPOCHS = 7


class Timed(Checkpoint):
    """Times the step files, each of which holds `EarlyStopping`'s copy after the first epoch."""

    def __init__(self, folder, trainable_only):
        super().__init__(folder, every_steps=1, best="valid_loss", trainable_only=trainable_only)
        self.seconds = []

    def on_batch_end(self, state):
        start = time.perf_counter()
        super().on_batch_end(state)
        if state.epoch:
            self.seconds.append(time.perf_counter() - start)


class Copying(Timed):
    """The file that an `EarlyStopping` would make if it copied frozen and tied weights too."""

    def __init__(self, folder, model):
        super().__init__(folder, False)
        self.weights = {name: weight.clone() for name, weight in model.state_dict().items()}

    def _write(self, state, name, **extra):
        super()._write(state, name, copy=self.weights, **extra)


def build():
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)).train()


def compare(folder):
    ferry.rng.seed(0)
    model, ids = build(), torch.randint(50000, (2, 16))
    data = {"input_ids": ids, "labels": ids}
    rivals = {OURS: Timed(folder / "small", True), FULL: Timed(folder / "full", False)}
    rivals[COPYING] = Copying(folder / "copying", model)
    ferry.fit(
        model,
        data,
        loss="model",
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3),
        epochs=1 + EPOCHS,
        valid=data,
        device="cpu",
        callbacks=[EarlyStopping(patience=EPOCHS + 1), *rivals.values()],
        progress=False,
    )
    loaded = [ferry.load_weights(build(), rival.folder).state_dict() for rival in rivals.values()]
    torch.testing.assert_close(loaded[:-1], loaded[1:], rtol=0, atol=0)

    times = {name: statistics.median(rival.seconds) for name, rival in rivals.items()}
    report("Saving distilgpt2 with LoRA", times, {FULL: 0.1, COPYING: 0.1})
    print("\n| | largest file | target |\n|---|---|---|")
    for name, rival in rivals.items():
        megabytes = max(path.stat().st_size for path in rival.folder.glob("*.pt")) / 1e6
        print(f"| {name} | {megabytes:.3g} MB | {verdict(megabytes, 5) if name == OURS else ''} |")


def main():
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder))


if __name__ == "__main__":
    main()
