"""A reset Dynamo stands for a new process: nothing else remembers a trace."""

import pickle
import threading

import pytest
import torch
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

from fxpasses.cache.store import DiskStore
from fxpasses.frontend import GraphCache
from tests.frontend.custom_ops import bump, tag
from tests.frontend.harness import AtenRunner, Backend


class Storable:
    """A graph as its source code."""

    def __init__(self, gm):
        self.code = gm.code
        self.constants = {node.target: getattr(gm, node.target) for node in gm.graph.find_nodes(op="get_attr")}

    def __call__(self, args):
        scope = {"torch": torch, "device": torch.device}
        exec(self.code, scope)
        return list(scope["forward"](type("Constants", (), self.constants), *args))


@pytest.fixture
def start(tmp_path):
    """Compile and call as a new process would. Returns the result, and "hit" or "miss"."""

    def run(fn, *args, key="key", backward=False, dynamic=False, runner=Storable, split_ops=(), table=None):
        torch.compiler.reset()
        loaded = []
        backend = Backend(split_ops, table, runner=runner, cache=GraphCache(DiskStore(tmp_path), key, loaded.append))
        result = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
        if backward:
            result = torch.autograd.grad(result.sum(), args)
        assert len(loaded) + len(backend.graphs) == 1 + backward and not (loaded and backend.graphs)
        return result, "hit" if loaded else "miss"

    return run


def square(x):
    return (x @ x.t()).sin()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_a_second_start_skips_tracing(start, backward, dynamic):
    x = torch.randn(3, 4, requires_grad=backward)
    first, second, other = (start(square, x, key=key, backward=backward, dynamic=dynamic) for key in "aab")
    assert (first[1], second[1], other[1]) == ("miss", "hit", "miss")
    torch.testing.assert_close(second[0], first[0])


def test_a_mutating_custom_op_is_cached(start):
    def fn(cache, x):
        bump(cache[1], x)
        return tag(x, "cached")

    cache = torch.zeros(2)
    with torch.no_grad():
        assert [start(fn, cache, torch.ones(1), split_ops=["frontend::bump"])[1] for _ in range(2)] == ["miss", "hit"]
    assert cache.tolist() == [0, 2]


def test_assumptions_about_sizes_are_checked(start):
    def fn(x):
        return x.sin()

    # The branch is taken inside AOTAutograd, where Dynamo's own guards do not see it.
    table = {torch.ops.aten.sin.default: lambda x: x * (2 if x.shape[0] > 5 else 3)}
    for size, factor, expected in (8, 2, "miss"), (3, 3, "miss"), (9, 2, "hit"), (4, 3, "hit"):
        result, outcome = start(fn, torch.ones(size), dynamic=True, table=table)
        assert (result.tolist(), outcome) == ([factor] * size, expected)


def test_a_changed_op_is_not_served_stale(start):
    def define(library, dtype=torch.float32, tags=(), slope=1):
        library.define("op(Tensor x) -> Tensor", tags=tags)
        library.impl("op", lambda x: x.to(dtype, copy=True), "CPU")
        torch.library.register_fake("changing::op", lambda x: torch.empty_like(x, dtype=dtype), lib=library)
        torch.library.register_autograd("changing::op", lambda ctx, grad: grad * slope, lib=library)

    def run(backward=False, **changes):
        with torch.library._scoped_library("changing", "FRAGMENT") as library:
            define(library, **changes)
            x = torch.ones(2, requires_grad=backward)
            return start(lambda x: torch.ops.changing.op(x).float() + 1, x, backward=backward)

    assert [run()[1], run()[1]] == ["miss", "hit"]
    assert run(dtype=torch.float64)[1] == run(tags=(torch.Tag.cudagraph_unsafe,))[1] == "miss"
    assert [run(backward=True, slope=slope)[0][0].tolist() for slope in (2, 3)] == [[2, 2], [3, 3]]


def test_constants_and_settings_are_keyed(start):
    x = torch.ones(2, 2)
    for numbers in [1.0, 2.0], [1.0, 3.0]:
        assert start(lambda x, n=numbers: x * torch.tensor(n), x)[0][0].tolist() == numbers
    for dtype in torch.bfloat16, torch.float16:
        with torch.autocast("cpu", dtype):
            assert start(square, x)[0].dtype == dtype


@pytest.mark.parametrize("fn", [lambda x, s: x * s, lambda x, s: torch.nn.functional.leaky_relu(x, s)])
def test_a_python_float_is_never_frozen(tmp_path, fn):
    x = -torch.ones(2)
    for numbers in (0.5, 0.25), (0.5, 0.125, 0.25):
        torch.compiler.reset()
        backend = Backend(runner=Storable, cache=GraphCache(DiskStore(tmp_path), "key", lambda loaded: None))
        fast = torch.compile(fn, backend=backend, dynamic=True)
        assert [fast(x, number)[0].item() for number in numbers] == [-number for number in numbers]


def test_a_constant_attribute_is_keyed_by_value(start):
    def make(number):
        @torch.compiler.assume_constant_result
        def constant():
            return torch.full((2,), number)

        return lambda x: x + constant()

    assert [start(make(number), torch.zeros(2))[0].tolist() for number in (1.0, 2.0)] == [[1, 1], [2, 2]]


def test_what_cannot_be_pickled_is_quietly_not_stored(start, tmp_path, caplog):
    assert [start(square, torch.ones(2, 2), runner=AtenRunner)[1] for _ in range(2)] == ["miss", "miss"]
    assert not list(tmp_path.iterdir()) and not caplog.records


def test_a_failure_to_load_is_not_hidden(start, monkeypatch):
    start(square, torch.ones(2, 2))
    monkeypatch.setattr(Storable, "__setstate__", lambda self, state: 1 / 0, raising=False)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="ZeroDivisionError"):
        start(square, torch.ones(2, 2))


def test_other_backends_cache_as_before(start, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("inductor")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
    AOTAutogradCache._write_to_local_cache("theirs", pickle.dumps(TheirEntry()))
    found = []

    def runner(gm: fx.GraphModule):
        def look_up():
            found.append(AOTAutogradCache._lookup("theirs", True, False, [], {}, None))

        thread = threading.Thread(target=look_up)
        thread.start()
        thread.join()
        return Storable(gm)

    start(square, torch.ones(2, 2, requires_grad=True), backward=True, runner=runner)
    assert [type(entry) for entry, _ in found] == [TheirEntry] * 2
    assert [path.name for path in (folder / "aotautograd").iterdir()] == ["theirs"]


class TheirEntry:
    guards_expr = None


def test_programs_that_differ_in_one_word_have_keys_of_their_own(start):
    programs = [
        *(lambda x: x * 2, lambda x: x * 2.0, lambda x: x * 2j, lambda x: x * 3j, lambda x: x * True),
        *(lambda x: x * 0.0, lambda x: x * -0.0, lambda x: x[1:] + 1, lambda x: x[:1] + 1, lambda x: x[..., 1] + 1),
        *(lambda x: torch.max(x), lambda x: torch.min(x), lambda x: x.div(2, rounding_mode="floor")),
        *(lambda x: x.div(2, rounding_mode="trunc"), lambda x: x.to(torch.int8), lambda x: x.to(torch.uint8)),
    ]
    x = torch.arange(-3, 3)
    for expected in ("miss", "hit"):
        for program in programs:
            result, outcome = start(program, x)
            assert outcome == expected and result.equal(program(x))
