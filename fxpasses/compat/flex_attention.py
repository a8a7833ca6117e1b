"""The block mask, as `flex_attention` hands it to its higher-order op.

Needs: The order of the tuple that BlockMask.as_tuple gives.
Why: Kernels visit only the blocks that it lists.
Versions: torch 2.11 to 2.16.
Probe: The tuple's length and its last item, on each use.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from fxpasses.compat.probing import private_apis_for

_EVERYTHING = 1 << 30  # the size of the one block of a call that has no block mask


class Blocks(NamedTuple):
    counts: Any
    entries: Any
    all_shown: bool


class BlockLists(NamedTuple):
    by_queries: list[Blocks]
    by_keys: list[Blocks]
    queries: Any  # in a block
    keys: Any
    mask_mod: fx.GraphModule


@private_apis_for("reading a block mask")
def read_block_mask(items: Sequence[Any]) -> BlockLists:
    *_, queries, keys, mask_mod = items
    if len(items) < 13 or not isinstance(mask_mod, fx.GraphModule):
        raise TypeError("BlockMask.as_tuple has another layout")

    def lists(start: int) -> list[Blocks]:
        found = [Blocks(items[start + 2], items[start + 3], True), Blocks(items[start], items[start + 1], False)]
        return [each for each in found if each.counts is not None and (queries, keys) != (_EVERYTHING,) * 2]

    return BlockLists(lists(2), lists(6), queries, keys, mask_mod)
