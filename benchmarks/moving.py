"""`to_device` against other libraries' movers."""

import optree
import torch
from accelerate.utils import send_to_device
from harness import OURS, fastest, race, report
from ignite.utils import convert_tensor
from tensordict import TensorDict

import torchferry as ferry


def nested():
    """64 leaves under 21 containers."""
    return {
        f"group{group}": {f"part{part}": [torch.ones(8) for _ in range(4)] for part in range(4)}
        for group in range(4)
    }


def same_places(ours, theirs):
    def places(tree):
        if isinstance(tree, TensorDict):
            tree = list(tree.values(include_nested=True, leaves_only=True))
        return [(leaf.device, leaf.shape) for leaf in optree.tree_leaves(tree)]

    assert places(ours) == places(theirs)


def compare(title, batch, device, target, calls):
    leaves = optree.tree_leaves(batch)
    table = TensorDict({str(number): leaf for number, leaf in enumerate(leaves)})
    to_device = ferry.to_device
    is_default = device == ferry.default_device()
    rivals = {
        OURS: (lambda: to_device(batch)) if is_default else (lambda: to_device(batch, device)),
        "ignite": lambda: convert_tensor(batch, device),
        "accelerate": lambda: send_to_device(batch, device),
        "optree": lambda: optree.tree_map(lambda leaf: leaf.to(device), batch),
        "tensordict, already flat": lambda: table.to(device),
        "bare `.to` calls, already flat": lambda: [leaf.to(device) for leaf in leaves],
    }
    times = race(rivals, agree=same_places, rounds=15, calls=calls)
    report(title, times, {fastest(times, "ignite", "accelerate"): target})


def main():
    ferry.set_default_device("cpu" if torch.accelerator.is_available() else None)
    cpu, meta = torch.device("cpu"), torch.device("meta")
    compare("to_device: a pair, already there", (torch.ones(8), torch.ones(8)), cpu, 0.4, 3000)
    compare("to_device: 64 nested leaves, already there", nested(), cpu, 0.4, 200)
    compare("to_device: 64 nested leaves, moved to meta", nested(), meta, 0.8, 200)


if __name__ == "__main__":
    main()
