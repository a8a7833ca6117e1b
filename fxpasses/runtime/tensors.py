"""Tensors made to a layout, and checked against one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxpasses.compat.layout_guard import likeness_test
from fxpasses.compat.quick_calls import reinterpret
from fxpasses.compat.tensor_internals import is_wrapper, is_zero_tensor, set_flags
from fxpasses.errors import VerificationError
from fxpasses.executable.layouts import SizedLayout, elements_are_apart


def view_of(root: Tensor, start: int, layout: SizedLayout) -> Tensor:
    """The tensor of this layout, `start` bytes into `root`'s memory."""
    dtype, sizes, strides, offset, conjugated, negated = layout
    if root.dtype is dtype and not (conjugated or negated or root.is_conj() or root.is_neg()):
        return reinterpret(root, sizes, strides, (start + offset) // dtype.itemsize)
    first = (root.storage_offset() * root.itemsize + start + offset) // dtype.itemsize
    tensor = root.new_empty(0, dtype=dtype).set_(root.untyped_storage(), first, sizes, strides)
    set_flags(tensor, conjugated, negated)
    return tensor


def window(block: Tensor, start: int, nbytes: int) -> Tensor:
    """Some of a tensor's bytes, as a storage of its own. An op may count from a storage's start, or copy it all."""
    start += int(block.storage_offset()) * block.itemsize
    part = block.untyped_storage()[start : start + nbytes]
    return block.new_empty(0, dtype=torch.uint8).set_(part, 0, (nbytes,), (1,))


def conform(tensor: Any, layout: SizedLayout, device: torch.device, origin: str, may_overlap: bool = False) -> Tensor:
    """The tensor as plain memory with the strides that it was traced with, since that is how kernels will read it.

    `may_overlap` vouches that elements which those strides put in one place are equal, as in a copy of such a tensor.
    """
    if not isinstance(tensor, Tensor) or tensor.dtype is not layout.dtype or tensor.device != device:
        tensor = _as_traced(tensor, layout, device, origin)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.shape != layout.sizes:
        raise _mismatch(tensor, layout, device, origin)
    if not tensor.numel() or (has_strides(tensor, layout.strides) and _is_plain(tensor, layout)):
        return tensor
    if not is_wrapper(tensor) and not is_zero_tensor(tensor):
        require_memory(tensor, origin)
    copy = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=device)
    once = without_repeats(layout.strides)
    if not (may_overlap or elements_are_apart(copy[once].shape, layout.strides)):
        raise VerificationError(
            f"{origin} was traced as giving the strides {list(layout.strides)}, in which elements overlap, but "
            f"gave {list(tensor.stride())}. Make its fake implementation agree with the real one."
        )
    set_flags(copy, layout.conjugated, layout.negated)
    copy[once].copy_(tensor[once])
    return copy


def without_repeats(strides: Sequence[int]) -> tuple[slice, ...]:
    """The index that takes one element along each stride of 0, since `copy_` refuses to write to more."""
    return tuple(slice(1 if stride == 0 else None) for stride in strides)


def has_strides(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    found = tensor.stride()
    return found == strides or all(size == 1 or a == b for size, a, b in zip(tensor.shape, found, strides, strict=True))


def _is_plain(tensor: Tensor, layout: SizedLayout) -> bool:
    """Whether its memory holds its values, with no lazy step in between but those that the layout has."""
    flags = tensor.is_conj(), tensor.is_neg()
    return flags == (layout.conjugated, layout.negated) and not is_wrapper(tensor) and _has_memory(tensor)


def _has_memory(tensor: Tensor) -> bool:
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize or not tensor.numel()


def require_memory(tensor: Tensor, origin: str = "An input") -> None:
    if not _has_memory(tensor):
        raise VerificationError(
            f"{origin} ({tensor.dtype} {list(tensor.shape)}) has no memory, for its storage was freed. "
            "Resize the storage and fill it again before the call."
        )


def require_shape(value: Any, sizes: Sequence[int | None], origin: str) -> None:
    """None stands for any size."""
    found = list(value.shape) if isinstance(value, Tensor) else value
    if (
        not isinstance(value, Tensor)
        or len(found) != len(sizes)
        or any(b not in (a, None) for a, b in zip(found, sizes))
    ):
        raise VerificationError(
            f"{origin} gave {found}, but was traced as giving a tensor of the sizes {list(sizes)}. "
            "Make its fake implementation agree with the real one."
        )


class LayoutChecker:
    """`conform` for one place in a routine. Once a tensor has fitted, `passes` knows its like in a single C call."""

    def __init__(self, layout: SizedLayout, device: torch.device, origin: str, may_overlap: bool = False) -> None:
        self.layout, self.device, self.origin, self.may_overlap = layout, device, origin, may_overlap
        self.passes: Callable[[Any], bool] = lambda value: False

    def conform(self, value: Any, origin: str = "") -> Tensor:
        tensor = conform(value, self.layout, self.device, origin or self.origin, self.may_overlap)
        self.passes = likeness_test(tensor)
        return tensor


def _as_traced(value: Any, layout: SizedLayout, device: torch.device, origin: str) -> Tensor:
    """Some of ATen's attention ops leave out a result that they will not need, or keep a seed on the host."""
    if isinstance(value, Tensor) and value.dtype is layout.dtype and value.dim() == 0:
        return value.to(device)
    if value is None and origin.startswith("aten::"):
        return torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device=device)
    raise _mismatch(value, layout, device, origin)


def _mismatch(value: Any, layout: SizedLayout, device: torch.device, origin: str) -> VerificationError:
    if not isinstance(value, Tensor):
        found = repr(value)
    elif value.layout is not torch.strided or value.is_nested:
        found = "a sparse or nested tensor"
    else:
        found = f"{value.dtype} {list(value.shape)} on {value.device}"
    return VerificationError(
        f"{origin} gave {found}, but was traced as giving {layout.dtype} {list(layout.sizes)} on {device}. "
        "Make its fake implementation agree with the real one."
    )
