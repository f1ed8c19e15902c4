"""The device's torch.distributed backend, "simccl", which stages through gloo on the host."""

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves, tree_map

NAME = "simccl"


def staged(name: str) -> Callable[..., dist.Work]:
    """The collective of this name, for tensors on the device or the CPU. It finishes at once."""

    def collective(self: "StagedGroup", *args: object, **kwargs: object) -> dist.Work:
        on_host = tree_map(start_download, args)
        # An event, because a collective on a real device would not count as a host wait.
        for device in {leaf.device for leaf in tree_leaves(args) if is_on_device(leaf)}:
            torch.accelerator.current_stream(device).record_event().synchronize()
        getattr(self.gloo, name)(*on_host, *kwargs.values()).wait()
        for leaf, result in zip(tree_leaves(args), tree_leaves(on_host), strict=True):
            if is_on_device(leaf):
                # Through `data`, so that autograd does not see a change to the inputs.
                leaf.data.copy_(result.clone(), non_blocking=True)

        future = torch.futures.Future()
        future.set_result(args[0] if args else [])
        return _create_work_from_future(future)

    return collective


def is_on_device(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def start_download(value: object) -> object:
    return value.detach().to("cpu", non_blocking=True) if is_on_device(value) else value


class StagedGroup(dist.ProcessGroup):
    """Stands in for the whole group, CPU included, as Python cannot subclass a single backend."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._register_backend(torch.device("cpu"), self.BackendType.GLOO, self.gloo)
        self._set_default_backend(self.BackendType.GLOO)

    def getBackendName(self) -> str:
        return NAME

    def barrier(self, opts: dist.BarrierOptions | None = None) -> dist.Work:
        return self.gloo.barrier()

    allgather = staged("allgather")
    allreduce = staged("allreduce")
    broadcast = staged("broadcast")
    gather = staged("gather")
    reduce = staged("reduce")
    scatter = staged("scatter")


def register() -> None:
    dist.Backend.register_backend(NAME, StagedGroup, devices=["sim"])
