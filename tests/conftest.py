"""What every test gets: a private cache, a fresh Dynamo, a seed, and the targets to run on."""

import logging
from dataclasses import dataclass, field

import pytest
import torch

import fxpasses
from fxpasses.diagnostics.counters import Stats, stats

pytest.register_assert_rewrite("tests.comparing")


@dataclass(frozen=True)
class Target:
    """One way to run partitions: with ATen, in Triton's interpreter, or on a GPU."""

    name: str
    start: Stats = field(default_factory=stats)

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def uses_graphs(self):
        return self.name != "aten"

    def options(self, split_ops=(), options=None):
        interpret = {"interpret": True} if self.name == "interpret" else {}
        return {"split_ops": list(split_ops), **interpret, **(options or {})}

    def compile(self, fn, split_ops=(), options=None, **kwargs):
        return torch.compile(fn, backend="fxpasses", options=self.options(split_ops, options), **kwargs)

    def explain(self, fn, split_ops=(), options=None, **kwargs):
        return fxpasses.explain(fn, options=self.options(split_ops, options), **kwargs)

    def count(self, counter):
        """How far one of `fxpasses.stats()`'s counters has risen during this test."""
        return getattr(stats(), counter) - getattr(self.start, counter)

    def assert_replayed(self):
        """A right result from a silent fallback to uncaptured runs would prove nothing about replay."""
        if self.uses_graphs:
            assert self.count("replays") > 0, "no graph was replayed"


KERNEL_TARGETS = ["interpret", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["aten", *KERNEL_TARGETS])
def target(request):
    return Target(request.param)


@pytest.fixture(params=KERNEL_TARGETS)
def kernel_target(request):
    """The targets that run generated kernels, and record and replay them."""
    return Target(request.param)


@pytest.fixture(params=KERNEL_TARGETS[1:])
def cuda_target(request):
    return Target(request.param)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXPASSES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


def pytest_configure():
    # pytest gives a handler to each logger that does not propagate. On this one, a handler turns on torch's structured
    # tracing, which slows every compile and buries a failure under hundreds of empty lines.
    logging.getLogger("torch.__trace").propagate = True


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and none is available"))
