"""The work of compiling grows with the graph, and no faster. It is counted in Python calls, which no load changes."""

import cProfile
from collections import Counter

import pytest

from benchmarks import scaling

SIZE, GROWTH = 150, 3  # large enough that bounded searches have reached their bounds


def calls(name, size):
    gm = scaling.traced(name, size)
    with cProfile.Profile() as profile:
        scaling.compile_graph(gm)
    return Counter({entry.code: entry.callcount for entry in profile.getstats()})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cut_layers", "cat", "towers", "updates", "dense_norms", "skips"])
def test_calls_grow_in_step_with_the_nodes(name):
    calls(name, 4)  # imports and tables
    small, large = calls(name, SIZE), calls(name, GROWTH * SIZE)
    assert large.total() < 1.5 * GROWTH * small.total()
    # A cheap function that runs for every pair of nodes hides in the total until the graph is far larger.
    busy = [code for code, count in small.items() if count >= SIZE**2 / 4]
    assert not [code for code in busy if large[code] > 0.8 * GROWTH**2 * small[code]]
