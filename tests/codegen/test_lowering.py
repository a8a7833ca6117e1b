"""The lowering rules at their edges: special values, every dtype, bad indices, huge tensors and users' own ops."""

import pytest
import torch

from fxpasses.codegen import compiler
from fxpasses.codegen.ir.values import DTYPES
from fxpasses.codegen.lower import pointwise
from fxpasses.devices import InterpreterBackend
from tests.codegen import contract

aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")
SM_90 = ("cuda", 90, 32)


def short(dtype):
    return str(dtype).removeprefix("torch.")


def check(target, function, *inputs, library_calls=(), **settings):
    """Holds each of the function's named results to the contract. All but `library_calls` must be generated."""
    ours, theirs, results = contract.copy_of(inputs), contract.copy_of(inputs), {}
    report = target.explain(lambda *args: results.update(function(*args)), fullgraph=True, **settings)(*ours)
    expected, reference = function(*theirs), function(*contract.widened(inputs))
    scale = contract.largest(inputs)
    faults = {
        name: contract.difference((results[name], ours), (expected[name], theirs), (reference[name], theirs), scale)
        for name in expected
    }
    assert {name: fault for name, fault in faults.items() if fault} == {}
    assert {name.removeprefix("aten::").split(".")[0] for name in report.library_calls} == set(library_calls)
    assert not any(partition.is_cut for plan in report.plans for partition in plan.partitions)
    return report


@pytest.fixture
def built(monkeypatch):
    """Each kernel that the interpreter is given, with its variant."""
    seen, original = [], InterpreterBackend.compile

    def compile(self, source, variant, device):
        seen.append((source, variant))
        return original(self, source, variant, device)

    monkeypatch.setattr(InterpreterBackend, "compile", compile)
    return seen


def edge_values(dtype):
    if dtype.is_floating_point:
        return torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 7, -20, 1e-3, INF, -INF, NAN], dtype=dtype)
    if dtype == torch.bool:
        return torch.tensor([False, True])
    return torch.tensor([0, 1, -1, 2, -3, 7, 8, 31, 64, torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1]).to(dtype)


def accepts(function, *args):
    try:
        function(*args)
    except (RuntimeError, TypeError):
        return False
    return True


def every_operation(a, b):
    """A function that applies each row of the elementwise tables, each cast and each reduction that eager allows."""
    divisor = {aten.floor_divide, aten.remainder, aten.fmod}  # an integer may not be divided by zero
    calls = {}
    for op in {**pointwise.ARITHMETIC, **pointwise.PREDICATES}:
        forms = [lambda a, b, op=op: op(a, b), lambda a, b, op=op: op(a)]
        if op in divisor and not a.is_floating_point():
            forms = [lambda a, b, op=op: op(a, b | 1)]
        calls |= {str(op): form for form in forms if accepts(form, a, b)}
    for dtype in DTYPES:  # a float that is out of an integer's range converts to anything
        tame = a.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool
        calls[short(dtype)] = lambda a, b, dtype=dtype, tame=tame: (a.nan_to_num(0, 0, 0) if tame else a).to(dtype)
    for name in ("sum", "prod", "amax", "amin", "argmax", "argmin", "any", "all", "cumsum", "cumprod"):
        calls[name] = lambda a, b, name=name: getattr(torch.where(a > b, a, b), name)(1)
    calls = {name: call for name, call in calls.items() if accepts(call, a, b)}
    return lambda a, b: {name: call(a, b) for name, call in calls.items()}


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_every_operation_is_right_at_the_edges_and_builds(kernel_target, built, dtype):
    values = edge_values(dtype).to(kernel_target.device)
    a, b = (grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij"))
    integer = not dtype.is_floating_point and dtype != torch.bool
    check(kernel_target, every_operation(a, b), a, b, library_calls=["pow"] * integer)
    for source, variant in built:  # the interpreter accepts much that the compiler does not
        assert compiler.compile_binary(source, variant, SM_90).code
