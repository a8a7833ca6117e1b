"""What "matches eager" means for generated kernels.

Integers, booleans and the places of NaN and infinity equal eager's. Floats are no further from a float64 reference
than twice eager's own error, plus rounding. Shapes, dtypes, strides and aliasing are eager's.
"""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

# Kernels compute in float32, in another order than eager and with other polynomials: this many ulps of the largest
# operand or result count as rounding.
COMPUTE_ULPS = 8


def is_dense(value):
    return isinstance(value, Tensor) and value.layout == torch.strided


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if is_dense(leaf)]


def copy_of(tree):
    """A copy that keeps each tensor's strides and offset, and which tensors share memory."""
    storages = {}

    def copy(value):
        if not is_dense(value) or value.is_conj() or value.is_neg():
            return value.clone() if isinstance(value, Tensor) else value
        storage = value.untyped_storage()
        if storage not in storages:
            storages[storage] = storage.clone()
        return value.new_empty(0).set_(storages[storage], value.storage_offset(), value.shape, value.stride())

    return tree_map(copy, tree)


def widened(tree):
    """A copy with each floating-point tensor and dtype turned into float64."""

    def widen(value):
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    return tree_map(widen, copy_of(tree))


def largest(tensors):
    """The largest finite magnitude among some floating-point tensors."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.numel()]
    return max((tensor.double().nan_to_num(0, 0, 0).abs().max().item() for tensor in floats), default=0.0)


def _first(wrong, actual, expected):
    index = tuple(wrong.nonzero()[0].tolist())
    return f"{int(wrong.sum())} of {wrong.numel()} values differ; at {index}, {actual[index]} != {expected[index]}"


def value_difference(actual, expected, reference, scale, nearby_error=0.0):
    """Says how the values break the contract, or returns None. `scale` is the size of the largest operand."""
    actual, expected = actual.cpu(), expected.cpu()  # each wait for a GPU is slow when many workers share it
    if expected.is_complex():
        actual, expected = (torch.view_as_real(tensor.resolve_conj()) for tensor in (actual, expected))
    if not expected.is_floating_point():
        return _first(actual != expected, actual, expected) if not actual.equal(expected) else None
    if not is_dense(reference) or reference.shape != expected.shape:
        reference = expected

    precision = torch.finfo(expected.dtype)
    actual, expected, reference = (tensor.cpu().double() for tensor in (actual, expected, reference))
    finite = expected.isfinite()
    reference = reference.where(finite & reference.isfinite(), expected)
    eager_error = max(largest([expected - reference]), nearby_error)
    rounding = precision.eps * reference.abs() + precision.tiny
    rounding += COMPUTE_ULPS * min(precision.eps, torch.finfo(torch.float32).eps) * max(scale, largest([reference]))
    close = finite & ((actual - reference).abs() <= 2 * eager_error + rounding)
    wrong = ~(close | (actual == expected) | (actual.isnan() & expected.isnan()))
    return _first(wrong, actual, expected) if wrong.any() else None


def _strides(tensor):
    """Those that matter: a dimension of one element is never stepped along."""
    return [stride if size > 1 and tensor.numel() else None for size, stride in zip(tensor.shape, tensor.stride())]


def _aliases(tensors):
    """For each tensor, the position of the first one that shares its memory."""
    storages = [tensor.untyped_storage() if tensor.numel() else object() for tensor in tensors]
    return [next(i for i, other in enumerate(storages) if other is storage) for storage in storages]


def difference(actual, expected, reference=None, scale=0.0, values=True, nearby_errors=None):
    """The kind and the text of the first breach of the contract, or None.

    The first three arguments are trees of one structure. To check aliasing and mutation, include the inputs in them.
    `nearby_errors` holds, by the position of a leaf, eager's error on other inputs that counts as its own.
    """
    ours, theirs, references = tree_leaves(actual), tree_leaves(expected), tree_leaves(reference)
    if len(ours) != len(theirs):
        return "shape", f"{len(ours)} results != {len(theirs)}"
    if len(references) != len(theirs):
        references = theirs
    for index, (a, e, r) in enumerate(zip(ours, theirs, references)):
        if not isinstance(e, Tensor):
            if values and isinstance(e, (bool, int, float)) and a != e and e == e:
                return "values", f"result {index}: {a!r} != {e!r}"
            continue
        if not isinstance(a, Tensor):
            return "shape", f"result {index}: {a!r} is not a tensor"
        found, wanted = ((tuple(t.shape), t.dtype, t.device, t.layout) for t in (a, e))
        if found != wanted:
            return "shape", f"result {index}: {found} != {wanted}"
        nearby_error = nearby_errors[index] if nearby_errors else 0.0
        if values and (text := value_difference(a.to_dense(), e.to_dense(), r, scale, nearby_error)):
            return "values", f"result {index}: {text}"
    for index, (a, e) in enumerate(zip(ours, theirs)):
        if is_dense(e) and _strides(a) != _strides(e):
            return "strides", f"result {index} of shape {tuple(e.shape)}: {a.stride()} != {e.stride()}"
    found, wanted = _aliases(tensors_in(ours)), _aliases(tensors_in(theirs))
    return ("aliasing", f"tensors share memory as {found}, not as {wanted}") if found != wanted else None
