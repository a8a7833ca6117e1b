"""A program written against a release keeps working. The files in a release's folder are never regenerated."""

import contextlib
import io
import json
import logging
import re
from pathlib import Path

import pytest
import torch

import fxpasses
from fxpasses.cli import main
from fxpasses.options import parse_options
from tests.released.surface import describe

RELEASED = json.loads((Path(__file__).parent / "c1a5a46" / "surface.json").read_text("utf-8"))


def assert_takes(now, then):
    """Every call that fitted the old parameters fits the new ones, and means the same."""
    assert set(then) <= set(now)
    positional = [each for each in then if "POSITIONAL" in each]
    assert now[: len(positional)] == positional
    assert all(len(each.split()) > 2 or "VAR_" in each for each in set(now) - set(then)), "a new one needs a default"


@pytest.mark.parametrize("name", RELEASED["names"])
def test_names_and_signatures(name):
    now, then = describe(name), RELEASED["names"][name]
    for part in ("bases", "members"):
        assert set(then.get(part, ())) <= set(now.get(part, ()))
    assert_takes(now.get("parameters", []), then.get("parameters", []))
    for method, parameters in then.get("methods", {}).items():
        assert_takes(now["methods"][method], parameters)


def test_all_lists_what_it_did():
    released = {name.partition(":")[2] for name in RELEASED["names"] if name.startswith("fxpasses:")}
    assert released <= set(fxpasses.__all__)


def test_options_and_modes():
    for mode, changes in RELEASED["modes"].items():
        expected, options = RELEASED["options"] | changes, parse_options(None, mode, {})
        assert {name: getattr(options, name) for name in expected} == expected
    assert parse_options(RELEASED["options"], None, {}) == parse_options(None, None, {})
    assert parse_options({"custom_should_partition_ops": ["aten::sin"]}, None, {}).split_ops == ["aten::sin"]


def test_counters():
    assert all(isinstance(getattr(fxpasses.stats(), name), int) for name in RELEASED["counters"])


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"-[\w-]+", text.getvalue()))


def test_loggers():
    fxpasses.explain(torch.mm, options={"interpret": True, "autotune": True})(torch.ones(1, 2), torch.ones(2, 2))
    assert all(isinstance(logging.root.manager.loggerDict[name], logging.Logger) for name in RELEASED["loggers"])
