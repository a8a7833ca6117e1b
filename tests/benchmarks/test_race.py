"""The race's logic, on the CPU: who runs, what counts as right, who is compared with whom, and what a turn does."""

import argparse
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

pytest.importorskip("triton")  # the decoders' attention op is a Triton kernel

from benchmarks import chart, contenders, entrant, loading, race, wider_workloads, workloads
from benchmarks.catalog import CATALOG, WORKLOADS
from benchmarks.entrant import Entrant
from benchmarks.harness import WRONG, fault
from benchmarks.workers import Failure
from benchmarks.workloads import Call, Workload

TINY_DECODER = {"layers": 1, "vocab": 32, "width": 32, "hidden": 32, "heads": 2, "kv_heads": 1}


def row(contender, us=100.0, error=0.0, **more):
    return {"workload": "chain", "contender": contender, "us": us, "error": error, "weight_bytes": 0, **more}


def crashed(contender):
    return {"workload": "chain", "contender": contender, "failed": "RuntimeError: no"}


FAULTS = {
    "crash": crashed,
    "nan": lambda name: row(name, 1, math.nan),
    "no reference": lambda name: row(name, 1, 0.032, float32_failed="RuntimeError: no"),
    "far from float32": lambda name: row(name, 1, 0.032, float32_error=0.032, eager_error=0.005),
    "zeros": lambda name: row(name, 1, 1.0, float32_error=1.0, eager_error=0.6),
}


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("name", ["fxpasses", "fxpasses-whole", "fxpasses-tuned"])
def test_our_fault_fails_the_race_and_has_no_ratio(kind, name, capsys):
    rows = [row("eager"), FAULTS[kind](name)]
    assert race.conclude(rows) == 1
    assert f"FAILED: chain {name}: " in capsys.readouterr().out
    assert not race.standings(rows)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_peers_fault_is_shown_and_not_counted(kind, capsys):
    rows = [FAULTS[kind]("inductor"), row("piecewise", 200), row("fxpasses")]
    assert race.conclude(rows) == 0
    assert "Not counted: chain inductor: " in capsys.readouterr().out
    assert [one.peer["contender"] for one in race.standings(rows)] == ["piecewise"]


def test_pieces_meet_pieces_and_whole_meets_whole(capsys):
    times = {"eager": 900, "inductor": 300, "piecewise": 200, "inductor-whole": 150, "inductor-cd-whole": 120}
    rows = [
        row(name, us) for name, us in (times | {"fxpasses": 100, "fxpasses-whole": 60, "fxpasses-tuned": 1}).items()
    ]
    found = {one.label: one.peer["contender"] for one in race.standings(rows)}
    assert found == {"chain": "piecewise", "chain, whole": "inductor-cd-whole"}
    race.print_standings(rows)
    assert capsys.readouterr().out.splitlines()[-2].split()[:6] == ["chain", "100", "900", "200", "piecewise", "2.00"]
    picture = chart.draw({"card": "", "torch": "", "triton": "", "rows": rows})
    assert "2.00× piecewise, 9.00× eager" in picture and "2.00× inductor-cd-whole, 15.00× eager" in picture
    assert not race.standings([row("fxpasses"), row("inductor-whole")])


def test_the_means_are_over_every_row(capsys):
    times = {"fxpasses": 100, "inductor": 200, "fxpasses-whole": 50, "inductor-whole": 400}
    race.print_means([row(name) | {"us": us, "compile_s": us} for name, us in times.items()])
    printed = capsys.readouterr().out
    assert "geometric mean 4.00x the fastest peer, worst 2.00x (chain)" in printed and "0.25x Inductor's" in printed


def test_whole_drops_the_cuts():
    assert contenders.whole(lambda workload: workload.split_ops)(workloads.chain()) == ()


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        ("chain", ["eager", "piecewise", "fxpasses", "fxpasses-whole"]),
        ("serve", ["eager", "fxpasses", "fxpasses-whole"]),
        ("bert_b1", ["eager", "fxpasses"]),
    ],
)
def test_a_workload_gets_the_contenders_that_can_run_it(workload, expected):
    pairs = race.lineup(workload, ["eager-whole", "piecewise", "fxpasses", "fxpasses-whole"])
    assert [name for _, name in pairs] == expected


def test_heats_fit_and_keep_a_workloads_contenders_together():
    assert CATALOG.keys() == WORKLOADS.keys()
    lineups = [race.lineup(name, None) for name in CATALOG]
    heats = race.pack(lineups, 75)
    assert sorted(sum(heats, [])) == sorted(sum(lineups, []))
    assert all(race.fits(heat, 75) or heat in lineups for heat in heats)
    assert all(any(set(pairs) <= set(heat) for heat in heats) for pairs in lineups)
    assert {name for heat in heats for _, name in heat} <= contenders.CONTENDERS.keys()


@pytest.mark.parametrize("even_alone", [False, True])
def test_a_workload_out_of_memory_runs_again_alone(even_alone, monkeypatch):
    def run_heat(pairs, args):
        full = Failure.of(torch.OutOfMemoryError("CUDA out of memory."))
        return {p: full if p[0] == "flex" and (even_alone or len(pairs) > 1) else {"error": 0.0} for p in pairs}

    def add(labels, figures):
        added.append((labels["workload"], isinstance(figures, Failure)))
        return labels

    added = []
    monkeypatch.setattr(race, "run_heat", run_heat)
    race.race([[("flex", "fxpasses"), ("chain", "fxpasses")]], argparse.Namespace(top=0), SimpleNamespace(add=add))
    assert added == [("chain", False), ("flex", even_alone)]


