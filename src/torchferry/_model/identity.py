"""A job's identity: named digests of the weights, code and values that decide its results.

One walk visits everything that the parts of a job refer to, by four rules:

1. The user's code counts by its bytecode, with the globals, closures and defaults that it uses.
2. A library's code counts by its name, and a library's object by the state that it would pickle.
3. Of a namespace (a user's module or object, or a `Namespace`), the attributes count that any of
   that code names. If none is named, or a library holds it, a library reads it, and all count.
4. What is no setting (`_OPAQUE`) counts by its type, and bookkeeping (`_BOOKKEEPING`) not at all.
"""

import copyreg
import dataclasses
import functools
import marshal
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, MappingView
from contextlib import suppress
from enum import Enum
from operator import attrgetter
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, fx, nn

from torchferry._base import torch_private
from torchferry._convert import frames
from torchferry._model import user_code
from torchferry._model.optimized import Optimization

Identity = dict[str, str]
"""Digests by readable names, which hold no folder and none of the user's values."""
StandIn = Callable[[Any], object]

_PYTHON = "the Python version"
_CODE = "the code of "
_ALWAYS = ""  # What a value in the queue awaits if it counts whatever the code names.
_MAX_DEPTH = 40
_IN_EVERY_MODULE = frozenset(vars(nn.Module()))
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "OptimizedModule")
_FIELDS = ("__annotations__", "__pydantic_fields__")
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_OPAQUE = (
    r"_?(logging|loguru|tqdm|rich|wandb|mlflow|torch\.utils\.tensorboard|IPython|ipykernel|comm"
    r"|thread|threading|queue|concurrent|multiprocessing|asyncio|subprocess|weakref|itertools"
    r"|io|tempfile|os\._Environ|socket|ssl|http\.client|requests|urllib3|httpx\d?|sqlalchemy|redis"
    r"|random|numpy\.random|torch\._C\.Generator|torch\.(device|_dynamo|utils\.hooks))\b.*"
)
# Bases that read no attribute of their subclasses.
_NEUTRAL = (
    r"builtins\.object|abc\.ABC|typing\.(Generic|Protocol)|argparse\.(Namespace|_AttributeHolder)"
    r"|types\.SimpleNamespace|torch\.(nn\.modules\.module|fx\.graph_module|export\._unlift)\..*"
)
_HUGGING_FACE = (
    r"\w*name_or_path|\w+_file|files_loaded|init_kwargs|_commit_hash|_?model_card\w*"  # Folders.
    r"|(transformers|peft)_version|architectures|_keys_to_ignore\w+|_weight_conversions"  # Saving.
    r"|\w*device(_map)?|_\w+_plan|_modules_placed|_?batch_size|_num_workers|inference_mode"
    r"|call_count|_\w*caches?|_prompt_length_mapping|_original_object_hash"  # Left by calls.
    r"|verbose|show_progress_bar|deprecation_warnings"
)
# By the package of an object's class, or of one of its bases.
_BOOKKEEPING = {
    "torch": r"_is_hf_initialized|_compiled_call_impl|_flat_weight\w+",
    "numpy": r"filename|_sharedmask|_fill_value",
    "transformers": _HUGGING_FACE,
    "sentence_transformers": _HUGGING_FACE,
    "peft": _HUGGING_FACE,
    "lightning": "_trainer",
    "pytorch_lightning": "_trainer",
    "sklearn": r"_sklearn_version|_stop_words_id|n_jobs|verbose|refit_time_|cv_results_",
    "torchferry": r"batch_size|device|threads|progress|report|_known|_one_batch"
    r"|counts|_memo|_token_budget|_reads_files",  # Of a task.
}
# An object's state shows what these did.
_LIFECYCLE = re.compile(r"__(new|init|post_init|del|[gs]etstate|reduce|reduce_ex|repr)__")


