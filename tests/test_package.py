"""The package as a whole: its public names, what importing it does, and its types."""

import ast
import inspect
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import torchferry as ferry

ROOT = Path(__file__).parent.parent


def signature(fn):
    """Names, kinds and defaults. Annotations are spelt differently by each Python."""
    found = inspect.signature(fn)
    parameters = [
        p.replace(annotation=p.empty, default=getattr(p.default, "__name__", p.default))
        if p.default is not p.empty
        else p.replace(annotation=p.empty)
        for p in found.parameters.values()
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe(name, value):
    if inspect.ismodule(value):
        return [
            line
            for n in sorted(value.__all__)
            for line in describe(f"{name}.{n}", getattr(value, n))
        ]
    if not inspect.isclass(value):
        return [name + signature(value) if callable(value) else name]
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("torchferry")]
    lines = [name]
    for member in sorted({key for cls in ours for key in vars(cls)}):
        # A task's other members are the engine's interface.
        is_named = not member.startswith("_") and not name.startswith("ferry.tasks.")
        is_public = is_named or member in ("__init__", "__new__", "__call__")
        wraps_torchs = issubclass(value, torch.Tensor) and not member.startswith("_")
        if is_public and not (wraps_torchs and hasattr(torch.Tensor, member)):
            found = getattr(value, member)
            lines.append(f"{name}.{member}" + (signature(found) if callable(found) else ""))
    return lines


def test_public_names_and_signatures_stay():
    """A line of api.txt that changes or goes needs its upgrade step in CHANGELOG.md."""
    assert describe("ferry", ferry) == (ROOT / "tests/api.txt").read_text().splitlines()


def test_a_type_checker_sees_the_same_names():
    *_, checking = ast.parse(inspect.getsource(ferry)).body
    homes = {alias.asname: line.module for line in checking.body for alias in line.names}
    assert sorted(homes) == ferry.__all__
    for name, module in homes.items():
        assert getattr(ferry, name) is getattr(sys.modules[module], name)


@pytest.mark.slow
def test_importing_loads_no_optional_library_and_changes_nothing():
    code = """
import sys, torchferry
assert "torch" not in sys.modules
import torch
def settings():
    return (torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.get_rng_state().tolist(),
            set(vars(torch.Tensor)), set(vars(torch.nn.Module)))
before, loaded = settings(), set(sys.modules)
for name in torchferry.__all__:
    getattr(torchferry, name)
assert settings() == before
optional = "pandas polars pyarrow scipy PIL matplotlib h5py hdf5plugin tensorboard narwhals"
optional += " loky threadpoolctl tqdm"
print(sorted(set(optional.split()) & (set(sys.modules) - loaded)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.slow
def test_types_follow_the_batch(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "import torchferry as ferry\n"
        "class Batch: ...\n"
        "reveal_type(ferry.to_device(Batch()))\n"
        "reveal_type(ferry.dist.rank())\n"
        "ferry.io.load_array\n"
        "ferry.no_such_name\n"
    )
    command = [sys.executable, "-m", "mypy", str(tmp_path / "use.py")]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    assert 'use.Batch"' in lines[0] and 'int"' in lines[1]
    assert "no_such_name" in lines[2] and "Found 1 error" in lines[3]


@pytest.mark.slow
def test_a_torch_built_without_distributed_will_do():
    """As on Jetson, and on ROCm for Windows. torch tells by names in its C module."""
    code = """
import sys

class HideDistributed:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":
            for flag in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                delattr(sys.modules["torch._C"], flag)

sys.meta_path.insert(0, HideDistributed())
import os, torch, torchferry as ferry
assert not torch.distributed.is_available()
for name in ferry.__all__:
    getattr(ferry, name)
model, x = torch.nn.Linear(1, 1), torch.ones(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
saving = [ferry.callbacks.Checkpoint(sys.argv[1])]
ferry.fit(model, (x, x), loss=torch.nn.MSELoss(), optimizer=optimizer, epochs=1, callbacks=saving)
print(ferry.predict(model, x, distributed=True).shape)
os.environ.update(RANK="0", WORLD_SIZE="2")
ferry.dist.init()
"""
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)
    assert run.stdout == "(4, 1)\n", run.stderr
    assert "no distributed support" in run.stderr
