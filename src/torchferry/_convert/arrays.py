"""Conversion between a single array and a single tensor."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from torchferry._convert.dtypes import NUMPY_DTYPES
from torchferry._convert.subclasses import Typed, like_all
from torchferry._convert.values import NUMBERS, ArrayLike, is_text, is_values
from torchferry.tree._paths import LeafError

if TYPE_CHECKING:
    from PIL.Image import Image

Array = np.ndarray[Any, np.dtype[Any]]

_TORCH_SCALAR_TYPES = frozenset(dtype.type for dtype in NUMPY_DTYPES.values())


def is_sparse_matrix(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def is_image(value: object) -> "TypeGuard[Image]":
    image = sys.modules.get("PIL.Image")
    return image is not None and isinstance(value, image.Image)


def is_array_like(value: object) -> bool:
    """Whether this is another library's array, perhaps on disk, such as an HDF5 dataset."""
    cls = type(value)
    return hasattr(cls, "__getitem__") and hasattr(value, "shape") and hasattr(value, "dtype")


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc"


def holds_text(array: Array) -> bool:
    if array.dtype.kind == "O":
        return array.size > 0 and all(isinstance(item, str | bytes) for item in array.flat)
    return array.dtype.kind in "UST"


def from_array(array: Array, *, copy: bool = False) -> Tensor:
    """A tensor of the same values, which shares the array's memory only where that is safe."""
    if type(array) is not np.ndarray:
        array = fill_masked(array) if isinstance(array, np.ma.MaskedArray) else np.asarray(array)
    dtype = array.dtype
    if dtype.type not in _TORCH_SCALAR_TYPES or not dtype.isnative:
        return torch.from_numpy(_with_torch_dtype(array))
    return torch.from_numpy(array.copy() if copy or not can_share(array) else array)


def can_share(array: Array) -> bool:
    """Whether a tensor can safely use the memory of this array, whose dtype torch has."""
    # A write through the tensor would change a read-only frame, or crash on a read-only map.
    flags = array.flags
    size = array.itemsize
    # The flags will not do for the strides: they call a reversed axis of length one contiguous.
    odd_strides = [stride for stride in array.strides if stride < 0 or stride % size]
    return flags.writeable and flags.aligned and not odd_strides


