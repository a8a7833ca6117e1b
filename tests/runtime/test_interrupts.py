"""Ctrl-C at any line of the runtime leaves later calls right."""

import gc
import itertools
import sys

import pytest
import torch

from tests.comparing import same
from tests.runtime.custom_ops import HOST, MIX, mix, remember

pytestmark = pytest.mark.filterwarnings("ignore::fxpasses.FxpassesWarning")


def interrupted(call, line, modules=("fxpasses.runtime", "fxpasses.devices")):
    """Raises KeyboardInterrupt at the `line`th line that the runtime executes. False if the call ends first."""
    lines = itertools.count()

    def trace(frame, event, _):
        # Unlike a signal, a tracer can raise as a `with` block ends, which would leave the interpreter's lock held.
        if not frame.f_globals.get("__name__", "").startswith(modules) or frame.f_code.co_name == "to_interpret":
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_a_replay_whose_input_moves(target):
    def fn(x):
        return mix(x.sin() * 2) + x

    compiled, rows = target.compile(fn, split_ops=MIX), torch.randn(64, 16, device=target.device)
    for row in rows[20:24]:
        compiled(row)
    for line in itertools.count():
        if not interrupted(lambda: compiled(rows[24]), line):
            break
        for row in rows[20:23]:
            same(compiled(row), fn(row), f"after an interrupt at line {line}")
    assert line, "no line of the runtime was interrupted"
    uncaptured = target.count("uncaptured_runs")
    compiled(rows[20])
    assert target.count("uncaptured_runs") == uncaptured


def test_a_replay_that_changes_loans(kernel_target):
    def fn(x):
        return remember(x.sin()) + 1

    compiled = kernel_target.compile(fn, split_ops=["cases::remember"])
    rows = torch.randn(3, 16, device=kernel_target.device)
    HOST["seen"] = seen = []
    for row in rows:
        compiled(row)
    for line in itertools.count():
        if not interrupted(lambda: compiled(rows[0]), line, ("fxpasses.runtime.buffers", "fxpasses.runtime.replay")):
            break
        seen.clear()
        same([compiled(row) for row in rows], list(rows.sin() * 2 + 1), f"after an interrupt at line {line}")
        same(seen, list(rows.sin()), f"arguments after an interrupt at line {line}")
    assert line


def test_a_replay_at_another_size(kernel_target):
    """One partition serves the range, and the other has a recording for each size."""

    def fn(x):
        return mix(x - x.mean()).sort().values * 2

    compiled = kernel_target.compile(fn, split_ops=MIX, dynamic=True)
    first, second = (torch.randn(size, device=kernel_target.device) for size in (9, 14))
    for x in (first, second) * 2:
        compiled(x)
    for line in itertools.count(0, 1 if kernel_target.device == "cuda" else 3):
        compiled(first)
        if not interrupted(lambda: compiled(second), line):
            break
        x = (first, second)[line % 2]
        same(compiled(x), fn(x), f"after an interrupt at line {line}")
    assert line


def test_memory_that_grows(kernel_target, monkeypatch):
    def fn(x):
        y = x.sin()
        return mix(y - y.mean()) + y.cumsum(0)

    monkeypatch.setattr("fxpasses.runtime.streams._OUTGROWN_BYTES", 0)
    small, large = (torch.randn(size, device=kernel_target.device) for size in (7, 200))
    for line in itertools.count(0, 7):
        torch.compiler.reset()
        compiled = kernel_target.compile(fn, split_ops=MIX, dynamic=True)
        for x in (small, small, large):
            compiled(x)
        if not interrupted(lambda f=compiled: f(large), line, ("fxpasses.runtime.streams", "fxpasses.runtime.binding")):
            break
        same([compiled(x) for x in (small, large, small)], [fn(x) for x in (small, large, small)], atol=1e-4)
    assert line


@pytest.mark.parametrize("library_call", [torch.sort, lambda x: (x + 0 * torch.rand_like(x),)], ids=["plain", "random"])
def test_a_recording(kernel_target, library_call):
    """Each size is recorded anew, so each has another line interrupted."""

    def fn(x):
        return library_call(x.sin())[0] * 2

    compiled, modules = kernel_target.compile(fn, dynamic=True), ("fxpasses.runtime.re", "fxpasses.devices.cuda_graphs")
    compiled(torch.randn(500, device=kernel_target.device))
    for size in itertools.count(2):
        x = torch.randn(size, device=kernel_target.device)
        compiled(x)
        if not interrupted(lambda x=x: compiled(x), 5 * size, modules):
            break
        replays = kernel_target.count("replays")
        same([compiled(x), compiled(x)], [fn(x)] * 2, f"after an interrupt at line {5 * size}")
        assert kernel_target.count("replays") == replays + 2 and gc.isenabled()
    assert size > 10
