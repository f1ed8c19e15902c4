"""Every private torch symbol that the library uses, each with its reason."""

import re
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution
from torch.nn.parallel import DistributedDataParallel


def all_modules(root: nn.Module) -> list[nn.Module]:
    """The modules under `root`, parents first.

    `Module.modules()` builds a name for each and takes a third as long as a small model's whole
    forward pass, which a `Predictor` would pay at every call.
    """
    found = [root]
    seen = {id(root)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def all_tensors(root: nn.Module) -> list[Tensor]:
    """The parameters and buffers under `root`: see `all_modules`."""
    held = [(*m._parameters.values(), *m._buffers.values()) for m in all_modules(root)]
    return [tensor for tensors in held for tensor in tensors if tensor is not None]


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """A module's own parameters and buffers with their names, in the order of `all_tensors`."""
    held = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in held if tensor is not None]


def first_weight(
    module: nn.Module, dtypes: Container[torch.dtype], depth: int = 64
) -> Tensor | None:
    """The first of `Module.parameters()` that has one of these dtypes: see `all_modules`."""
    for weight in module._parameters.values():
        if weight is not None and weight.dtype in dtypes:
            return weight
    for child in module._modules.values() if depth else ():
        if child is not None and (found := first_weight(child, dtypes, depth - 1)) is not None:
            return found
    return None


def clone_each(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each tensor with a copy. On a GPU that is a kernel for each dtype, not for each tensor."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    pairs = (zip(group, torch._foreach_mul(group, 1), strict=True) for group in groups.values())
    return [pair for group in pairs for pair in group]


# The kernel of `GradScaler`, which has no public name. It takes the tensors, a flag and a scale.
flag_non_finite = torch._amp_foreach_non_finite_check_and_unscale_


def compiled_original(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` wrapped. There is no public class, but state dicts show this name."""
    children = dict(module.named_children())
    return children["_orig_mod"] if list(children) == ["_orig_mod"] else None


def compiler_is_loaded() -> bool:
    """Whether anything can have been compiled. Every public way to ask imports the compiler."""
    return "torch._dynamo" in sys.modules


def pads_with_zeros(layer: nn.Module) -> bool:
    """Whether this is an `nn.TransformerEncoder` that takes its nested path when not traced."""
    return bool(getattr(layer, "use_nested_tensor", False))


# What evaluating under DDP needs. It has no public way to broadcast its buffers, or to skip that.


def synced_buffers(wrapper: DistributedDataParallel) -> list[Tensor]:
    """The buffers that DDP would broadcast in its next forward pass."""
    return list(wrapper.modules_buffers) if wrapper.will_sync_module_buffers() else []


@contextmanager
def no_buffer_sync(wrapper: DistributedDataParallel) -> Iterator[None]:
    """Stop DDP broadcasting its buffers inside the block."""
    before = wrapper.require_forward_param_sync
    wrapper.require_forward_param_sync = False
    try:
        yield
    finally:
        wrapper.require_forward_param_sync = before


# What a job's identity needs.


def own_layers(module: nn.Module) -> dict[str, Any]:
    """A module's children by name. `named_children` leaves out those that repeat."""
    return dict(module._modules.items())


def own_hooks(module: nn.Module) -> list[Any]:
    """The live dicts of the hooks before and after a module's `forward`."""
    return [module._forward_pre_hooks, module._forward_hooks]


def uncompiled(function: FunctionType) -> Any:
    """The function that `torch.compile` wrapped, or else this one."""
    # A decorator of the user's may have copied the attribute.
    is_compiled = function.__globals__.get("__name__", "").startswith("torch._dynamo")
    return vars(function).get("_torchdynamo_orig_callable", function) if is_compiled else function


def script_contents(module: Any) -> tuple[list[str], dict[str, Any]]:
    """Return a TorchScript module's graphs, and the values that they and its layers hold."""
    module = getattr(module, "_c", module)
    held = torch._C._jit_debug_module_iterators(module)  # type: ignore[attr-defined]
    values = {
        name: value
        for name, value in held["named_attributes_r"]
        if not isinstance(value, torch.ScriptModule) and name.rpartition(".")[2] != "training"
    }
    graphs = []
    for name in module._method_names():
        graph, values[name] = script_graph(module._get_method(name))
        graphs.append(graph)
    return graphs, values


def script_graph(function: Any) -> tuple[str, list[Any]]:
    """Return a graph's text, without source lines and class names, and its constants."""
    graph = function.inlined_graph
    constants = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    return re.sub(r"#.*|__torch__[\w.]*", "", str(graph)), constants


# What typed tensors need.

# Parameter's hook runs an operation as if no argument were a subclass, and does so in C.
run_plainly: Callable[..., Any] = nn.Parameter.__torch_function__


def attribute_getters() -> set[Callable[..., Any]]:
    """What reads `.grad` and `._base`. torch's own subclasses leave their results alone too."""
    return torch.overrides.get_default_nowrap_functions()


# What optimizing needs. The compiler's modules load on first use, which is slow.


def inductor(
    graph: fx.GraphModule, inputs: list[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """Compile one graph. `torch.compile` freezes weights only if a global setting says so."""
    from torch._inductor import compile as compile_graph

    compiled: Callable[..., Any] = compile_graph(graph, inputs, options)
    return compiled


def run_uncompiled(node: fx.Node) -> None:
    """Have the compiler call torch's own kernel for this node. No option does so for one graph."""
    node.meta["should_fallback"] = True


def works_in_place(node: fx.Node) -> bool:
    """Whether this operation writes into an argument, as its schema says."""
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def version(tensor: Tensor) -> int:
    """The tensor's version counter, which in-place operations increment."""
    return tensor._version


@contextmanager
def keeping_validation() -> Iterator[None]:
    """Restore argument validation in distributions, which the first `torch.compile` turns off."""
    validating = Distribution._validate_args
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validating)


def forward_hooks(layers: list[nn.Module]) -> list[Any]:
    """The live dicts of the hooks that calling these layers would run, global ones included."""
    own = [hooks for layer in layers for hooks in own_hooks(layer)]
    shared = nn.modules.module
    return [shared._global_forward_pre_hooks, shared._global_forward_hooks, *own]


def shape_guards(
    program: torch.export.ExportedProgram,
) -> tuple[list[bool], Callable[[list[int]], bool]]:
    """For the sizes of all inputs in a row: which vary, and a test that the graph holds for them.

    The program's own check comes only with running it in torch.
    """
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    sizes = [size for tensor in inputs for size in tensor.shape]
    varies = [isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes]
    if not any(varies):
        return varies, [int(size) for size in sizes].__eq__
    shapes = sizes[varies.index(True)].node.shape_env
    code = shapes.produce_guards_expression(sizes, ignore_static=False) or "True"
    return varies, lambda found: bool(shapes.evaluate_guards_expression(code, found))


def is_batch_norm(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.batchnorm._BatchNorm)


def cpu_has(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for bfloat16 or float16 here. torch's own are far slower."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
