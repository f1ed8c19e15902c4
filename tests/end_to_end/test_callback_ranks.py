"""Callbacks under torchrun. The ranks run this same file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchmetrics
from jobs import At, columns
from resuming import crash
from torch import nn
from torch.nn.functional import cross_entropy

import torchferry as ferry
from torchferry import dist
from torchferry.callbacks import Call, Checkpoint, Log, Metrics, Schedule, Unfreeze


def fine_tune(folder, *extra, in_recipe=False, frozen=False):
    """13 rows in batches of 4, so that one of two ranks has none of the last."""
    torch.manual_seed(0)
    model, logged = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)), {}
    model[0].requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.5, momentum=0.5, weight_decay=0.1)
    metrics = {
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
        "rows": lambda output, target: len(target),
    }
    callbacks = [
        Schedule(lambda total: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)),
        Unfreeze(model[0], epoch=1, lr=0.1),
        Metrics(metrics),
        Call(lambda: {"main": 1} if dist.is_main() else None, every_steps=5),
        Log(lambda values, step: logged.setdefault(step, {}).update(values)),
        Checkpoint(folder, every_steps=1),
        *extra,
    ]
    if in_recipe:
        wrapped = dist.wrap(model)

        def step(batch):
            output = wrapped(batch[0])
            loss = ferry.optimizer_step(optimizer, lambda: cross_entropy(output, batch[1]))
            return {"loss": loss, "output": output, "target": batch[1]}

        parts, loader = {"model": wrapped, "optimizer": optimizer}, ferry.Batches(columns(13), 4)
        state = ferry.Recipe(step, loader, parts=parts, callbacks=callbacks).run(3)
    else:
        options = {"valid": columns(5), "metrics": metrics, "valid_every_steps": 3, "epochs": 3}
        options |= {"optimizer": optimizer, "batch_size": 4, "callbacks": callbacks}
        state = ferry.fit(model, columns(13), loss=cross_entropy, device="cpu", **options)
    history = [{k: v for k, v in row.items() if k != "main"} for row in state.history]
    return (model.state_dict(), history, state.evaluations), logged


def main(folder):
    for in_recipe in (True, False):
        whole, logged = fine_tune(folder / f"whole-{in_recipe}", in_recipe=in_recipe)
        for step in (3, 8):
            with pytest.raises(KeyError):
                fine_tune(folder / f"parts-{in_recipe}", At(step, crash), in_recipe=in_recipe)
        resumed, _ = fine_tune(folder / f"parts-{in_recipe}", in_recipe=in_recipe)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        first, second = dist.gather([{"weights": whole[0], "evaluations": whole[2]}])
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert [row["rows"] for row in whole[1]] == [13] * 3
        assert bool(logged) == dist.is_main()
    with pytest.raises(ValueError, match="trainable when it is wrapped"):
        fine_tune(folder / "frozen", in_recipe=True, frozen=True)
    with pytest.raises(KeyError):
        fine_tune(folder / "fewer", At(7, crash))
    if dist.is_main():
        torch.save((whole, logged), folder / "result.pt")


def test_two_ranks_agree_with_one_process_and_resume(tmp_path):
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, *launcher.split(), __file__, tmp_path],
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    alone = fine_tune(tmp_path / "alone")
    torch.testing.assert_close(torch.load(tmp_path / "result.pt"), alone, rtol=1e-5, atol=1e-6)
    with pytest.warns(RuntimeWarning, match="written by 2"):
        (_, history, evaluations), _ = fine_tune(tmp_path / "fewer")
    assert [row["rows"] for row in history] == [13] * 3
    torch.testing.assert_close(evaluations, alone[0][2], rtol=1e-5, atol=1e-6)


if __name__ == "__main__":
    dist.init(timeout=60)
    main(Path(sys.argv[1]))
