"""The disk cache through the whole backend: a change in any part of its key is a miss, and nothing else is."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import pytest
import torch
from torch import Tensor

import fxpasses
from fxpasses import cache
from fxpasses.backend import make_backend
from fxpasses.codegen.lower import decompositions, user_decompositions
from fxpasses.devices import InterpreterBackend, toolchain
from tests.comparing import same
from tests.processes import run_python


@torch.library.custom_op("keys::shift", mutates_args=())
def shift(x: Tensor, layer: str) -> Tensor:
    return x.roll(int(layer[-1]), -1)


shift.register_fake(lambda x, layer: torch.empty_like(x))


@torch.library.custom_op("keys::scale", mutates_args=())
def scale(x: Tensor) -> Tensor:
    return x * 2


scale.register_fake(lambda x: torch.empty_like(x))


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FXPASSES_CACHE_DIR", str(tmp_path / "cache"))


def model(activation=torch.tanh, number=2.0, constant=(1.0, 2.0, 3.0, 4.0, 5.0, 6.0), layer="layer1"):
    def fn(x, weight):
        return activation(shift(x @ weight, layer)) * number + torch.tensor(constant, dtype=x.dtype)

    return fn


@dataclass(frozen=True)
class Case:
    fn: object = model()
    x: object = lambda: torch.randn(4, 32)
    options: dict = field(default_factory=dict)
    context: object = ExitStack

    def run(self):
        """Compiles it afresh and checks the result. Returns what had to be done again: "trace", "lower" or neither."""
        torch.compiler.reset()
        x, records = self.x(), []
        weight = torch.randn(32, 6, dtype=x.dtype)
        options = {"interpret": True, "split_ops": ["keys::shift"]} | self.options
        before = fxpasses.stats()
        with self.context():
            backend = make_backend(lambda record, _: records.append(record))
            compiled = torch.compile(self.fn, backend=backend, options=options, dynamic=False)
            tolerance = 5e-2 if torch.is_autocast_enabled("cpu") else 1e-4
            same(compiled(x, weight), self.fn(x, weight), rtol=tolerance, atol=tolerance)
        after = fxpasses.stats()
        lowered = after.partitions_lowered > before.partitions_lowered
        if options.get("cache", True):
            assert (after.cache_hits - before.cache_hits, after.cache_misses - before.cache_misses) == (
                not lowered,
                lowered,
            )
        return "lower" if lowered else "trace" if "trace" in records[0].seconds else "nothing"


@contextmanager
def switched(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def tf32():
    matmul = torch.backends.cuda.matmul
    return switched(lambda: matmul.fp32_precision, lambda value: setattr(matmul, "fp32_precision", value), "tf32")


def deterministic():
    return switched(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True)


def card(**properties):
    target = replace(InterpreterBackend().target(torch.device("cpu")), **properties)
    return patch.object(InterpreterBackend, "target", lambda self, device: target)


CHANGES = {
    "an op": Case(fn=model(activation=torch.sin)),
    "a number": Case(fn=model(number=3.0)),
    "a shape": Case(x=lambda: torch.randn(5, 32)),
    "a stride": Case(x=lambda: torch.randn(32, 4).t()),
    "a dtype": Case(x=lambda: torch.randn(4, 32, dtype=torch.float64)),
    "the cuts": Case(options={"split_ops": ["keys::shift", "aten::tanh"]}),
    "templates": Case(options={"templates": ["decompose_k"]}),
    "autotune": Case(options={"autotune": True}),
    "verify": Case(options={"verify": True}),
    "capture": Case(options={"capture": False}),
    "autocast": Case(context=lambda: torch.autocast("cpu")),
    "precision": Case(context=tf32),
    "determinism": Case(context=deterministic),
    "the card's name": Case(context=lambda: card(name="another")),
    "the card's size": Case(context=lambda: card(processors=2)),
    "torch's version": Case(context=lambda: patch.object(torch, "__version__", type(torch.__version__)("2.99.0"))),
    "Triton's version": Case(context=lambda: patch.object(toolchain, "version_of", lambda package: "99")),
    "our source": Case(context=lambda: patch.object(toolchain, "source_digest", lambda: "edited")),
    "the backend's configuration": Case(context=lambda: patch.object(InterpreterBackend, "config", {"lanes": 2})),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_change_is_a_miss_and_its_undoing_a_hit(part):
    assert [case.run() for case in (Case(), CHANGES[part], Case())] == ["lower", "lower", "nothing"]


@pytest.mark.parametrize("changed", [model(constant=(1.0, 2.0, 3.0, 4.0, 5.0, 7.0)), model(layer="layer2")])
def test_a_constant_tensor_or_a_cuts_argument_is_not_taken_from_an_old_entry(changed):
    assert Case().run() == "lower"
    assert Case(fn=changed).run() != "nothing"


def test_options_that_leave_the_code_alone_are_not_in_the_key(tmp_path):
    assert Case().run() == "lower"
    assert Case(options={"max_recordings": 3, "max_recording_bytes": 1, "dump_dir": tmp_path}).run() == "nothing"


def test_the_cache_can_be_switched_off_and_cleared():
    assert [Case(options={"cache": False}).run() for _ in range(2)] == ["lower"] * 2
    assert cache.info().entries == 0
    assert [Case().run(), Case().run()] == ["lower", "nothing"]
    cache.clear()
    assert Case().run() == "lower"


def test_damaged_entries_are_written_again():
    Case().run()
    for entry in cache.info().path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-7])
    assert [Case().run(), Case().run()] == ["lower", "nothing"]


def test_only_the_table_entries_that_are_used_count(tmp_path):
    path, used = tmp_path / "table.json", "mm float32 a=4x32/32,1 b=32x6/6,1 fused=none"

    def run(entries):
        path.write_text(json.dumps({"version": 1, "cards": {"interpreter": entries}}))
        return Case(options={"lookup_table": path}).run()

    aten, split = {"template": "aten"}, {"template": "decompose_k", "block_k": 16, "k_split": 2}
    assert [run({}), run({}), run({"unused": aten})] == ["lower", "nothing", "trace"]
    assert [run({used: aten}), run({used: split}), run({used: split | {"warps": 2}})] == ["lower"] * 3
    assert run({used: split | {"warps": 2}, "unused": split}) == "trace"


def test_a_users_heuristic_bypasses_the_cache():
    Case().run()
    entries = cache.info().entries
    overridden = Case(context=lambda: fxpasses.override_heuristic("aten", lambda problem, target: []))
    assert [overridden.run(), overridden.run(), Case().run()] == ["lower", "lower", "nothing"]
    assert cache.info().entries == entries


def test_a_users_rule_is_keyed_by_its_effect():
    def run(when):
        return Case(options={"split_ops": ["keys::shift", fxpasses.Rule("aten::tanh", when=when)]}).run()

    assert [run(lambda x: True), run(lambda x: x.dim() == 2), run(lambda x: False)] == ["lower", "trace", "lower"]


def test_a_users_decomposition_is_keyed_by_its_effect():
    def run(decomposition):
        fxpasses.register_decomposition(scale)(decomposition)
        return Case(fn=model(activation=scale)).run()

    with patch.dict(user_decompositions.__globals__["_USERS"]):
        assert [run(lambda x: x * 2), run(lambda y: y * 2), run(lambda x: x + x)] == ["lower", "trace", "lower"]
    assert torch.ops.keys.scale.default not in decompositions()


def test_a_backward_compiled_under_other_settings_is_not_stored_with_its_trace():
    def lowered(context):
        torch.compiler.reset()
        x, before = torch.randn(4, 32, requires_grad=True), fxpasses.stats().partitions_lowered
        loss = torch.compile(lambda x: (x @ x.t()).sin().sum(), backend="fxpasses", options={"interpret": True})(x)
        with context:
            loss.backward()
        return fxpasses.stats().partitions_lowered - before

    assert [lowered(card(tf32=True)), lowered(ExitStack()), lowered(ExitStack())] == [2, 1, 0]


def test_layers_share_their_code_whatever_their_cuts_arguments(kernel_target):
    def stack(x, weights):
        for i, weight in enumerate(weights):
            x = x + shift(torch.nn.functional.rms_norm(x, (16,)) @ weight, f"layer{i}").tanh()
        return x

    def cost(layers):
        x, *weights = torch.randn(layers + 1, 16, 16, device=kernel_target.device).div(4).unbind()
        args, before = (x.clone(), [weight.clone() for weight in weights]), kernel_target.count("partitions_lowered")
        report = kernel_target.explain(stack, ["keys::shift"], {"cache": False})(*args)
        lowered = kernel_target.count("partitions_lowered") - before
        same(kernel_target.compile(stack, ["keys::shift"], dynamic=False)(*args), stack(*args), rtol=1e-3, atol=1e-3)
        return lowered, len(report.kernels)

    few = cost(2)
    assert few[0] == 3  # before the first cut, between two, and after the last
    assert cost(8) == few


COMPILE = """
import json, os, signal, sys, torch, fxpasses, fxpasses.backend

