"""Random programs with views, writes and cuts agree with eager exactly, once loaded and once built again."""

import io
import os
import warnings

import pytest
from torch.export import Dim

import fxpasses
from tests.codegen.random_programs import generate, make_inputs
from tests.comparing import EXACT, same
from tests.runtime.custom_ops import MIX
from tests.runtime.test_range_properties import DIMENSIONS, KINDS

PROGRAMS = int(os.environ.get("FXPASSES_TEST_PROGRAMS", "4"))
SIZES = [(rows, 8, 3) for rows in (7, 7, 7, 5, 9, 11)]


@pytest.mark.parametrize("seed", range(30_000, 30_000 + PROGRAMS))
def test_a_saved_program(kernel_target, seed):
    program = generate(seed, 9, KINDS, SIZES)
    print(program.source)  # pytest shows it on a failure
    function, device = program.function(), kernel_target.device
    shapes = [dict.fromkeys(first, Dim.AUTO(max=12)) for first, _ in DIMENSIONS]
    options = kernel_target.options(MIX)
    fast = fxpasses.compile(function, make_inputs(SIZES[0], device), dynamic_shapes=shapes, options=options)
    fxpasses.save(fast, file := io.BytesIO())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(compiled again|16 bytes)", fxpasses.FxpassesWarning)
        for model in fxpasses.load(file), fxpasses.load(file, options={"templates": ["aten"]}):
            for sizes in SIZES:
                ours, theirs = make_inputs(sizes, device), make_inputs(sizes, device)
                for own, other in zip(ours, theirs):
                    own.copy_(other)
                try:
                    same((model(*ours), ours), (function(*theirs), theirs), f"sizes {sizes}", **EXACT)
                except fxpasses.InputError:  # the export may hold only for sizes like its example's
                    assert sizes != SIZES[0]
    kernel_target.assert_replayed()
