"""Times, in the report and in the picture."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from fxpasses.compiler.report import Report
from fxpasses.diagnostics.records import PartitionTiming, Timing
from fxpasses.viz import palette, to_dot, typeset
from fxpasses.viz.scene import DETAILS
from fxpasses.viz.timing import added
from tests.viz.samples import compiled, decoder, described, items, profiled, scene_of, tensor, words


def timed(layers, **keywords):
    return profiled(described(compiled(decoder(layers))), **keywords)


def profile_of(*records):
    return json.loads(Report(records).to_json())["profile"]


def test_the_table_has_a_row_for_each_kernel_call_and_cut_with_the_longest_first():
    profile = profile_of(timed(9))
    assert (profile["gpu_us"], profile["host_us"], profile["limit"]) == (pytest.approx(492), 86, "GPU")
    assert [(row["kind"], row["name"], row["count"], round(row["gpu_us"])) for row in profile["rows"]] == [
        ("kernel", "down", 10, 300),
        ("library", "aten::mm.default", 10, 100),
        ("cut", "mylib::attention", 9, 72),
        ("kernel", "rms_norm", 10, 20),
    ]
    assert sum(row["share"] for row in profile["rows"]) == pytest.approx(1)
    verdict, _, first, *_ = str(Report((timed(9),))).split("\n\n")[1].splitlines()
    assert verdict == "A call takes 492.0 µs on the GPU and 86.0 µs on the host: the GPU is the limit."
    assert first.split() == "down 10 300.0 10.0 61.0% 2000 GB/s layers.*.mlp.down".split()


def test_where_the_host_is_the_limit_its_time_sorts_and_shades():
    record = timed(9, cut_host_us=100.0)
    profile = profile_of(record)
    assert (profile["limit"], profile["rows"][0]["kind"], profile["rows"][0]["share"]) == ("host", "cut", 900 / 950)
    assert max(items(scene_of(record).graphs), key=lambda item: item.share or 0).kind == "cut"
    assert "Share of host time" in to_dot(record).source


def test_library_calls_of_other_shapes_have_rows_of_their_own():
    record = timed(2)
    code = record.code["partition_0"]
    code = replace(code, steps=tuple(replace(step, reads=(tensor("x"),)) for step in code.steps))
    rows = profile_of(replace(record, code={**record.code, "partition_0": code}))["rows"]
    assert [row["count"] for row in rows if row["kind"] == "library"] == [2, 1]
    assert [row["count"] for row in rows if row["kind"] == "kernel"] == [3, 3]


def test_partitions_that_aten_ran_are_timed_whole():
    record = compiled(decoder(5))
    record = replace(record, timings={p.name: PartitionTiming(Timing(10.0, None)) for p in record.plan.partitions})
    rows = profile_of(record)["rows"]
    assert [(row["name"], row["count"], row["gpu_us"]) for row in rows[:2]] == [
        ("mylib::attention", 5, None),
        ("partition_1", 4, None),
    ]
    assert "110.0 µs on the host, which does all the work" in str(Report((record,)))
    assert {item.kind for item in items(scene_of(record).graphs) if item.share} == {"partition", "cut"}


def test_a_graph_that_never_ran_says_so():
    report = Report((replace(timed(1), kind="forward"), compiled(decoder(1), "backward")))
    assert "Graph 2 (backward) did not run" in str(report)
    backward = scene_of(report).graphs[1]
    assert "did not run" in words(backward.label) and all(item.share is None for item in items([backward]))


def test_a_profile_of_no_time_is_still_shown():
    record = replace(compiled(decoder(0)), timings={"partition_0": PartitionTiming(Timing(0.0, 0.0, 0.0))})
    assert profile_of(record)["rows"][0]["share"] == 0 and "0.0%" in to_dot(record).source


@pytest.mark.parametrize("detail", DETAILS)
def test_times_fold_and_the_shaded_boxes_add_up_to_the_call(detail):
    deep, shallow = (list(items(scene_of(timed(layers), detail).graphs)) for layers in (80, 3))
    assert len(deep) == len(shallow)
    assert sum(item.share or 0 for item in deep) == pytest.approx(1)
    assert all(f"{item.share:.1%} · GPU" in words(item.label) for item in deep if item.share)


def test_bandwidth_is_all_bytes_over_all_time():
    assert added([Timing(1, 1, 100), Timing(1, 3, 20), Timing(1, 4), Timing(1, None)]) == Timing(4, 8, 40)
    assert added([Timing(1, None, 100), Timing(3, None, 20)]) == Timing(4, None, 40)  # in the interpreter


def test_all_text_can_be_read_on_every_fill_and_shades_differ_in_grey():
    def luminance(colour):
        channels = [byte / 255 for byte in bytes.fromhex(colour[1:])]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return sum(c * weight for c, weight in zip(linear, (0.2126, 0.7152, 0.0722)))

    shades = [luminance(fill) for fill in palette.SHADES.values()]
    assert all(lighter - darker > 0.05 for lighter, darker in pairwise(shades))
    for style in typeset.STYLES.values():
        assert (min(shades) + 0.05) / (luminance(style.color) + 0.05) >= 4.5  # as WCAG asks of small text
