"""A compiled model's weights: as safetensors in a file, and as the caller gives them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fxpasses.compat.tensor_internals import is_wrapper
from fxpasses.diagnostics.notices import warn
from fxpasses.errors import FormatError, InputError, NotStorable
from fxpasses.executable.interface import Weight
from fxpasses.executable.layouts import SizedLayout
from fxpasses.executable.structure import describe
from fxpasses.ops.spans import extent
from fxpasses.runtime.tensors import has_strides, without_repeats
from fxpasses.standalone.archive import Archive, Parts

_SHARD_BYTES = 256 << 20  # saving and loading hold about two shards on the host at a time
_NAMED_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}
_NAMED_DTYPES |= {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}


def require_unchanged(weights: Sequence[Weight], tensors: Sequence[Tensor]) -> None:
    for it, x in zip(weights, tensors, strict=True):
        layout = it.type.layout.at({})
        if (x.dtype, x.device, x.shape) != (layout.dtype, it.type.device, layout.sizes) or not has_strides(
            x, layout.strides
        ):
            raise InputError(
                f"The weight {it.names[0]} has changed its dtype, device, sizes or strides since the model was "
                "compiled. Compile it again, and change weights only in place, as `copy_` does."
            )


def _stored_form(layout: SizedLayout) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]:
    """The dtype, sizes and strides of the view that is stored. With gaps or overlaps, that is all that it spans."""
    dtype, sizes, strides, *_ = layout
    span = extent(sizes, strides) if math.prod(sizes) else 0
    if dtype not in _NAMED_DTYPES:
        return torch.uint8, (span * dtype.itemsize,), (1,)
    return (dtype, sizes, strides) if span == math.prod(sizes) and 0 not in strides else (dtype, (span,), (1,))


def _stored_view(tensor: Tensor, layout: SizedLayout) -> Tensor:
    dtype, sizes, strides = _stored_form(layout)
    if dtype is layout.dtype:
        return tensor.as_strided(sizes, strides)
    return tensor.as_strided((sizes[0] // tensor.itemsize,), (1,)).view(dtype)


def store_weights(weights: Sequence[Weight], tensors: Sequence[Tensor], parts: Parts) -> dict[str, list[str]]:
    """Gives the names that each part holds."""
    require_unchanged([replace(it, type=replace(it.type, device=x.device)) for it, x in zip(weights, tensors)], tensors)
    index = {}
    for shard in _shards(list(zip(weights, tensors))):
        if absent := next((it.names[0] for it, x in shard if x.is_meta), None):
            remedy = (
                "Pass weights=False" if shard[0][0].in_state_dict else "It is not in the state dict, so make it real"
            )
            raise NotStorable(f"the weight {absent} is on the meta device, and so has no values. {remedy}")
        views = {it.names[0]: _stored_view(x.detach(), it.type.layout.at({})) for it, x in shard}
        copies = {name: torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x) for name, x in views.items()}
        index[parts.add("weights.safetensors", safetensors.torch.save(copies))] = list(copies)
    return index


def _shards(pairs: Sequence[tuple[Weight, Tensor]]) -> Iterator[list[tuple[Weight, Tensor]]]:
    """Those that a state dict could replace lie apart from the others, so that they need not be read."""
    for kind in (False, True):
        shard, nbytes = [], 0
        for it, x in (pair for pair in pairs if pair[0].in_state_dict == kind):
            shard.append((it, x))
            if (nbytes := nbytes + x.nbytes) >= _SHARD_BYTES:
                yield shard
                shard, nbytes = [], 0
        yield from [shard] if shard else ()


def given_weights(source: Any) -> Mapping[str, Any]:
    if isinstance(source, nn.Module):
        return dict([*source.named_parameters(remove_duplicate=False), *source.named_buffers(remove_duplicate=False)])
    if not isinstance(source, Mapping | None):
        raise TypeError(f"weights must be a state dict or a module, and is {describe(source)}.")
    return source or {}


def gather_weights(
    weights: Sequence[Weight], given: Mapping[str, Any], archive: Archive, index: Mapping[str, Sequence[str]]
) -> list[Tensor]:
    """Those that are given are read where they lie, and the others come from the file. If any is given, all must be."""
    found = {it: _given(it, given) for it in weights}
    stored = {name for names in index.values() for name in names}
    needed = [it for it, x in found.items() if x is None]
    if missing := [it.names[0] for it in needed if it.names[0] not in stored or (given and it.in_state_dict)]:
        listed = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        cause = "The given weights lack" if given else f"{archive.name} was saved without its weights, and needs"
        whose = "compiled model's" if ".parametrizations." in listed else "model's whole"  # torchao's were taken apart
        raise InputError(f"{cause} {listed}. Pass the {whose} state dict to load, as `weights`.")
    if given and weights and len(needed) == len(weights):
        raise InputError(
            f"{archive.name} has none of the given weights. Its own, such as {weights[0].names[0]}, are constants, as "
            "are those of a module that a function closes over. Compile the module itself to have them named."
        )
    tensors = {it: _placed(it, x) for it, x in found.items() if x is not None}
    for part, names in index.items():
        if wanted := [it for it in needed if it.names[0] in names]:
            try:
                shard = safetensors.torch.load(archive.read(part))
                tensors |= {it: _restored(it, shard[it.names[0]]) for it in wanted}
            except (safetensors.SafetensorError, KeyError) as error:
                raise archive.damaged(f"its part {part!r} does not hold the weights that it should") from error
    return [tensors[it] for it in weights]


def _given(it: Weight, given: Mapping[str, Any]) -> Tensor | None:
    layout, names = it.type.layout.at({}), [name for name in it.names if name in given]
    for name in names:
        x = given[name]
        if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_meta or is_wrapper(x):
            raise InputError(f"The weight {name} must be a plain tensor with values, and is {describe(x)}.")
        if (x.dtype, x.shape) != (layout.dtype, layout.sizes):
            raise InputError(
                f"The weight {name} must be {layout.dtype} of the shape {list(layout.sizes)}, and is {x.dtype} of the "
                f"shape {list(x.shape)}. Pass the weights of the model that was saved, in its dtype."
            )
        first = given[names[0]]
        if x.data_ptr() != first.data_ptr() and not torch.equal(x, first.to(x.device)):
            raise InputError(f"{names[0]} and {name} were one tied weight when the model was compiled, and now differ.")
    return given[names[0]] if names else None


def _placed(it: Weight, x: Tensor) -> Tensor:
    layout = it.type.layout.at({})
    if x.device == it.type.device:
        if has_strides(x, layout.strides) and not (x.is_conj() or x.is_neg()):
            return x
        warn(
            "Some of the given weights have other strides than they were compiled with, so they were copied, and "
            "later changes to them will not be seen. Lay them out as they were, such as with channels last."
        )
    once = without_repeats(layout.strides)
    copy = _empty(it)
    copy[once].copy_(x.detach()[once])
    return copy


def _restored(it: Weight, stored: Tensor) -> Tensor:
    layout = it.type.layout.at({})
    if (stored.dtype, stored.shape) != _stored_form(layout)[:2]:  # before memory is set aside for the manifest's sizes
        raise FormatError(f"The file was altered: its weight {it.names[0]} is not as its manifest says. Save it again.")
    tensor = _empty(it)
    _stored_view(tensor, layout).copy_(stored)
    return tensor


def _empty(it: Weight) -> Tensor:
    dtype, sizes, strides, *_ = it.type.layout.at({})
    return torch.empty_strided(sizes, strides, dtype=dtype, device=it.type.device)