def identity_of(
    parts: Mapping[str, object], *, opaque: Collection[object] = (), stand_in: StandIn | None = None
) -> Identity:
    """Return the identity of a job with these parts. Objects in `opaque` count by type alone.

    `stand_in(value)` gives what counts in place of each object and text that is met.

    >>> changes(identity_of({"top_k": 2, "call": len}), identity_of({"top_k": 1, "call": len}))
    ['top_k']
    """
    walk = _Walk(opaque, stand_in)
    for name, value in parts.items():
        if value is not None:
            walk.add(None, "", value, _Place(name))
    walk.run()
    if walk.has_imported:  # That may have added to a package which the walk had passed.
        return identity_of(parts, opaque=opaque, stand_in=stand_in)
    # The innermost entries come first, as they tell most.
    entries = {
        name: _hash(sorted(digests))[:16] for name, digests in reversed(walk.entries.items())
    }
    return {_PYTHON: _hash(sys.version_info[:2])[:16]} | entries


def changes(now: Identity, *earlier: Identity) -> list[str]:
    """Return the names of the entries that match none of the earlier identities."""
    names = dict.fromkeys(name for identity in (now, *earlier) for name in identity)
    changed = [name for name in names if all(now.get(name) != old.get(name) for old in earlier)]
    if _PYTHON not in changed:
        return changed
    # Another Python compiles the same source to other bytecode, but it changes no result.
    if changed == [_PYTHON]:
        return []
    return [name for name in changed if not name.startswith(_CODE)]


class _Place(NamedTuple):
    """Where a value was found: at or under the part or variable `name`, of `scope` if any."""

    name: str
    scope: str = ""
    entry: str = ""  # The one that the value counts in, if that is not `label()`.
    is_top: bool = True
    is_in_library: bool = False
    is_in_set: bool = False

    def label(self, attribute: str = "") -> str:
        name = f"{self.name}.{attribute}" if attribute else self.name
        return f"{name} in {self.scope}" if self.scope else name

    def below(self, is_in_library: bool = False) -> "_Place":
        return _Place(self.name, self.scope, self.entry, False, is_in_library, self.is_in_set)


