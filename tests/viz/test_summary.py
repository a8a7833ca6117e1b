"""Warnings and passes, in the report's text and its JSON."""

import json

from fxpasses.compiler.report import Report
from tests.viz.samples import compiled, decoder, everything, warned


def test_a_warning_is_printed_in_full_and_once():
    message = "It is slow, " * 40 + "so fix it."
    record = compiled(decoder(2))
    report = Report((warned(warned(record, "partition_0", message=message), "partition_2", message=message),))
    assert f"warning: graph 1, partition_0, partition_2\n  {message}\n    at model.py:9" in str(report)
    assert repr(report).endswith(", 1 warning>")
    (warning,) = json.loads(report.to_json())["warnings"]
    assert (warning["message"], warning["partitions"]) == (message, ["partition_0", "partition_2"])


def test_matches_are_summed_over_graphs_and_alike_near_misses_are_grouped():
    report = Report((everything(2), everything(1)))
    miss = {"reason": "its result is used twice", "source": "model.py:4: y = x * w", "count": 3}
    assert json.loads(report.to_json())["passes"] == [
        {"name": "fuse_norm", "matches": 4, "near_misses": [{**miss, "nodes": ["mul_0", "mul_1", "mul_0"]}]},
        {"name": "tidy", "matches": None, "near_misses": []},
    ]
    assert "fuse_norm        4            3\ntidy             -            0" in str(report)
    assert "near miss: fuse_norm ×3\n  mul_0 and 2 alike: its result is used twice\n    at model.py:4" in str(report)
