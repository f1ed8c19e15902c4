import copy
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import adapting
import jobs
import pytest
import torch
from adapting import adapt, assert_same_runs, build, thaw
from fitting import x, y
from schedulefree import AdamWScheduleFree
from torch import nn

from torchferry._train import frozen
from torchferry.callbacks import Checkpoint, EarlyStopping, Unfreeze

BACKBONE = ["0.0.weight", "0.0.bias", "0.1.weight", "0.1.bias"]
SAMPLE = Path(__file__).parents[1] / "samples/checkpoint-trainable-only-v1.pt"


def newest(folder):
    return torch.load(max(folder.glob("step-*")), weights_only=True)


def freeze(model):
    model[0].requires_grad_(False)


def nudge(model):
    model[0][0].weight.data[1, 2] += 0.5


@pytest.mark.parametrize("kind", [torch.optim.Adam, AdamWScheduleFree])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_file_has_no_copy_of_a_frozen_weight(tmp_path, kind, dtype):
    def run(folder, steps, **options):
        torch.manual_seed(0)
        first = nn.Linear(4, 300).requires_grad_(False)
        first.weight[0] = -0.0  # Averaging makes that 0.0.
        big, tied = nn.Linear(300, 300).requires_grad_(False), nn.Linear(300, 300, bias=False)
        tied.weight = big.weight
        model, data = nn.Sequential(first, big, tied, nn.Linear(300, 3)).to(dtype), (x.to(dtype), y)
        return adapt(folder, steps, model=model, kind=kind, data=data, valid=data, **options)

    run(tmp_path, 6)
    assert all(path.stat().st_size < 300 * 300 for path in tmp_path.glob("*.pt"))
    assert_same_runs(run(tmp_path, 8), run(tmp_path / "whole", 8, small=False))


