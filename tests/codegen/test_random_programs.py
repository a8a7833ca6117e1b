"""Random programs agree with eager exactly: results, strides, aliasing and what they write to their inputs."""

import os

import pytest

from tests.codegen.contract import copy_of, difference
from tests.codegen.random_programs import SIZES, generate, make_inputs
from tests.comparing import EXACT, same

PROGRAMS = int(os.environ.get("FXPASSES_TEST_PROGRAMS", "30"))  # raise it for a longer search


def check_program(target, seed, all_sizes, dynamic):
    program = generate(seed)
    print(program.source)  # pytest shows it on a failure
    function = program.function()
    compiled = target.compile(function, fullgraph=True, dynamic=dynamic)
    for sizes in all_sizes:
        theirs = make_inputs(sizes, target.device)
        ours = copy_of(theirs)
        actual, expected = (compiled(*ours), ours), (function(*theirs), theirs)
        same(actual, expected, f"sizes {sizes}", **EXACT)
        assert difference(actual, expected) is None


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_static_sizes(kernel_target, seed):
    check_program(kernel_target, seed, [SIZES[seed % len(SIZES)]] * 3, dynamic=False)


@pytest.mark.parametrize("seed", range(10_000, 10_000 + PROGRAMS // 2))
def test_dynamic_sizes(kernel_target, seed):
    check_program(kernel_target, seed, [*SIZES, SIZES[1]], dynamic=True)