class _Walk:
    """A queue of values, each of which adds its digest to an entry.

    What is queued leaves its holder a reference, and not its digest. So a change shows in one
    entry, and not in those of all that lead to it.
    """

    def __init__(self, opaque: Iterable[object], stand_in: StandIn | None) -> None:
        self.entries: defaultdict[str, set[str]] = defaultdict(set)
        self.has_imported = False
        self._stand_in = stand_in
        self._plain = _PLAIN if stand_in is None else _PLAIN - {str}
        self._queue: defaultdict[str, list[Any]] = defaultdict(list)  # By the name that it awaits.
        self._named = {_ALWAYS, "forward"}  # The attributes that the user's code names.
        self._implied: set[str] = set()  # Those that libraries may read.
        self._namespaces: set[frozenset[str]] = set()  # The attributes of each one.
        # Digests by id. Holding a value reserves its id.
        self._seen = {id(value): (value, type(value).__name__) for value in opaque}
        self._numbers: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._classes: set[tuple[type, bool]] = set()
        self._depth = 0

    def add(
        self,
        owner: object,
        name: str,
        value: object,
        place: _Place,
        entry: str = "",
        *,
        if_named: bool = False,
    ) -> None:
        """Queue what `owner` holds as `name`, for `entry` or else for the entry of its place."""
        if not _names_a_device(name, value):
            self._queue[name if if_named else _ALWAYS].append((owner, name, value, place, entry))

    def run(self) -> None:
        """Fill `entries`. Each value may queue more, or be code that names what is waiting."""
        while due := self._due():
            for awaited in due:
                for owner, name, value, place, entry in self._queue.pop(awaited):
                    if entry and awaited in self._named:  # Any other name may be the user's data.
                        place = place._replace(entry=entry)
                    digest = _hash((owner, name, self.visit(value, place)))
                    self.entries[place.entry or place.label()].add(digest)

    def _due(self) -> list[str]:
        """Return the names in the queue that count, by rule 3."""
        if user_code.ANY_ATTRIBUTE in self._named:
            return sorted(self._queue)
        if due := self._queue.keys() & self._named:
            return sorted(due)
        self._implied.update(*filter(self._named.isdisjoint, self._namespaces))
        return sorted(self._queue.keys() & self._implied)

    def reference(self, name: str, value: object) -> tuple[str, int]:
        """Return what tells this value from others of the same name, in any process."""
        numbers = self._numbers[name]
        return name, numbers.setdefault(id(value), len(numbers))

    def visit(self, value: Any, place: _Place) -> object:
        """Return a digest of the value, or the value itself if it is plain."""
        if self._stand_in is not None and type(value) not in self._plain:
            value = self._stand_in(value)
        if type(value) is str and place.is_top:
            self._named |= user_code.template_attributes(value)
        if type(value) in _PLAIN:
            return value
        if type(value) is torch.dtype:  # Saving a transformers model turns its dtype into this.
            return str(value).removeprefix("torch.")
        value = _unwrapped(value)
        if id(value) not in self._seen:
            if self._depth == _MAX_DEPTH:  # A graph of objects may be deeper than Python's stack.
                reference = self.reference(f"deep in {place.label()}", value)
                self.add(reference, "", value, place)
                return reference
            self._seen[id(value)] = value, f"cycle to {self._depth}"
            self._depth += 1
            self._seen[id(value)] = value, _hash(self._describe(value, place))
            self._depth -= 1
        return [self._seen[id(value)][1]]

    def items(self, values: Iterable[Any], place: _Place) -> list[Any]:
        """Visit each of the values in a container."""
        values = list(values)
        if self._plain.issuperset(map(type, values)):
            return values
        place = place.below(place.is_in_library)
        return [self.visit(value, place) for value in values]

    def _describe(self, value: Any, place: _Place) -> object:
        """Return what counts of a value, as plain values in tuples and lists."""
        cls: type = type(value)
        if cls in (list, tuple, dict, set, frozenset):
            return cls.__name__, self._contents(value, place)
        if _traits(cls).is_opaque:
            return "opaque", cls.__qualname__
        match value:
            case type():
                return self._class(value, is_called=True)
            case FunctionType():
                return self._function(value, place)
            case ModuleType() if user_code.is_library(vars(value)):
                return value.__name__
            case ModuleType():
                return self._globals(vars(value), vars(value), if_named=True)
            case MethodType():
                self._named.add(getattr(value.__func__, "__name__", ""))
                return self.visit(value.__func__, place), self.visit(value.__self__, place)
            case MemberDescriptorType():  # A slot, whose value is among the instance's attributes.
                return value.__name__
            case property():
                return self.items([value.fget, value.fset], place)
            case staticmethod() | classmethod():
                return cls.__name__, self.visit(value.__func__, place)
            case Optimization():
                return value.precision
            case torch.export.ExportedProgram():
                return self.visit(value.module(), place)
            case torch.jit.ScriptFunction():
                return self.visit(torch_private.script_graph(value), place)
            case torch.ScriptMethod():
                return value.name, self.visit(torch_private.script_contents(value.owner), place)
            case nn.Module():
                return self._torch_module(value, place)
            case Tensor():
                return self._tensor(value, place)
            case np.ndarray() | np.generic() | memoryview():
                extras = _settings(value, getattr(value, "__dict__", {}))  # A mask, or a unit.
                return self._array(np.asarray(value), place), self._contents(extras, place)
            case Enum():
                return self._class(cls), value.name, self.visit(value.value, place.below())
            case functools.partial():
                keywords = self._attributes(value, _partial_keywords(value), place)
                arguments = [self.visit(argument, place) for argument in value.args]
                return self.visit(value.func, place), arguments, keywords
            case set() | frozenset() | MappingView() | MappingProxyType():
                contents, state = self._contents(value, place), getattr(value, "__dict__", {})
            case _:
                pickled, state = _pickled(value)
                contents = self.items(pickled, place)
        return self._class(cls), contents, self._attributes(value, _settings(value, state), place)

    def _contents(self, value: Any, place: _Place) -> object:
        if isinstance(value, set | frozenset):
            return sorted(map(_hash, self.items(value, place._replace(is_in_set=True))))
        if isinstance(value, Mapping):
            return self.items(value.keys(), place), self.items(value.values(), place)
        return self.items(value, place)

    def _function(self, function: FunctionType, place: _Place) -> object:
        values = user_code.closure_of(function) | user_code.defaults_of(function)
        values.pop("__class__", None)  # For `super()`. The class counts through its instance.
        namespace = function.__globals__
        name = function.__code__.co_name
        if user_code.is_library(namespace):
            if _is_public(function):
                return function.__module__, function.__qualname__
            # It was made at run time, as by a decorator.
            return namespace["__name__"], name, self.items(values.values(), place.below())
        name = function.__qualname__ if function.__name__ == name else name
        name = f"{user_code.module_name(namespace)}.{name.replace('.<locals>', '')}"
        if name.endswith("<lambda>") and place.is_top:
            name = place.label()
        reference = self.reference(name, function)
        code = user_code.read_code(function.__code__)
        self._named |= user_code.attributes_of(function)
        num_modules = len(sys.modules)
        imported = user_code.imports_of(function)
        self.has_imported |= len(sys.modules) != num_modules
        names = code.globals
        if "globals" in names or "eval" in names:  # All count, but for a notebook's history.
            names = [key for key in namespace if not re.match(r"_\w*_$|_i*\d*$|In$|Out$", key)]
        module = self._globals(namespace, names)
        self.add(reference, "", (code.steps, module, imported), _Place(_CODE + name))
        self._variables(reference, values, name)
        self._variables(reference, _without_dunders(vars(function)), name, if_named=True)
        return reference

    def _globals(
        self, namespace: dict[str, Any], names: Iterable[str], if_named: bool = False
    ) -> object:
        """Queue these globals of a user's module, and return the module's reference."""
        values = _without_dunders({name: namespace[name] for name in names if name in namespace})
        if namespace.get("__file__"):  # Paths in the file's own folder move with it.
            folder = os.path.dirname(os.path.abspath(namespace["__file__"]))
            for name, value in values.items():
                is_path = issubclass(type(value), str | os.PathLike)
                if is_path and f"{value}{os.sep}".startswith(folder + os.sep):
                    values[name] = "beside the file", str(value).removeprefix(folder)
        scope = user_code.module_name(namespace)
        reference = self.reference(scope, namespace)
        self._variables(reference, values, scope, if_named)
        return reference

    def _variables(
        self, owner: object, values: Mapping[str, Any], scope: str, if_named: bool = False
    ) -> None:
        """Give each variable an entry, but for definitions and imports, which are code."""
        for name, value in sorted(values.items()):
            is_definition = issubclass(type(value), type | FunctionType) and value.__name__ == name
            entry = _CODE + scope if is_definition or issubclass(type(value), ModuleType) else ""
            self.add(owner, name, value, _Place(name, scope, entry), if_named=if_named)

    def _class(self, cls: type, is_called: bool = False) -> object:
        """Describe a class. Unless it `is_called`, the methods that make an instance never run."""
        traits = _traits(cls)
        if (cls, is_called) not in self._classes:
            self._classes.add((cls, is_called))
            for base in traits.own_bases:
                self._members(base, _without_dunders(vars(base)), if_named=traits.is_namespace)
                self._members(base, _special_members(base, is_called))
            if not traits.own_bases:
                self._members(cls, user_code.patches_of(cls))
        references = [self.reference(base.__name__, base) for base in traits.own_bases]
        return references, traits.library_base

    def _members(self, cls: type, members: Mapping[str, Any], if_named: bool = False) -> None:
        place = _Place(cls.__name__, entry=f"{_CODE}class {cls.__name__}", is_top=False)
        for name, member in sorted(members.items()):
            self.add(self.reference(cls.__name__, cls), name, member, place, if_named=if_named)

    def _attributes(self, value: Any, state: dict[str, Any], place: _Place) -> object:
        """Describe an object's attributes, and give an entry to those whose names would help."""
        cls: type = type(value)
        traits = _traits(cls)
        if traits.is_namespace and not callable(value):
            members = (_without_dunders(vars(base)) for base in traits.own_bases)
            names = frozenset(state).union(*members)
            self._namespaces.add(names)
            if place.is_in_library:
                self._implied |= names
        # References are numbered in order, which a set lacks. So there all count, and at once.
        if_named = traits.is_namespace and not place.is_in_set
        is_module = isinstance(value, nn.Module)
        owner = self._owner(value, place) if if_named or place.is_top or is_module else None
        below = place.below(not traits.own_bases and not traits.is_namespace)
        folded = []
        for name, attribute in sorted(state.items()):
            entry = ""
            # A mapping may show its keys, which are private, as attributes.
            if place.is_top and not isinstance(value, Mapping) and not name.startswith("_"):
                entry = place.label(name)
            elif is_module and (if_named or name in ("config", "generation_config", "processor")):
                entry = f"the {name} of {place.label()}"
            if entry or if_named:
                self.add(owner, name, attribute, below, entry, if_named=if_named)
            elif not _names_a_device(name, attribute):
                folded.append((name, self.visit(attribute, below)))
        return owner, folded

    def _owner(self, value: object, place: _Place) -> object:
        """Return the reference of an object that has something in the queue."""
        kind = "" if place.is_top else f"{type(value).__name__} in "
        return self.reference(kind + place.label(), value)

    def _torch_module(self, module: nn.Module, place: _Place) -> object:
        state = {k: v for k, v in vars(module).items() if k not in _IN_EVERY_MODULE}
        weights: dict[str, Any] = dict(torch_private.own_tensors(module))
        layers = torch_private.own_layers(module)
        hooks = [list(own.values()) for own in torch_private.own_hooks(module)]
        code: object = None
        if isinstance(module, torch.jit.ScriptModule):
            code, weights = torch_private.script_contents(module)
            state, layers = {}, {}
        elif isinstance(module, fx.GraphModule):
            code = self.visit(type(module).forward, place)
        # Weight normalization and pruning compute such an attribute anew for each call.
        for name in weights:
            computed, _, suffix = name.rpartition("_")
            if suffix in ("g", "orig") and any(hooks) and isinstance(state.get(computed), Tensor):
                del state[computed]
        owner = self._owner(module, place)
        if weights:
            self.add(owner, "", weights, place, f"the weights of {place.label()}")
        if layers or any(hooks):
            self.add(owner, "", (hooks, layers), place.below(), f"the layers of {place.label()}")
        attributes = self._attributes(module, _settings(module, state), place)
        return self._class(type(module)), code, attributes

    def _tensor(self, tensor: Tensor, place: _Place) -> object:
        if nn.parameter.is_lazy(tensor):
            return "lazy"
        if tensor.is_nested:
            return self.items(tensor.unbind(), place)
        described: list[object] = [str(tensor.dtype), tuple(tensor.shape)]
        if type(tensor) not in (Tensor, nn.Parameter):  # A quantizer keeps its scales so.
            described.append(self._contents(_settings(tensor, vars(tensor)), place))
        if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return described
        tensor = tensor.detach().cpu()
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.is_mkldnn:
            tensor = tensor.to_dense()
        elif tensor.layout != torch.strided:
            tensor = tensor.to_sparse_coo().coalesce()
            return described, self.items([tensor.indices(), tensor.values()], place)
        tensor = tensor.as_subclass(Tensor).resolve_conj().resolve_neg().contiguous()
        flat = tensor.as_strided([tensor.numel()], [1])
        # `Tensor.numpy` would forbid the caller's tensor to be resized from then on.
        return described, xxhash.xxh3_128_digest(np.from_dlpack(flat.view(torch.uint8)).data)

    def _array(self, array: np.ndarray[Any, Any], place: _Place) -> object:
        if array.dtype.names:  # Between the fields there may be bytes that nobody wrote.
            return [(name, self._array(array[name], place)) for name in array.dtype.names]
        if array.dtype.hasobject:
            return array.shape, self.items(array.ravel().tolist(), place)
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return array.shape, array.dtype.str, xxhash.xxh3_128_digest(content.data)