def test_the_format_is_as_documented(tmp_path):
    model, _, _ = adapt(tmp_path, 6)
    saved, array = newest(tmp_path), model[0][0].weight.numpy()
    assert (saved["format"], saved["version"]) == ("torchferry trainable-only checkpoint", 1)
    assert list(saved["frozen"]["model"]) == BACKBONE
    assert list(saved["parts"]["model"]) == [k for k in model.state_dict() if k not in BACKBONE]
    sha = hashlib.sha256(str((array.shape, array.dtype.str)).encode() + array.tobytes())
    assert saved["frozen"]["model"]["0.0.weight"] == sha.hexdigest()[:16]

    adapt(tmp_path, 8, small=False)
    assert newest(tmp_path)["format"] == "torchferry checkpoint"
    assert "frozen" not in newest(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("at", [{}, {3: thaw, 4: freeze}, {7: thaw}, {3: nudge}])
@pytest.mark.parametrize("settings", ["111", "010", "101"])
def test_either_setting_resumes_either_file_whatever_was_changed(tmp_path, at, settings):
    for stop, small in zip((6, 9, 12), settings, strict=True):
        resumed = adapt(tmp_path, stop, small=small == "1", at=at)
    assert_same_runs(resumed, adapt(tmp_path / "whole", 12, small=False, at=at))


@pytest.mark.parametrize(
    "small, at", [(True, {3: nudge}), (True, {1: thaw, 3: freeze}), (False, {1: thaw, 3: freeze})]
)
def test_a_second_fit_of_the_same_model_keeps_what_the_first_changed(tmp_path, small, at):
    model, _, _ = adapt(tmp_path, 4, small=small, at=at)
    adapt(tmp_path, 8, model=model)
    assert_same_runs(adapt(tmp_path, 12), adapt(tmp_path / "whole", 12, at=at))


def test_what_unfreeze_holds_back_is_left_out_until_its_epoch(tmp_path):
    def run(folder, epochs):
        torch.manual_seed(0)
        model, saving = build().requires_grad_(), Checkpoint(folder, trainable_only=True)
        callbacks = [Unfreeze(model[0], epoch=2), EarlyStopping(patience=9), saving]
        adapting.fit(model, epochs=epochs, valid=(x, (y + 1) % 3), callbacks=callbacks)
        return model.state_dict()

    for epochs, names in [(1, BACKBONE), (2, BACKBONE), (3, []), (4, [])]:
        resumed = run(tmp_path, epochs)
        assert list(newest(tmp_path)["frozen"]["model"]) == names
    torch.testing.assert_close(resumed, run(tmp_path / "whole", 4), rtol=0, atol=0)


def other_backbone():
    model = build()
    nudge(model)
    return model


def test_frozen_weights_that_only_a_full_file_had_are_kept(tmp_path):
    adapt(tmp_path, 4, small=False, model=other_backbone())
    adapt(tmp_path, 6)
    assert list(newest(tmp_path)["frozen"]["model"]) == BACKBONE[1:]
    assert adapt(tmp_path, 8)[0][0][0].weight.equal(other_backbone()[0][0].weight)


@pytest.mark.parametrize("small", [True, False])
def test_other_frozen_weights_are_refused_before_anything_is_loaded(tmp_path, small):
    adapt(tmp_path, 4)
    model = other_backbone()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(
        ValueError, match=r"4.pt leaves out the frozen weight '0.0.weight' of model"
    ):
        adapt(tmp_path, 8, model=model, small=small)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def swap_rows(weight):
    weight.data[[3, 4]] = weight.data[[4, 3]]


CHANGES = {
    "one bit": lambda weight: weight.data.view(torch.int16)[50, 3:4].bitwise_xor_(1),
    "a late row": lambda weight: weight.data[390].zero_(),
    "the last entry": lambda weight: weight.data[-1, -1].add_(1),
    "signs": lambda weight: weight.data.neg_(),
    "rows": swap_rows,
    "transposed": lambda weight: setattr(weight, "data", weight.data.T),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_write_to_a_large_weight_is_noticed(change, offset, dtype):
    weight = torch.randn(160001, dtype=dtype)[offset : offset + 160000].view(400, 400)
    module = nn.ParameterList([weight]).requires_grad_(False)
    weights = frozen.FrozenWeights([module])
    weights.watch()
    fingerprint = weights.fingerprints()[id(module[0])]
    CHANGES[change](module[0])
    assert not weights.matches(module[0], fingerprint) and not weights.fingerprints()


def test_a_weight_is_hashed_once(tmp_path, monkeypatch):
    sizes, digest = [], frozen.digest

    def counted(data):
        sizes.append(getattr(data, "nbytes", 0))
        return digest(data)

    monkeypatch.setattr(frozen, "digest", counted)
    model, _, _ = adapt(tmp_path, 12, model=build(1000))
    assert sizes.count(model[0][0].weight.nbytes) == 1


@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")  # From torch 2.14 on.
def test_sparse_lazy_and_unoptimized_weights_are_saved(tmp_path):
    def run(folder, steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(3))
        model.sparse = nn.Parameter(torch.eye(2).to_sparse(), requires_grad=False)
        saving = Checkpoint(folder, trainable_only=True)
        optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
        adapting.fit(model, optimizer=optimizer, epochs=steps, callbacks=[saving])

    run(tmp_path, 1)
    run(tmp_path, 2)
    assert newest(tmp_path)["frozen"] == {"model": {}}


def test_the_setting_is_a_bool(tmp_path):
    with pytest.raises(TypeError, match="True or False"):
        Checkpoint(tmp_path, trainable_only="no")


@pytest.mark.slow
def test_a_killed_run_resumes(tmp_path):
    for step in (6, 9):
        assert jobs.finish(adapting.be_killed, tmp_path, step) == -signal.SIGKILL
    whole = adapt(tmp_path / "whole", 12, small=False, at={7: thaw})
    assert_same_runs(adapt(tmp_path, 12, at={7: thaw}), whole)


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", adapting.__file__, tmp_path]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len(newest(tmp_path / "parts")["ranks"]) == 2


def test_a_stored_file_resumes(tmp_path):
    """It is from `adapt(folder, 6)`."""
    shutil.copy(SAMPLE, tmp_path / "step-000000006.pt")
    resumed, whole = adapt(tmp_path, 12, at={2: pytest.fail}), adapt(tmp_path / "whole", 12)
    assert_same_runs(resumed, whole, tolerance=0.02)  # Machines round apart.
