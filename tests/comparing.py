"""Assertions that a compiled program behaves as it does in eager."""

import torch

LOG = []  # what the tests' custom ops did during the current call

CALLS = 6
EXACT = {"rtol": 0, "atol": 0}


def same(actual, expected, what="result", rtol=1e-4, atol=1e-5):
    """Asserts equal structure, shape, dtype, device and values; integers match exactly."""
    if isinstance(expected, (tuple, list)):
        assert len(actual) == len(expected), f"{what}: length {len(actual)} != {len(expected)}"
        for i, (a, e) in enumerate(zip(actual, expected)):
            same(a, e, f"{what}[{i}]", rtol, atol)
    elif isinstance(expected, torch.Tensor):
        if not (expected.is_floating_point() or expected.is_complex()):
            rtol = atol = 0
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m: f"{what}: {m}")
    else:
        assert actual == expected, f"{what}: {actual!r} != {expected!r}"


def check(compiled, fn, make_args, calls=CALLS, **tolerance):
    """Compares results, arguments and logged side effects with eager's, call by call.

    Results of the first calls are dropped, so their memory may be reused. Those of the last three are kept and
    compared once more at the end.
    """
    kept = []
    for step in range(calls):
        runs = []
        for f in (fn, compiled):
            torch.manual_seed(step)
            args = make_args(step)
            LOG.clear()
            runs.append((f(*args), args, list(LOG)))
        expected, actual = runs
        for i, what in enumerate(("result", "arguments", "side effects")):
            same(actual[i], expected[i], f"call {step} {what}", **tolerance)
        if step >= calls - 3:
            kept.append((actual, expected))
        del runs, actual
    for actual, expected in kept:
        same(actual, expected, "earlier call, after later calls", **tolerance)


def same_grads(module, reference, **tolerance):
    """Asserts that two copies of a module hold the same gradients."""
    for (name, p), q in zip(module.named_parameters(), reference.parameters()):
        same(p.grad, q.grad, f"gradient of {name}", **tolerance)
