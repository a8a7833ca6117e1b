"""Where torch, Triton or Python differs from what we assume, there is a slower way that is safe, or a clear error."""

import pytest
import torch

import fxpasses
from fxpasses.runtime import references
from tests.comparing import same
from tests.processes import run_python
from tests.runtime.custom_ops import HOST, remember


@pytest.fixture
def blind_counts(monkeypatch):
    """Reference counts that never show a holder."""
    caches = references.counts_work, references.fingerprint_function
    monkeypatch.setitem(references.NAMES, "refs", lambda value: 2)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_without_reference_counts_nothing_is_reused(kernel_target, blind_counts):
    compiled = kernel_target.compile(lambda x: remember(x.sin()) + 1, ["cases::remember"])
    rows, HOST["seen"] = torch.randn(6, 8, device=kernel_target.device), []
    with pytest.warns(fxpasses.FxpassesWarning, match=r"torch 2\..* does not allow reading from reference counts"):
        results = [compiled(row) for row in rows]
    same((results, HOST["seen"]), (list(rows.sin() * 2 + 1), list(rows.sin())))
    kernel_target.assert_replayed()


def test_a_missing_name_is_an_error_with_the_version_and_the_feature(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "_debug_get_cache_entry_list")
    monkeypatch.setattr(torch._dynamo.eval_frame, "_debug_get_cache_entry_list", lambda code: [])
    with pytest.raises(fxpasses.VersionError, match=rf"torch {torch.__version__[:4]}.* needs for `explain`.*Upgrade"):
        fxpasses.explain(lambda x: x + 1)(torch.ones(2))


def test_an_error_of_the_users_is_left_as_it_is():
    broken = torch.compiler.disable(lambda x: x.no_such_method())
    with pytest.raises(AttributeError, match="no_such_method"):
        fxpasses.explain(lambda x: broken(x + 1))(torch.ones(2))


WITHOUT_SHORTCUTS = """
import warnings, torch, torch._dynamo
guards = torch._C._dynamo.guards
del guards._reinterpret_tensor, guards.TensorGuards, guards._empty_strided_cpu
with warnings.catch_warnings(record=True) as caught:
    import fxpasses
    from tests.comparing import check
    from tests.runtime.custom_ops import MIX, mix

    def fn(x):
        return mix(x.sin()[1:].t()).sort().values + 1

    torch.manual_seed(0)
    fast = torch.compile(fn, backend="fxpasses", options={"interpret": True, "split_ops": MIX})
    check(fast, fn, lambda step: (torch.randn(4, 5),))
assert fxpasses.stats().replays
print(*(warning.message for warning in caught if warning.category is fxpasses.FxpassesWarning))
"""


@pytest.mark.slow
def test_missing_shortcuts_have_slower_ways():
    printed = run_python("-c", WITHOUT_SHORTCUTS)
    assert "quick views" in printed and "comparing layouts" in printed
