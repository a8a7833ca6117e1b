"""The passes, in the order in which they run. Each changes a graph in place, and keeps its fake values right."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import fx

from fxpasses.ops.cuts import CutSet
from fxpasses.passes.attention_operands import read_keys_in_place
from fxpasses.passes.channels_last import keep_channels_last
from fxpasses.passes.data_checks import explain_checks_of_data
from fxpasses.passes.dead_code import remove_dead_code
from fxpasses.passes.effect_tokens import unwrap_effects
from fxpasses.passes.flex import admit_flex_attention
from fxpasses.passes.heads import fix_head_sizes, share_repeated_heads
from fxpasses.passes.integer_products import unwrap_integer_products
from fxpasses.passes.literals import fold_literals
from fxpasses.passes.masks import simplify_attention_masks
from fxpasses.passes.pooled_inputs import forget_pooled_inputs
from fxpasses.passes.redundancy import remove_redundancy
from fxpasses.passes.reinplace import reinplace_writes
from fxpasses.passes.scalars import move_scalars
from fxpasses.passes.scattered_sums import scatter_into_sums
from fxpasses.passes.strided_views import rebase_as_strided

Pass = Callable[[fx.GraphModule, CutSet], None]

# On Dynamo's graph, before AOTAutograd chooses attention's kernel and its backward.
BEFORE_TRACING: tuple[Pass, ...] = (
    explain_checks_of_data,
    simplify_attention_masks,
    share_repeated_heads,
    fix_head_sizes,
)

# On the forward and the backward together, so that one value is not saved twice.
ON_JOINT_GRAPH: tuple[Pass, ...] = (remove_redundancy, keep_channels_last, forget_pooled_inputs)

# On each ATen graph, before it is partitioned.
BEFORE_PARTITIONING: tuple[Pass, ...] = (
    unwrap_effects,
    unwrap_integer_products,
    fold_literals,
    move_scalars,
    rebase_as_strided,
    scatter_into_sums,
    read_keys_in_place,
    keep_channels_last,
    remove_dead_code,
    # Before anything is merged, tensors share memory only where they do in eager, so a mutating op may see that.
    reinplace_writes,
    remove_redundancy,
    remove_dead_code,
    admit_flex_attention,
)
_MOVING_READS = (fold_literals, move_scalars, scatter_into_sums, read_keys_in_place, keep_channels_last)

# These alone leave each op called as it will be.
UNWRAPPING: tuple[Pass, ...] = (unwrap_effects, reinplace_writes)


def run_passes(
    passes: Sequence[Pass], gm: fx.GraphModule, cuts: CutSet, log: list[tuple[str, str]] | None = None
) -> None:
    """`log` gains each pass's name, with the graph's text after it."""
    for each in passes:
        each(gm, cuts)
        list_graph(each.__name__, gm, log)


def list_graph(name: str, gm: fx.GraphModule, log: list[tuple[str, str]] | None) -> None:
    if log is not None:
        log.append((name, gm.print_readable(print_output=False, include_stride=True)))


def simplify(
    gm: fx.GraphModule, cuts: CutSet, log: list[tuple[str, str]] | None = None, is_functional: bool = True
) -> None:
    """Makes one of AOTAutograd's graphs ready for the partitioner. A user's pass may have added writes to it."""
    run_passes([it for it in BEFORE_PARTITIONING if is_functional or it not in _MOVING_READS], gm, cuts, log)
    gm.recompile()
