"""A file of each version of the saved model's format opens whole. torch 2.11 wrote version 1, with interpret=True."""

import warnings
from pathlib import Path

import torch

import fxpasses
from fxpasses.standalone.loading import report_of
from tests.standalone.models import Decoder
from tests.standalone.support import follows

FILE = Path(__file__).parent / "saved_models/version_1.fxp"


def test_it_runs_with_its_own_weights_and_its_cuts():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*compiled again", fxpasses.FxpassesWarning)
        model = fxpasses.load(FILE)
    twin, state = Decoder(), model.state_dict()
    torch.testing.assert_close(state.pop("scale"), twin.scale)
    twin.load_state_dict(state)
    assert state["embed.weight"][0, 0] == 0.5
    follows(model, twin)
    assert sum(partition.is_cut for partition in model.plan.partitions) == 2


def test_its_plan_is_drawn():
    assert "standalone::attend" in fxpasses.to_dot(report_of(FILE)).source