class _Traits(NamedTuple):
    """Which rules apply to the instances of a class."""

    own_bases: list[type]  # Those that the user wrote, which may include the class itself.
    library_base: str  # The name of the first of the others.
    is_namespace: bool
    is_opaque: bool
    bookkeeping: re.Pattern[str]


@functools.lru_cache(maxsize=1024)
def _traits(cls: type) -> _Traits:
    own = [base for base in cls.__mro__ if not user_code.is_library(user_code.globals_of(base))]
    names = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__ if base not in own]
    packages = {name.partition(".")[0] for name in names}
    bookkeeping = "|".join(_BOOKKEEPING[package] for package in packages & _BOOKKEEPING.keys())
    is_opaque = any(re.fullmatch(_OPAQUE, name) for name in names) and not own
    is_opaque = is_opaque and not issubclass(cls, nn.Module)
    is_namespace = all(re.fullmatch(f"{_NEUTRAL}|{_OPAQUE}", name) for name in names)
    return _Traits(own, names[0], is_namespace, is_opaque, re.compile(bookkeeping))


def _hash(content: Any) -> str:
    # Later versions of the format show which equal values happen to be one object.
    return xxhash.xxh3_128_hexdigest(marshal.dumps(content, 2))


def _pickled(value: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return what an object's pickle would hold besides its attributes, and then those."""
    cls: type = type(value)
    own_bases = _traits(cls).own_bases
    state = dict(value.__dict__) if cls.__dictoffset__ else {}
    for base in own_bases:
        slots = (key for key, member in vars(base).items() if type(member) is MemberDescriptorType)
        state |= {key: getattr(value, key, None) for key in slots}
    if _traits(cls).is_namespace or "__wrapped__" in state:
        return [], state
    if frames.is_tabular(value) and not cls.__module__.startswith("pandas"):
        with suppress(Exception):  # The pickle of an Arrow table shows how its rows are chunked.
            columns = frames.series_of(frames.wrap(value))
            return [(column.name, str(column.dtype), column.to_list()) for column in columns], {}
    try:
        reducer = copyreg.dispatch_table.get(cls)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return [state.get("__name__")], state
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced], state
    arguments = [argument for argument in reduced[1] if argument is not cls]
    pickled, items, pairs = (*reduced, None, None, None)[2:5]
    rest = [arguments, list(items or ()), dict(pairs or ())]
    if type(pickled) is not dict or len(_without_dunders(pickled)) < len(pickled):
        return [*rest, pickled], state
    # A user's `__getstate__` may leave out just what is too large to pickle: the model.
    return rest, state if own_bases else pickled


