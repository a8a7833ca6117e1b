"""What a release wrote opens whole. That release wrote these files for the model of model.py."""

import json
import pickle
import shutil
from pathlib import Path

import torch

import fxpasses
from fxpasses.cache.store import open_store
from tests.released.model import CUT, Model

FOLDER = Path(__file__).parent / "c1a5a46"


def unpickled(name):
    return pickle.loads((FOLDER / name).read_bytes())


def test_a_plan_as_json_and_as_a_pickle():
    text = (FOLDER / "plan.json").read_text("utf-8")
    plan = fxpasses.Plan.from_json(text)
    assert plan == unpickled("plan.pickle") and plan.to_dict() == json.loads(text)
    assert "is named as a cut" in str(plan) and "sigmoid" in fxpasses.to_dot(plan).source


def test_a_split_module():
    split, model, x = unpickled("split.pickle"), Model(), torch.randn(5, 4)
    torch.testing.assert_close(split(x), model(x))
    assert split.plan == unpickled("plan.pickle")
    torch.testing.assert_close({key: split.state_dict()[key] for key in model.state_dict()}, dict(model.state_dict()))


def test_a_lookup_table(tmp_path):
    table = shutil.copy(FOLDER / "table.json", tmp_path)
    with torch.no_grad():
        explain = fxpasses.explain(Model(), options={"split_ops": CUT, "interpret": True, "lookup_table": table})
        products = explain(torch.ones(3, 4)).products
    assert [(product.template, product.origin) for product in products] == [("aten", "table")] * 2


def test_a_report_and_the_small_public_types():
    report, rule, target, stats = unpickled("others.pickle")
    assert isinstance(report, fxpasses.Report)
    assert json.loads(report.to_json()) == json.loads((FOLDER / "report.json").read_text("utf-8"))
    assert (rule, target) == (fxpasses.Rule("aten::sigmoid", reason="why"), fxpasses.Target("cuda", "H100"))
    assert stats.partitions_lowered == 2 and stats.eager_calls == {}


def test_a_cache_entry_is_a_miss_that_can_be_cleared(tmp_path, monkeypatch):
    """The release stored b"code" under the key "key". The entry is tried under its own name and under today's."""
    monkeypatch.setenv("FXPASSES_CACHE_DIR", str(tmp_path / "cache"))
    store, (entry,) = open_store(), FOLDER.glob("*.fxp")
    store.put("key", b"code")
    for path in (*store.path.iterdir(), store.path / entry.name):
        path.touch(0o600)
        path.write_bytes(entry.read_bytes())
    assert store.get("key") is None and fxpasses.cache.info().entries == 2
    fxpasses.cache.clear()
    assert not list(store.path.iterdir())
