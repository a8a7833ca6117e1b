"""Real widths fit in each card's shared memory, and a choice that does not gives way. No GPU is needed."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fxpasses
from benchmarks import sweep
from benchmarks.families import FAMILIES
from benchmarks.sweep import CARDS, HEADS, MODES, WEIGHTS, Offline
from fxpasses import devices

LARGE = {"block_m": 128, "block_n": 128, "block_k": 16, "stages": 1}
SMALL = LARGE | {"block_m": 64, "block_n": 64}
# LARGE's operands take 8 KiB, so it looks fine. Only compiling shows that storing its result takes 16 KiB.
TIGHT = replace(CARDS["A10"], shared_memory=12 << 10)


class Watched(Offline):
    def __init__(self, card):
        super().__init__("card", card)
        self.compiled, self.launched = [], []

    def compile(self, source, variant, device):
        self.compiled.append(binary := super().compile(source, variant, device))
        return binary

    def launch(self, task, stream):
        self.launched.append(task.function)


@pytest.fixture
def project(monkeypatch):
    """Compiles products of one input for a card, and gives the report and the backend."""

    def project(card, rows, columns=(2048, 512, 512), **options):
        monkeypatch.setattr("fxpasses.runtime.kernels._LOADED", {})  # so that each kernel is compiled, and thus seen
        monkeypatch.setitem(devices._BACKENDS, "cpu", backend := Watched(card))
        x, *weights = (torch.zeros(count, 2048, dtype=torch.bfloat16) for count in (rows, *columns))
        explain = fxpasses.explain(lambda: [F.linear(x, w) for w in weights], options={"cache": False, **options})
        return explain(), backend

    return project


def most(binaries):
    return max(binary.shared_memory for binary in binaries)


@pytest.mark.parametrize("rows", [2, 16, 17, 33, 64, 128])
@pytest.mark.parametrize("card", ["H100", "A10"])
def test_q_k_and_v_fit_together(project, card, rows):
    options = {"templates": ["tiled"]} if (card, rows) == ("A10", 128) else {}  # or cuBLAS would get all three
    report, backend = project(CARDS[card], rows, **options)
    assert len(report.products) == 3 and any(kernel.template for kernel in report.kernels)
    assert most(backend.launched) <= CARDS[card].shared_memory


def test_a_choice_whose_launch_does_not_fit_gives_way(project):
    with fxpasses.override_heuristic("tiled", lambda problem, target: [LARGE, SMALL]):
        roomy, _ = project(CARDS["A10"], 128, templates=["tiled"])
        report, backend = project(TIGHT, 128, templates=["tiled"])
    assert [product.parameters["block_m"] for product in roomy.products] == [LARGE["block_m"]] * 3
    assert [product.parameters["block_m"] for product in report.products] == [SMALL["block_m"]] * 3
    assert most(backend.launched) <= TIGHT.shared_memory < most(backend.compiled)
    assert {kernel.name for kernel in report.kernels} == {binary.name for binary in backend.launched}


def table_with(parameters, folder):
    key, path = "mm bfloat16 a=128x2048/2048,1 b=2048x512/1,2048 fused=none", folder / "table.json"
    path.write_text(json.dumps({"version": 1, "cards": {"card": {key: {"template": "tiled", **parameters}}}}))
    return path


def test_a_table_entry_whose_launch_does_not_fit_gives_way_with_a_warning(project, tmp_path):
    path = table_with(LARGE, tmp_path)
    report, _ = project(CARDS["A10"], 128, [512], lookup_table=path)
    assert [product.origin for product in report.products] == ["table"]
    with pytest.warns(fxpasses.FxpassesWarning, match="b=2048x512.*its launch needs .* shared memory"):
        report, _ = project(TIGHT, 128, [512], lookup_table=path)
    assert [product.origin for product in report.products] == ["heuristic"]


@pytest.mark.filterwarnings("error::fxpasses.FxpassesWarning")
def test_a_table_entry_is_not_blamed_for_its_sibling(project, tmp_path):
    with fxpasses.override_heuristic("tiled", lambda problem, target: [LARGE, SMALL]):
        report, _ = project(TIGHT, 128, [2048, 512], templates=["tiled"], lookup_table=table_with(SMALL, tmp_path))
    chosen = [(product.origin, product.parameters["block_m"]) for product in report.products]
    assert chosen == [("heuristic", SMALL["block_m"]), ("table", SMALL["block_m"])]


def test_a_sample_is_repeatable_and_touches_everything():
    families = [*FAMILIES, *HEADS, *WEIGHTS]
    cases = sweep.sample(sweep.all_cases(), len(families), seed=1)
    assert cases == sweep.sample(sweep.all_cases(), len(families), seed=1)
    assert [{getattr(case, part) for case in cases} for part in ("family", "card", "mode")] == [
        set(known) for known in (families, CARDS, MODES)
    ]


def swept(tmp_path, *flags):
    pytest.importorskip("transformers")
    status = sweep.main([*flags, "--jobs", "1", "--json", str(tmp_path / "sweep.json")])
    return status, json.loads((tmp_path / "sweep.json").read_text())


@pytest.mark.slow
def test_a_sample_of_the_sweep(tmp_path):
    status, outcomes = swept(tmp_path, "--sample", "3", "--seed", "1")
    assert [outcome["error"] for outcome in outcomes] == [None] * 3 and status == 0
    for outcome in outcomes:
        assert outcome["kernels"] and outcome["shared_memory"] <= CARDS[outcome["case"]["card"]].shared_memory


@pytest.mark.slow
def test_the_widest_heads_fit_the_smallest_card(tmp_path):
    status, (outcome,) = swept(tmp_path, "--families", "heads-256", "--rows", "1", "--cards", "A10")
    assert status == 0 and any(name.startswith("split_keys") for name in outcome["kernels"])


@pytest.mark.slow
def test_narrow_weights_compile_with_and_without_fp8(tmp_path):
    flags = "--families", "weights-nf4,weights-both", "--rows", "1,16", "--cards", "A100,H100"
    status, outcomes = swept(tmp_path, *flags)
    assert status == 0 and len(outcomes) == 8


@pytest.mark.slow
def test_the_sweep_fails_on_a_card_that_nothing_fits(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(CARDS, "A10", replace(CARDS["A10"], shared_memory=0))
    status, (outcome,) = swept(tmp_path, "--families", "gpt2", "--rows", "4096", "--cards", "A10")
    assert status == 1 and "shared memory" in outcome["error"]
    assert "FAILED gpt2 bf16 M=4096 A10" in capsys.readouterr().out