@pytest.fixture
def enter(monkeypatch):
    """Makes an entrant on the CPU, whose contender is `wrap(model)`."""

    def make(make_workload, wrap=lambda model: model):
        monkeypatch.setitem(contenders.CONTENDERS, "trial", lambda workload: wrap(workload.model))
        return Entrant(make_workload, "trial")

    monkeypatch.setattr(entrant, "DEVICE", "cpu")
    monkeypatch.setattr(entrant, "reserved_mib", lambda: 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with torch.enable_grad():  # an entrant sets the mode for its whole process
        yield make


@pytest.mark.parametrize(("inputs", "timed"), [(8, [*range(8), *range(8), *range(4)]), (30, [*range(30)])])
def test_a_turn_rewinds_and_takes_the_inputs_in_order(inputs, timed, enter):
    log, numbers = [], iter(range(inputs))

    def model(x):
        log.append(int(x))
        return x

    def make_inputs():
        return (torch.tensor(float(next(numbers))),)

    one = enter(
        lambda: Workload(model, make_inputs, warmup_steps=7, rewind=lambda: log.append("rewind"), inputs=inputs)
    )
    one.compile()
    assert log == ["rewind", 5, *range(7), "rewind", 5]
    log.clear()
    one.time_round()
    assert log == ["rewind", *range(5), *timed]


def test_dynamic_marks_reach_the_contender(enter):
    graphs, sizes = [], iter(range(2, 10))

    def backend(gm, inputs):
        graphs.append(gm)
        return gm

    workload = Workload(lambda a, b: a + b + 1.0, lambda: workloads.dynamic_batch(next(sizes), 10))
    assert enter(lambda: workload, lambda model: torch.compile(model, backend=backend)).compile()["error"] == 0
    assert len(graphs) == 1


def test_an_optimizer_is_compared_by_its_changes_from_equal_state(enter, monkeypatch):
    def small():
        return nn.ModuleDict({"transformer": nn.ModuleDict({"ln_f": nn.LayerNorm(8)})})

    adamw = torch.optim.AdamW
    monkeypatch.setattr(wider_workloads, "gpt2", small)
    monkeypatch.setattr(torch.optim, "AdamW", lambda weights, lr, **_: adamw(weights, lr))  # capturable needs a GPU
    assert enter(wider_workloads.adamw).compile()["error"] == 0
    assert fault(enter(wider_workloads.adamw, lambda step: lambda x: torch.ones(8)).compile())


def dropping():
    model = Call(nn.Sequential(nn.Linear(8, 8), nn.Dropout()), lambda m, x: m(x).sum())
    return Workload(model, lambda: (torch.randn(4, 8),), trains=True, unchecked="dropout")


def test_dropout_with_other_masks_is_reported_as_not_compared_but_must_be_finite(enter, capsys):
    assert enter(dropping).compile()["error"] == 0
    redrawn = enter(dropping, lambda model: lambda x: model(x + 0 * torch.rand(4, 8)))
    assert race.conclude([row("fxpasses") | redrawn.compile()]) == 0
    assert "not compared: chain fxpasses: dropout" in capsys.readouterr().out
    assert "NaN" in fault(enter(dropping, lambda model: lambda x: model(x) * math.nan).compile())


def cancelling():
    """Adding 32 in bfloat16 rounds to steps of an eighth or more."""
    return Workload(lambda x: x + 32 - 32, lambda: (torch.randn(1000).bfloat16(),))


@pytest.mark.parametrize(("scale", "right"), [(1, True), (1.25, False)])
def test_a_large_error_passes_only_if_eagers_rounding_explains_it(scale, right, enter):
    found = enter(cancelling, lambda model: lambda x: x * scale).compile()
    assert found["error"] > WRONG and found["eager_error"] > WRONG
    assert (fault(found) is None) == right


def test_the_float32_run_ignores_autocast(enter):
    def make():
        model = Call(nn.Linear(8, 8), torch.autocast("cpu", torch.bfloat16)(lambda m, x: m(x)))
        return Workload(model, lambda: (torch.randn(4, 8),))

    one = enter(make)
    assert one.expected[0].dtype == torch.bfloat16 and one.observe_in_float32()[0].dtype == torch.float32


def test_a_captured_step_needs_cuts():
    assert race.lineup("bert_b1", ["fxpasses-captured"]) == [] != race.lineup("serve", ["fxpasses-captured"])


@pytest.mark.parametrize("make_workload", [workloads.chain, lambda: workloads.decode(2, TINY_DECODER)])
def test_a_saved_workload_is_loaded_and_checked(make_workload, enter, monkeypatch, tmp_path):
    monkeypatch.setattr(contenders, "DEVICE", "cpu")
    assert loading.prepare("fxpasses", tmp_path / "model.fxp", enter(make_workload))["file_mib"] > 0
    row = loading.first_result("fxpasses", tmp_path / "model.fxp", enter(make_workload))
    assert fault(row) is None and row["first_s"] > 0
