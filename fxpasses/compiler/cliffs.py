"""Warns, while compiling, of what will be slower or otherwise than someone who comes from Inductor expects."""

from __future__ import annotations

from fxpasses.compat.inductor_config import inductor_setting
from fxpasses.diagnostics.notices import warn_once
from fxpasses.partition.plan import Plan

_PASSES = """pre_grad_custom_pass joint_custom_pre_pass joint_custom_post_pass
_pre_fusion_custom_pass _post_fusion_custom_pass custom_partitioner_fn
pre_grad_fusion_options post_grad_fusion_options add_pre_grad_passes freezing efficient_conv_bn_eval_fx_passes
b2b_gemm_pass permute_fusion decompose_mem_bound_mm reorder_for_compute_comm_overlap bucket_all_gathers_fx
bucket_reduce_scatters_fx bucket_all_reduces_fx _fuse_ddp_communication _micro_pipeline_tp""".split()


def warn_of_ignored_settings() -> None:
    for name in _PASSES:
        if inductor_setting(name) not in (None, False, {}, "none"):
            warn_once(
                f"torch._inductor.config.{name} is set, and would change the graph under Inductor, but fxpasses "
                "ignores it. Make that change to the model itself or in the option passes, or unset it."
            )


def warn_of_unfused_ops(plan: Plan, is_backward: bool) -> None:
    """The higher-order ops of a backward come of those of its forward, unless they have a reason of their own."""
    for reason in (reason for partition in plan.partitions for reason in partition.reasons):
        op, why = reason.detail.partition(" ")[0], reason.detail.partition(", because ")[2]
        if reason.kind in ("higher_order", "control_flow") and (why or not is_backward):
            warn_once(
                f"{op} runs unfused, one ATen op at a time and outside the CUDA graphs, which can be many times "
                f"slower than under Inductor. {f'That is because {why}.' if why else reason.hint}",
                reason.source,
            )
