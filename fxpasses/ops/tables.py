"""What ops do that their schemas and tags do not say, by name."""

from __future__ import annotations


def in_aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


SIZE_QUERIES = in_aten(
    "size stride numel dim storage_offset is_contiguous sym_size sym_stride sym_numel sym_storage_offset "
    "sym_is_contiguous element_size is_floating_point is_complex _assert_tensor_metadata"
)
ALLOCATIONS = in_aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
ALLOCATIONS |= {"prims::empty_strided", "prims::empty_permuted"}
COPIES = in_aten("clone contiguous _to_copy to type_as lift_fresh_copy") | {"prims::convert_element_type"}
# Each element keeps its place in row-major order.
RESHAPING = in_aten("view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze alias detach")
COMMUTATIVE = in_aten(
    "add mul maximum minimum eq ne logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
)
SIZE_CHECKS = in_aten("_assert_scalar sym_constrain_range sym_constrain_range_for_size")
# These return their argument's storage, though their schemas do not say so.
UNDECLARED_VIEWS = in_aten("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
# These are declared as views, but copy when they have to.
VIEWS_THAT_MAY_COPY = in_aten(
    "reshape reshape_as flatten ravel contiguous to pin_memory resolve_conj resolve_neg coalesce"
)
# The older collectives, and the ops that move memory, write to their arguments without declaring it.
UNDECLARED_EFFECTS = ("c10d::", "symm_mem::", "inductor::resize_storage", "inductor::accumulate")

COLLECTIVE_NAMESPACES = frozenset(
    "c10d c10d_functional _c10d_functional _c10d_functional_autograd _dtensor symm_mem".split()
)
HOST_STATE_NAMESPACES = ("streams", "mempool", "profiler")
SCALAR_READS = in_aten("item _local_scalar_dense is_nonzero equal allclose")
# Their CUDA kernels wait for a status, a size or a value from the device.
SYNCHRONIZING = in_aten(
    "_linalg_check_errors _linalg_eigh linalg_eigh linalg_eigvalsh linalg_eig linalg_eigvals _linalg_eigvals "
    "_linalg_svd linalg_svd linalg_svdvals svd linalg_pinv pinverse linalg_matrix_rank linalg_lstsq linalg_inv inverse "
    "linalg_cholesky cholesky cholesky_inverse linalg_solve linalg_lu_factor linalg_ldl_factor linalg_matrix_exp "
    "matrix_exp _ctc_loss ctc_loss _ctc_loss_backward _cudnn_ctc_loss _fused_moving_avg_obs_fq_helper "
    "_fused_moving_avg_obs_fq_helper_functional embedding_renorm_ embedding_renorm"
) | {"transformers::grouped_mm_fallback"}  # that library's experts, in any type but bfloat16
# They turn this argument into a number if it is a tensor.
TENSOR_AS_NUMBER = {
    **dict.fromkeys(in_aten("masked_fill masked_fill_ index_fill index_fill_"), ("value",)),
    **dict.fromkeys(in_aten("linspace logspace"), ("start", "end")),
    "aten::normal": ("std",),
}
MASKED_WRITES = in_aten("index_put index_put_ _index_put_impl _index_put_impl_ _unsafe_index_put")
DATA_DEPENDENT_SHAPES = in_aten(
    "nonzero nonzero_numpy argwhere masked_select bincount unique_consecutive unique_dim unique_dim_consecutive "
    "_unique _unique2 _pack_padded_sequence"
)
SPARSE_RESULTS = ("aten::to_sparse", "aten::_to_sparse", "aten::sparse_", "aten::_sparse_coo", "aten::_sparse_compr")
FUSED_ATTENTION = frozenset(
    f"aten::_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
)
# With the pointwise ops and the views, those that a packed weight is expanded by.
REARRANGING = in_aten(
    "_to_copy clone copy cat stack repeat index _unsafe_index index_select embedding gather arange full empty "
    "scalar_tensor slice_scatter select_scatter constant_pad_nd __lshift__ __rshift__ __and__ __or__ floor_divide "
    "flip lift_fresh_copy zeros ones new_zeros new_ones new_full new_empty zeros_like ones_like empty_like"
) | {"prims::convert_element_type", "prims::iota"}
# With the pointwise ops, those that may be given an image in another layout than eager's. Their results are dense.
ANY_LAYOUT = in_aten(
    "_to_copy clone cat constant_pad_nd sum mean var var_mean amax amin index _unsafe_index convolution "
    "convolution_backward"
) | {"prims::convert_element_type"}
ANY_LAYOUT |= {
    f"aten::{name.format(rank)}{direction}"
    for name in ("max_pool{}d_with_indices", "avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d")
    for rank in (2, 3)
    for direction in ("", "_backward")
}
VIEWS_OF_ANY_LAYOUT = in_aten(
    "alias detach expand permute select slice split split_with_sizes squeeze transpose unsqueeze view _unsafe_view"
)
# Those that kernels compute on fp8 tensors. Eager has no arithmetic in those types.
TAKING_FP8 = in_aten(
    "_to_copy clone copy copy_ cat constant_pad_nd repeat flip slice_scatter select_scatter where full full_like "
    "new_full zeros zeros_like new_zeros embedding gather index _unsafe_index index_select index_copy index_copy_ "
    "index_put index_put_ _scaled_mm"
) | {"prims::convert_element_type"}
# Each index along the first dimension of their results is computed from that index of their operands alone.
ROW_WISE = in_aten("mm addmm bmm baddbmm _int_mm _scaled_mm _weight_int4pack_mm _weight_int8pack_mm convolution")
ROW_WISE |= FUSED_ATTENTION | {f"{name}_backward" for name in FUSED_ATTENTION}
# These operands of theirs have no such rows, apart from a batched product's mat2.
SHARED_BY_ROWS = frozenset("mat2 weight bias scale_b scales qScaleAndZeros".split())
# The same holds for these, unless their `dim` is the first.
ALONG_A_DIMENSION = in_aten("sort topk cumsum cumprod")


# Higher-order ops

FUNCTIONALIZING_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")

TRITON_WRAPPERS = ("triton_kernel_wrapper_functional", "triton_kernel_wrapper_mutation")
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
LAUNCHERS = frozenset({*FUNCTIONALIZING_WRAPPERS, *TRITON_WRAPPERS, "out_dtype"})
