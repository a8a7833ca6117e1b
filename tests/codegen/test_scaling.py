"""The work of compiling grows with the graph, and no faster. It is counted in Python calls, which no load changes."""

import cProfile

import pytest

from benchmarks import scaling

SIZE, GROWTH = 60, 3


def calls(name, size):
    gm = scaling.traced(name, size)
    with cProfile.Profile() as profile:
        scaling.compile_graph(gm)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cat", "towers", "updates", "dense_norms", "skips"])
def test_calls_grow_in_step_with_the_nodes(name):
    calls(name, 4)  # imports and tables
    assert calls(name, GROWTH * SIZE) < 1.5 * GROWTH * calls(name, SIZE)