def _settings(value: object, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes of an object that may change a result."""
    cls: type = type(value)
    is_bookkeeping = _traits(cls).bookkeeping.fullmatch
    settings = {
        name: attribute
        for name, attribute in _without_dunders(state).items()
        if not is_bookkeeping(name)
        and (attribute is not None or getattr(cls, name, None) is not None)
    }
    backend: Any = settings.get("_tokenizer")
    if is_bookkeeping("init_kwargs") and hasattr(backend, "to_str"):
        # A transformers tokenizer sets the truncation and padding, which come first, at each call.
        settings["_tokenizer"] = backend.to_str().partition('"added_tokens"')[2]
        settings.pop("_vocab", None)  # A path, or a copy.
        settings.pop("_merges", None)
    return settings


def _partial_keywords(partial: functools.partial[Any]) -> dict[str, Any]:
    owner = getattr(partial.func, "__self__", partial.func)
    cls: type = type(owner)
    is_bookkeeping = _traits(cls).bookkeeping.fullmatch
    return {name: value for name, value in partial.keywords.items() if not is_bookkeeping(name)}


def _unwrapped(value: Any) -> Any:
    """Return what was compiled or spread over devices, which gives the same results."""
    cls: type = type(value)
    if cls is FunctionType:
        return torch_private.uncompiled(value)
    is_wrapper = cls.__name__ in _WRAPPERS and cls.__module__.startswith("torch.")
    if is_wrapper and not any(torch_private.own_hooks(value)):
        return _unwrapped(*value.children())
    return value


def _is_public(function: FunctionType) -> bool:
    """Whether a library's function is found under its name."""
    with suppress(KeyError, AttributeError):
        module = sys.modules[function.__module__]
        found = attrgetter(function.__qualname__)(module)
        return getattr(found, "__func__", found) is function and user_code.is_library(vars(module))
    return False


def _special_members(cls: type, is_called: bool) -> dict[str, Any]:
    """Return the members of a class that Python uses although no code names them."""
    members = {
        name: member
        for name, member in vars(cls).items()
        if name.startswith("__") and (callable(member) or type(member) is functools.partialmethod)
    }
    if is_called:
        return members | {name: vars(cls).get(name) or None for name in _FIELDS}
    if dataclasses.is_dataclass(cls):  # These would name all of its fields.
        members.pop("__eq__", None)
        members.pop("__hash__", None)
    return {name: member for name, member in members.items() if not _LIFECYCLE.fullmatch(name)}


def _without_dunders(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if type(name) is str and (name[:2] + name[-2:] != "____" or name == "__wrapped__")
    }


def _names_a_device(name: str, value: object) -> bool:
    return type(value) is str and "device" in name.lower() and bool(_DEVICE.fullmatch(value))