def compile_and_check(width, device="cpu"):
    def fn(x, weight):
        return (x @ weight).sort()[0].softmax(-1).cumsum(0).square()

    torch.manual_seed(0)
    x, weight = torch.randn(4, 32, device=device), torch.randn(32, width, device=device, requires_grad=True)
    options = {"interpret": device == "cpu", "split_ops": ["aten::sort"]}
    results = torch.compile(fn, backend="fxpasses", options=options, dynamic=False)(x, weight), fn(x, weight)
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), weight)) for y in results], rtol=1e-3, atol=1e-4)

def show_work():
    done = fxpasses.stats()
    print(json.dumps([done.cache_misses, done.partitions_lowered, done.kernels_compiled]))
"""


@pytest.mark.slow
def test_a_second_process_lowers_and_compiles_nothing(kernel_target, monkeypatch):
    def work(hash_seed, prelude=""):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        return json.loads(run_python("-c", f"{COMPILE}{prelude}\ncompile_and_check(6, {device!r}); show_work()"))

    device = kernel_target.device
    assert all(work("1"))
    unneeded = "viz", "partition.split", "codegen.schedule", "codegen.emit", "compiler.assembly"
    unimportable = f"sys.modules.update(dict.fromkeys('fxpasses.' + name for name in {unneeded}))"
    assert work("2", prelude=f"{unimportable}; fxpasses.passes.simplify = None  # nor does it trace") == [0, 0, 0]


# Forked, so that torch is imported once.
CROWD = """
def child(work):
    if (pid := os.fork()) == 0:
        work()
        sys.stdout.flush()
        os._exit(0)
    return pid

def die_between_writing_and_renaming():
    renames = iter([os.replace, os.replace, lambda *paths: os.kill(os.getpid(), signal.SIGKILL)])
    os.replace = lambda *paths: next(renames)(*paths)
    compile_and_check(7)

def again(width):
    compile_and_check(width)
    show_work()

torch.compile(lambda x: x + 1, backend="fxpasses", options={"interpret": True, "cache": False})(torch.ones(2))
fxpasses.diagnostics.counters.COUNTERS.__init__()  # that only warmed the imports up
crowd = [child(die_between_writing_and_renaming)] + [child(lambda: compile_and_check(6)) for _ in range(7)]
print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in crowd]), flush=True)
for width in (6, 7):
    assert os.waitpid(child(lambda: again(width)), 0)[1] == 0
"""


@pytest.mark.slow
def test_eight_processes_with_one_killed_leave_a_cache_that_works(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # CUDA does not survive a fork
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # nor do thread pools
    statuses, survivors, killed = map(json.loads, run_python("-c", COMPILE + CROWD).splitlines())
    assert statuses == [-9] + [0] * 7
    assert len(list(cache.info().path.glob("*-part"))) == 1
    assert survivors == [0, 0, 0] and all(killed)
