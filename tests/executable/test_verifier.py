from dataclasses import replace

import pytest

import fxpasses
from fxpasses.executable import verify_executable
from fxpasses.executable.definition import Output
from fxpasses.executable.formulas import Formula
from tests.conftest import Target


def rehomed(executable, old, **changes):
    buffers = {root: replace(it, **changes) if it.home == old else it for root, it in executable.buffers.items()}
    return replace(executable, buffers=buffers)


def with_small_scratch(executable):
    buffers = executable.plans[-1].buffers
    return with_last_plan(
        executable, tuple, buffers=[replace(b, nbytes=1) if b.role == "scratch" else b for b in buffers]
    )


def with_last_plan(executable, change, **changes):
    *stages, last = executable.stages
    *steps, run = last.steps
    run = replace(run, plan=replace(run.plan, steps=tuple(change(run.plan.steps)), **changes))
    return replace(executable, stages=(*stages, replace(last, steps=(*steps, run))))


def with_first_launch(executable, **changes):
    return with_last_plan(executable, lambda steps: (replace(steps[0], **changes), *steps[1:]))


FAULTS = {
    "before it exists": lambda it: replace(it, stages=it.stages[::-1]),
    "again": lambda it: replace(it, stages=it.stages * 2),
    "does not exist": lambda it: replace(it, outputs=(Output(99),)),
    "has no buffer": lambda it: replace(it, buffers={}),
    "must end in a launch plan": lambda it: replace(it, stages=tuple(replace(s, kind="cut") for s in it.stages)),
    "nothing gives the value of s": lambda it: replace(it, symbols=(replace(it.symbols[0], needed=False),)),
    "outside its range": lambda it: replace(it, symbols=(replace(it.symbols[0], high=2),)),
    "is private, but is seen": lambda it: rehomed(it, "shared", home="private", pool=None),
    "is shared, but is seen": lambda it: rehomed(it, "escaping", home="shared", pool=7),
    "while that is in use": lambda it: rehomed(it, "private", home="shared", pool=0),
    "is not as a launch plan writes it": lambda it: rehomed(it, "private", nbytes=1),
    "shares memory with an input that": lambda it: replace(it, outputs=(replace(it.outputs[0], alias_of=99),)),
    "a stage that is not captured": lambda it: replace(it, references={"cut_0": it}),
    "fewer bytes": with_small_scratch,
    "no target": lambda it: replace(it, target=None),
    "does not come before it": lambda it: with_first_launch(it, after=(1,)),
    "do not fit": lambda it: with_first_launch(it, args=()),
    "nothing gives the value of t": lambda it: with_first_launch(it, programs=Formula("t + 1")),
    "before a library call has made it": lambda it: with_last_plan(it, lambda s: [replace(s[-1], after=())]),
}


def test_each_fault_is_found_and_named(compile_decoder):
    executable = verify_executable(compile_decoder(Target("interpret")))
    for message, damage in FAULTS.items():
        with pytest.raises(fxpasses.CompileError, match=message):
            verify_executable(damage(executable))
