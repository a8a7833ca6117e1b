"""Random programs agree with eager exactly at the edges of every range, whatever the spare memory holds."""

import os
import random

import pytest
import torch

from tests.codegen.random_programs import FAMILIES, INDEXED_WRITES, PRODUCTS, SCATTERS, generate, make_inputs
from tests.comparing import EXACT, same
from tests.runtime.custom_ops import MIX

# Raise it for a longer search. The interpreter is slow, so a machine with no GPU tries fewer.
PROGRAMS = int(os.environ.get("FXPASSES_TEST_PROGRAMS", "18" if torch.cuda.is_available() else "6"))
CUTS = ["torch.ops.cases.mix({a} * 2.0)"]
KINDS = [*FAMILIES, (PRODUCTS, 5), (SCATTERS, 2), (INDEXED_WRITES, 2), (CUTS, 2)]
# Which dimensions of each input are the first size, and which the second
DIMENSIONS = [((1,), (2,)), ((0,), (1,)), ((), (0,)), ((0,), ()), ((0,), (1,))]
OPTIONS = [{}, {"templates": ["aten"]}, {"capture_sizes": [6, 11, 24], "templates": ["aten", "decompose_k"]}]


def sizes_for(seed, tops):
    """Each top, the size above it, and the one below. Every other program has a second symbol."""
    rng = random.Random(seed)
    firsts = [size for top in tops for size in (top - 1, top, top + 1)]
    seconds = [7, 8, 9, 10] if seed % 2 else [8]
    return [(first, rng.choice(seconds), 3) for first in rng.sample(firsts, len(firsts))]


@pytest.mark.parametrize("seed", range(20_000, 20_000 + PROGRAMS))
@torch._dynamo.config.patch(recompile_limit=64)
def test_sizes_around_every_edge(kernel_target, poison, seed):
    options = OPTIONS[seed % len(OPTIONS)]
    all_sizes = sizes_for(seed, options.get("capture_sizes", [4, 8, 16, 32]))
    program = generate(seed, 9, KINDS, all_sizes)
    print(program.source)  # pytest shows it on a failure
    function = program.function()
    compiled = kernel_target.compile(function, MIX, options, fullgraph=True)
    for sizes in all_sizes * 2:
        theirs = make_inputs(sizes, kernel_target.device)
        ours = [poison.guarded(tensor) for tensor in theirs]
        for tensor, (first, second) in zip(ours, DIMENSIONS):
            torch._dynamo.maybe_mark_dynamic(tensor, [*first, *second * (seed % 2)])
        poison.spread()
        same((compiled(*ours), ours), (function(*theirs), theirs), f"sizes {sizes}", **EXACT)
        poison.check_guards()
    kernel_target.assert_replayed()