def _is_numbers(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return is_numeric(item.dtype)
    return isinstance(item, (*NUMBERS, Tensor)) or (is_values(item) and not is_text(item))


def _with_torch_dtype(array: Array) -> Array:
    if array.dtype.kind == "O" and all(map(_is_numbers, array.flat)):
        array = from_numbers(array.tolist())
    dtype = array.dtype
    if not is_numeric(dtype) or not hasattr(torch, dtype.name):
        found = "Python objects, not all of them numbers" if dtype.kind == "O" else dtype
        raise LeafError(
            TypeError,
            f"is an array of {found}, which a tensor cannot hold. Convert it to numbers with "
            ".astype, or wrap rows of different lengths in ferry.Ragged.",
        )
    plain = np.dtype(dtype.name)
    return array.astype(plain, order="C").view(plain)  # The view makes ulonglong uint64.


def fill_masked(array: Array | np.generic) -> Array:
    """A plain array with NaN in place of masked entries."""
    if not np.ma.is_masked(array) or not is_numeric(array.dtype):
        return np.asarray(array)
    if array.dtype.kind in "iu" and has_large(np.ma.filled(array, 0)):
        raise would_round()
    dtype = np.promote_types(array.dtype, np.float32) if array.dtype.kind in "biu" else array.dtype
    return np.asarray(np.ma.filled(array.astype(dtype), np.nan))


def has_large(array: Array) -> bool:
    """Whether any value is where float64 no longer holds every integer."""
    return array.itemsize >= 8 and bool((array >= 2**53).any() or (array <= -(2**53)).any())


def exact_numbers(values: ArrayLike) -> Array:
    """An array of the numbers in nested lists. It holds objects if no dtype holds them all."""
    try:
        array = np.array(values)
    except ValueError:
        raise LeafError(
            ValueError,
            "holds rows of different lengths. Wrap it in ferry.Ragged, or pad the rows.",
        ) from None
    if array.dtype != np.float64 or not (large := np.abs(array) >= 2**53).any():
        return array
    # NumPy makes floats of integers beside a float, and of signed ones beside unsigned.
    objects = np.array(values, object)
    if all(isinstance(item, int | np.integer) for item in objects.flat):
        if array.min() >= 0:
            return objects.astype(np.uint64)
        return objects.astype(np.int64) if objects.max() < 2**63 else objects
    integers = (int(item) for item in objects[large] if isinstance(item, int | np.integer))
    return objects if any(item != float(item) for item in integers) else array


def from_numbers(values: ArrayLike) -> Array:
    """An array of the numbers in nested lists, in a dtype that a tensor can have."""
    array = exact_numbers(values)
    if array.dtype != object:
        return array
    raise would_round()


def would_round() -> LeafError:
    return LeafError(
        ValueError,
        "holds integers beyond 2**53 that would be rounded, because they are among floats or "
        "nulls, or beyond 64 bits. If they are ids, leave them out, or pass them as text or as "
        "labels with has_label=True. Otherwise cast them to floats.",
    )


def check_joinable(parts: Sequence[Any]) -> None:
    """Refuse to join arrays or tensors in a floating dtype that would round their integers."""
    if len({part.dtype for part in parts}) < 2:
        return
    kinds = [as_array(part.reshape(-1)[:0]).dtype for part in parts]
    if not all(map(is_numeric, kinds)) or np.result_type(*kinds).kind != "f":
        return
    for part, dtype in zip(parts, kinds, strict=True):
        if dtype.kind in "iu" and has_large(as_array(part)):
            raise ValueError(
                f"Joining {' with '.join(sorted(set(map(str, kinds))))} gives floats, which would "
                "round the integers beyond 2**53. Give the parts one dtype."
            )


def concatenate(parts: Sequence[Any], dim: int = 0) -> Any:
    """Concatenate arrays or tensors, keeping masks and a tensor class that all parts share."""
    check_joinable(parts)
    if any(isinstance(part, Tensor) for part in parts):
        tensors = [part if isinstance(part, Tensor) else from_array(part) for part in parts]
        return like_all(torch.cat(tensors, dim), tensors)
    library: Any = np.ma if any(map(np.ma.isMaskedArray, parts)) else np
    return library.concatenate(parts, dim)


def from_sparse_matrix(matrix: Any) -> Tensor:
    entries = matrix.tocoo()
    indices = np.array(getattr(entries, "coords", None) or (entries.row, entries.col), np.int64)
    values = from_array(entries.data, copy=True)
    with torch.sparse.check_sparse_tensor_invariants():  # torch 2.11 warns of the keyword alone.
        return torch.sparse_coo_tensor(torch.from_numpy(indices), values, entries.shape).coalesce()


def from_image(image: "Image") -> Tensor:
    """The pixels as `np.array` lays them out: height, width, then any channels."""
    pixels = np.array(image)
    # Pillow stores a true pixel as 255, which is not a valid bool.
    return from_array(pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels)


def plain(tensor: Tensor) -> Tensor:
    """Strip a typed tensor to a plain `Tensor`. Any other is returned unchanged."""
    return tensor.as_subclass(Tensor) if isinstance(tensor, Typed) else tensor


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        raise LeafError(TypeError, "is a nested tensor. Convert it with ferry.Ragged(it.unbind()).")
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def to_array(tensor: Tensor) -> Array:
    """An array of the same values. It shares a CPU tensor's memory where the dtype allows."""
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # Checking first would slow the common case down.
        pass
    if tensor.is_meta:
        raise LeafError(ValueError, "is on the meta device, which holds no values. Use a real one.")
    tensor = dense(plain(tensor).detach()).cpu()
    if tensor.dtype not in NUMPY_DTYPES:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor.numpy(force=True)


def as_array(value: ArrayLike) -> Array:
    return to_array(value) if isinstance(value, Tensor) else np.asanyarray(value)
