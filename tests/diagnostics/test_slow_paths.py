"""No slow path is silent: each is counted by its reason, and one that lasts gives a single warning."""

import dataclasses
import threading
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import fxpasses
from tests.processes import ROOT
from tests.runtime.custom_ops import MIX, mixed


@contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    ours = [warning for warning in caught if warning.category is fxpasses.FxpassesWarning]
    assert all(warning.filename.startswith(str(ROOT / "tests")) for warning in ours)
    messages += [str(warning.message) for warning in ours]


def double(x):
    return x * 2


def ordered(x):
    return x.sort().values


def warnings_at(target, sizes, fn=ordered, **options):
    compiled = target.compile(fn, options=options, dynamic=True)
    with our_warnings() as messages:
        for size in sizes:
            compiled(torch.ones(size, device=target.device))
    return messages


def test_sizes_that_keep_changing(kernel_target):
    (message,) = warnings_at(kernel_target, range(2, 102))
    assert "sizes keep changing" in message and "aten::sort needs a recording for each exact size" in message
    assert "test_slow_paths.py" in message and "return x.sort()" in message
    assert kernel_target.count("uncaptured_reasons") == {"first_call": 1, "new_sizes": 99}


def test_sizes_that_share_recordings_say_nothing(kernel_target):
    assert not warnings_at(kernel_target, range(2, 102), double)


def test_recording_that_does_not_end(kernel_target):
    (message,) = warnings_at(kernel_target, [size for size in range(150, 2, -1) for _ in range(2)])
    assert "keeps being recorded" in message


def test_a_warm_up_of_every_size_and_a_rare_new_one_say_nothing(kernel_target):
    warm_up = [size for size in range(68, 1, -1) for _ in range(2)]
    assert not warnings_at(kernel_target, warm_up + [n for new in range(100, 140) for n in (new, *[5] * 12)])


def test_layers_that_share_a_graph_say_nothing(kernel_target):
    layers = [torch.nn.LayerNorm(4, device=kernel_target.device) for _ in range(40)]
    compiled = kernel_target.compile(lambda layer, x: layer(x), dynamic=True)
    with our_warnings() as messages, torch.no_grad():
        for rows in (3, 3, 2, 2):
            for layer in layers:
                compiled(layer, torch.ones(rows, 4, device=kernel_target.device))
    assert not messages
    assert kernel_target.count("uncaptured_reasons") == {"first_call": 1, "new_weights": 39, "new_sizes": 40}


def test_too_few_recordings(kernel_target):
    (message,) = warnings_at(kernel_target, [8, 4, 2] * 30, double, max_recordings=2)
    assert "raise the option max_recordings" in message
    assert kernel_target.count("uncaptured_reasons") == {"first_call": 1, "new_sizes": 2, "max_recordings": 29}


def test_capture_sizes_that_no_call_is_within(kernel_target):
    (message,) = warnings_at(kernel_target, [24] * 40, double, capture_sizes=[4, 8])
    assert "add a larger top" in message
    assert not warnings_at(kernel_target, [3, *[24] * 40], double, capture_sizes=[4, 9])


def test_too_little_memory(kernel_target):
    compiled = kernel_target.compile(mixed, MIX, {"max_recording_bytes": 8})
    with our_warnings() as messages:
        for _ in range(20):
            compiled(torch.ones(64, device=kernel_target.device))
    assert ["Raise the option max_recording_bytes" in message for message in messages] == [True]
    assert kernel_target.count("uncaptured_reasons") == {"first_call": 2, "max_recording_bytes": 38}
    assert kernel_target.count("uncaptured_runs") == 40


@pytest.mark.parametrize(("options", "reason"), [({"capture": False}, "capture_off"), ({"verify": True}, "verify")])
def test_what_was_asked_for_is_only_counted(kernel_target, options, reason):
    assert not warnings_at(kernel_target, range(2, 50), **options)
    assert kernel_target.count("uncaptured_reasons") == {reason: 48}


def test_a_new_thread_is_counted(kernel_target):
    compiled, x = kernel_target.compile(double), torch.ones(4, device=kernel_target.device)
    compiled(x)
    thread = threading.Thread(target=compiled, args=[x])
    thread.start()
    thread.join()
    assert kernel_target.count("uncaptured_reasons") == {"first_call": 1, "new_thread": 1}


def test_every_field_of_two_snapshots_subtracts():
    before = dataclasses.asdict(fxpasses.stats())
    torch.compile(double, backend="fxpasses", options={"interpret": True})(torch.ones(4))
    changes = {name: count - before[name] for name, count in dataclasses.asdict(fxpasses.stats()).items()}
    assert changes["uncaptured_reasons"] == {"first_call": 1} and changes["eager_calls"] == {}


def attend(q):
    return flex_attention(q * 2, q, q, lambda score, *at: torch.special.bessel_j0(score)) + 1


def choose(q):
    return torch.cond(q.sum() > 0, torch.sin, torch.cos, (q,)) + 1


@pytest.mark.parametrize(("fn", "op"), [(attend, "flex_attention"), (choose, "cond")])
def test_a_higher_order_op_that_runs_unfused(target, fn, op):
    compiled = target.compile(fn, fullgraph=True, dynamic=False)
    with our_warnings() as messages:
        for length in (16, 16, 32):
            compiled(torch.randn(1, 2, length, 16, device=target.device))
    (message,) = messages
    assert f"higher_order::{op} runs unfused" in message and "test_slow_paths.py" in message


@pytest.mark.parametrize(("name", "value"), [("joint_custom_post_pass", lambda graph: None), ("freezing", True)])
def test_an_ignored_setting_of_inductors(name, value):
    def two_graphs(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    with torch._inductor.config.patch({name: value}), our_warnings() as messages:
        torch.compile(two_graphs, backend="fxpasses")(torch.ones(4))
    (message,) = messages
    assert f"config.{name} is set" in message
