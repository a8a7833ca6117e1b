"""Tables of the ops that a CUDA graph cannot hold, whatever tensors they are given."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxpasses.partition import compat
from fxpasses.partition.calls import Call, aten, traits
from fxpasses.partition.facts import Facts, leaves

CONTROL_FLOW = frozenset("cond switch while_loop while_loop_stack_output map_impl scan associative_scan".split())
RNG_STATE = frozenset(
    "run_and_save_rng_state run_with_rng_state graphsafe_run_with_rng_state run_dtensor_rng_op".split()
)
# These run their body once and in full, so they are as capturable as it is.
TRANSPARENT = frozenset(
    "wrap wrap_with_autocast wrap_with_set_grad_enabled tag_activation_checkpoint hints_wrapper "
    "autograd_function_apply".split()
)
# These launch kernels and do nothing else.
LAUNCHERS = frozenset(
    "auto_functionalized auto_functionalized_v2 triton_kernel_wrapper_functional triton_kernel_wrapper_mutation "
    "out_dtype".split()
)
COLLECTIVE_NAMESPACES = frozenset(
    "c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor symm_mem".split()
)

SCALAR_READS = aten("item _local_scalar_dense is_nonzero equal allclose")
# Their CUDA kernels wait for a status, a size or a value from the device.
_SYNCHRONIZING = aten(
    "_linalg_check_errors _linalg_eigh linalg_eigh linalg_eigvalsh linalg_eig linalg_eigvals _linalg_eigvals "
    "_linalg_svd linalg_svd linalg_svdvals svd linalg_pinv pinverse linalg_matrix_rank linalg_lstsq linalg_inv inverse "
    "linalg_cholesky cholesky cholesky_inverse linalg_solve linalg_lu_factor linalg_ldl_factor linalg_matrix_exp "
    "matrix_exp _ctc_loss ctc_loss _ctc_loss_backward _cudnn_ctc_loss _fused_moving_avg_obs_fq_helper "
    "_fused_moving_avg_obs_fq_helper_functional embedding_renorm_ embedding_renorm"
) | {"transformers::grouped_mm_fallback"}  # that library's experts, in any type but bfloat16
# They turn this argument into a number if it is a tensor.
_TENSOR_AS_NUMBER = {
    **dict.fromkeys(aten("masked_fill masked_fill_ index_fill index_fill_"), ("value",)),
    **dict.fromkeys(aten("linspace logspace"), ("start", "end")),
    "aten::normal": ("std",),
}
_MASKED_WRITES = aten("index_put index_put_ _index_put_impl _index_put_impl_ _unsafe_index_put")
_DATA_DEPENDENT_SHAPES = aten(
    "nonzero nonzero_numpy argwhere masked_select bincount unique_consecutive unique_dim unique_dim_consecutive "
    "_unique _unique2 _pack_padded_sequence"
)
_SPARSE_RESULTS = ("aten::to_sparse", "aten::_to_sparse", "aten::sparse_", "aten::_sparse_coo", "aten::_sparse_compr")
_HOST_STATE_MODULES = (
    "torch.amp",
    "torch.autograd",
    "torch.cuda",
    "torch.random",
    "torch.nn.attention",
    "torch._functorch.predispatch",
    "torch._C._functorch",
    "torch._C._autograd",
)
_HOST_STATE_NAMESPACES = ("streams", "mempool", "profiler")
_HOST_STATE_NAMES = ("_set_", "set_autocast", "set_grad", "autocast_", "clear_autocast", "_enter_", "_exit_")


def changes_host_state(node: fx.Node) -> bool:
    """Whether a node switches a mode, such as autocast, gradients or the stream, for the nodes after it."""
    target = node.target
    if isinstance(target, compat.OpOverload):
        return traits(target).namespace in _HOST_STATE_NAMESPACES
    if isinstance(target, compat.OpOverloadPacket):
        return compat.packet_name(target).partition("::")[0] in _HOST_STATE_NAMESPACES
    module = getattr(target, "__module__", None) or ""
    if node.op != "call_function" or module.partition(".")[0] != "torch":
        return False
    return module.startswith(_HOST_STATE_MODULES) or getattr(target, "__name__", "").startswith(_HOST_STATE_NAMES)


def may_be_hazard(call: Call) -> bool:
    """A quick test on the name alone, which most ops fail."""
    return call.traits.name in _SUSPECTS or call.traits.name.startswith(_SPARSE_RESULTS)


def makes_sparse(call: Call) -> bool:
    return call.traits.name.startswith(_SPARSE_RESULTS)


def synchronizes(call: Call, facts: Facts) -> bool:
    name = call.traits.name
    if name in _MASKED_WRITES:
        return _has_mask(call.argument("indices"), facts)
    if name == "aten::histc":  # with no range, it looks for one
        return bool(call.argument("min", 0) == call.argument("max", 0))
    if name in _TENSOR_AS_NUMBER:
        return any(isinstance(_value(call.argument(key), facts), torch.Tensor) for key in _TENSOR_AS_NUMBER[name])
    return name in SCALAR_READS or name in _SYNCHRONIZING


def has_data_dependent_shape(call: Call, facts: Facts) -> bool:
    name = call.traits.name
    if name == "aten::index":
        return _has_mask(call.argument("indices"), facts)
    if name == "aten::where":
        return len(call.args) + len(call.kwargs) == 1
    if name == "aten::one_hot":
        return bool(call.argument("num_classes", -1) == -1)
    if name == "aten::repeat_interleave":
        repeats = _value(call.argument("repeats"), facts)
        return not isinstance(repeats, (int, torch.SymInt)) and call.argument("output_size") is None
    return name in _DATA_DEPENDENT_SHAPES


_SUSPECTS = frozenset().union(
    SCALAR_READS,
    _SYNCHRONIZING,
    _TENSOR_AS_NUMBER,
    _MASKED_WRITES,
    _DATA_DEPENDENT_SHAPES,
    aten("histc index where one_hot repeat_interleave"),
)


def _value(argument: Any, facts: Facts) -> Any:
    return facts.value(argument) if isinstance(argument, fx.Node) else argument


def _has_mask(indices: Any, facts: Facts) -> bool:
    values = (_value(index, facts) for index in leaves(indices))
    return any(isinstance(v, torch.Tensor) and v.dtype in (torch.bool, torch.uint8) for v in values)
