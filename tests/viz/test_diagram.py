import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from fxpasses.compiler.report import Report
from fxpasses.diagnostics.records import PartitionCode, SizeInfo, StepInfo, ValueInfo
from fxpasses.partition.plan import NodeInfo, Partition, Plan
from fxpasses.viz import DiagramError, layout, notebook, render, to_dot
from fxpasses.viz.scene import DETAILS, boxes
from tests.processes import run_python
from tests.viz.samples import (
    HOSTILE,
    NORM,
    compiled,
    cut,
    decoder,
    described,
    everything,
    hostile,
    items,
    needs_graphviz,
    scene_of,
    svg_texts,
    tangle,
    tensor,
    towers,
    warned,
    words,
)


def arrows_of(scene):
    """Each arrow's words, by the partitions or boxes that it joins."""
    return {(a.tail.border or a.tail.box, a.head.border or a.head.box): words(a.label) for a in scene.arrows}


@pytest.mark.parametrize(
    ("suffix", "mark"),
    [(".svg", b"<svg"), (".PNG", b"\x89PNG"), (".pdf", b"%PDF"), (".dot", b"digraph"), (".html", b"<!doctype html>")],
)
def test_the_suffix_picks_the_format(each_graphviz, tmp_path, suffix, mark):
    path = tmp_path / "new folder" / f"plan{suffix}"
    assert render(towers(2), str(path)) == path
    assert mark in path.read_bytes()[:400]


def test_split_modules_plans_records_and_reports_are_all_drawn():
    plan = decoder(2)
    assert scene_of(SimpleNamespace(plan=plan)) == scene_of(plan)
    assert scene_of(Report((compiled(plan),))) == scene_of(compiled(plan))


def test_partitions_are_clusters_and_cuts_are_octagons_with_reason_and_line():
    graphviz = pytest.importorskip("graphviz")
    diagram = to_dot(decoder(2))
    assert isinstance(diagram, graphviz.Digraph)
    assert diagram.source.count("subgraph cluster_g0p") == 3
    cuts = [line for line in diagram.source.splitlines() if "shape=octagon" in line]
    assert len(cuts) == 2
    assert all("is in split_ops" in line and "model.py:7: attention(q, cache, out)" in line for line in cuts)
    assert "Legend" in diagram.source


def test_crossings_show_type_size_mutation_and_copies():
    arrows = arrows_of(scene_of(compiled(decoder(1)), "partitions"))
    assert arrows["g0in", "g0p0"] == "bf16[1, 2048] 4.0 KiB copied"
    assert arrows["g0p0", "g0p1"] == "bf16[1, 2048] 4.0 KiB mutated\nbf16[1, 2048] 4.0 KiB"
    assert arrows["g0p0", "g0p2"] == "bf16[1, 2048] 4.0 KiB"  # the residual goes round the cut
    assert arrows["g0p1", "g0p2"] == "bf16[1, 2048] 4.0 KiB"  # what the cut wrote comes from the cut


def test_many_long_arrows_to_the_outputs_become_a_line_in_each_partition():
    saved = [tensor(f"x{n}", f"partition_{n}") for n in range(3)]
    scene = scene_of(replace(decoder(2), outputs=tuple(saved)), "partitions")
    assert [ends for ends in arrows_of(scene) if "g0out" in ends] == [("g0p4", "g0out")]
    assert words(scene.graphs[0].children[1].label).endswith("to outputs: bf16[1, 2048] 4.0 KiB")
    assert ("g0p0", "g0out") in arrows_of(scene_of(replace(decoder(2), outputs=(saved[0],)), "partitions"))


def test_a_cut_of_many_ops_shows_the_first_reason_on_each_line():
    cuts = [cut(n, f"mylib::op{n}", source=f"a.py:{n // 3}: f()") for n in range(6)]
    joined = replace(cuts[0], nodes=sum((c.nodes for c in cuts), ()), reasons=sum((c.reasons for c in cuts), ()))
    assert words(scene_of(Plan((joined,))).graphs[0].children[1].label).splitlines()[1:] == [
        "mylib::op0 is in split_ops",
        "a.py:0: f()",
        "mylib::op3 is in split_ops",
        "a.py:1: f()",
        "and 4 more reasons",
    ]
    assert "op3 is in split_ops (and 2 more ops on that line)" in str(Report((compiled(Plan((joined,))),)))


def test_weights_are_summarised_and_not_drawn():
    scene = scene_of(decoder(1), "ops")
    first, attention = scene.graphs[0].children[1:3]
    assert "1 weight, 8.0 MiB" in words(first.label)
    assert "mutates 1 buffer" in words(attention.label)
    assert not any("2048, 2048" in label for label in arrows_of(scene).values())


@pytest.mark.parametrize("detail", DETAILS)
def test_eighty_layers_take_no_more_boxes_than_three(detail):
    deep, shallow = scene_of(compiled(decoder(80)), detail), scene_of(compiled(decoder(3)), detail)
    assert len(list(boxes(deep.graphs))) == len(list(boxes(shallow.graphs))) < 100
    assert [words(a.label) for a in deep.arrows] == [words(a.label) for a in shallow.arrows]
    assert words(deep.graphs[0].children[2].label) == "×79 each feeds the next"


def test_parallel_cuts_fold_into_one_whose_arrows_count_every_tensor():
    scene = scene_of(towers(16))
    (exchange,) = [box for box in boxes(scene.graphs) if box.kind == "cut"]
    assert words(exchange.label).startswith("mylib::exchange ×16")
    assert list(arrows_of(scene).values()).count("bf16[1, 2048] ×16 64.0 KiB") == 2


def test_cuts_from_different_lines_stay_apart():
    plan = Plan((cut(0, "mylib::log", source="a.py:1: log()"), cut(1, "mylib::log", source="a.py:2: log()")))
    scene = scene_of(plan)
    assert [box.kind for box in boxes(scene.graphs)] == ["end", "cut", "cut", "end"]
    assert {arrow.kind for arrow in scene_of(plan, "partitions").arrows} == {"order"}


def test_layers_fold_inside_one_partition():
    ops = ["aten::mm.default", "aten::relu.default"] * 50
    nodes = tuple(NodeInfo(f"n{n}", op, (f"n{n - 1}",), module=f"layers.{n // 2}") for n, op in enumerate(ops))
    (repeat,) = scene_of(Plan((Partition("whole", nodes, True),))).graphs[0].children[1].children
    assert words(repeat.label) == "×50 each feeds the next"
    assert [words(box.label) for box in repeat.children] == ["mm", "relu"]


def test_kernels_show_their_template_and_fused_ops_and_only_direct_waits():
    scene = scene_of(compiled(decoder(0)))
    assert [words(b.label) for b in boxes(scene.graphs)][1:-1] == [
        "rms_norm\nmul ×2",
        "aten::mm library",
        "down decompose_k\nmm",
    ]
    waits = [(a.tail.box, a.head.box) for a in scene.arrows if a.kind == "flow"]
    assert waits == [("g0p0s0", "g0p0s1"), ("g0p0s1", "g0p0s2")]


def test_a_launch_shows_its_shapes_and_its_module_in_every_layer():
    scene = scene_of(described(compiled(decoder(80))))
    calls = [words(box.label) for box in boxes(scene.graphs) if box.kind == "library"]
    shapes = "bf16[s0, 2048], bf16[2048, 2048] → bf16[s0, 2048]"
    assert calls == [f"aten::mm library\n{shapes}\nlayers.{n}.attn.qkv" for n in (0, "*", 80)]


def test_calls_of_one_op_fold_only_if_their_shapes_are_equal():
    def call(module, rows):
        value = ValueInfo("x", "float32", (rows,), 4 * rows)
        return StepInfo("aten::mm.default", None, (), (value,), (value,), (f"attn.{module}",))

    code = {"partition_0": PartitionCode((call("k", 2), call("v", 2), call("q", 8)), (), "")}
    assert [words(box.label) for box in boxes(scene_of(replace(compiled(decoder(0)), code=code)).graphs)][1:-1] == [
        "aten::mm library ×2\nf32[2] → f32[2]\nattn.{k, v}",
        "aten::mm library\nf32[8] → f32[8]\nattn.q",
    ]


def test_a_kernel_of_many_tensors_and_modules_keeps_to_three_short_lines():
    values = tuple(ValueInfo("x", "float32", (n, 64), 256 * n) for n in range(1, 40))
    modules = tuple(f"model.language_model.decoder.layers.3.part_{n}" for n in range(40))
    code = {"partition_0": PartitionCode((StepInfo(NORM.name, NORM, (), values, values, modules),), (), "")}
    (box,) = scene_of(replace(compiled(decoder(0)), code=code)).graphs[0].children[1].children
    _, shapes, origin = words(box.label).splitlines()
    assert shapes.startswith("f32[39, 64], ") and "→ f32[39, 64], " in shapes and "part_0" in origin
    assert max(len(shapes), len(origin)) <= 61


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (SizeInfo("s0", 5, 1, 8, 512), "s0 = 5: one recording for 1 to 8, of at most 512"),
        (SizeInfo("s1", 5, 5, 5, None), "s1 = 5: a recording for each size"),
    ],
)
def test_a_partition_shows_its_ranges(size, text):
    record = replace(compiled(decoder(0)), code={"partition_0": PartitionCode((), (), "", sizes=(size,))})
    assert words(scene_of(record).graphs[0].children[1].label).endswith(text)


@pytest.mark.parametrize("detail", DETAILS)
@pytest.mark.parametrize("name", ["partition_40", "cut_40"])
def test_one_warned_layer_stands_out_of_the_fold(detail, name):
    scene = scene_of(warned(compiled(decoder(80)), name), detail)
    (marked,) = [item for item in items(scene.graphs) if item.warned]
    assert "Warning: The cache moves on every call" in words(marked.label)
    assert marked in scene.graphs[0].children


def test_layers_that_all_warn_alike_still_fold():
    record = compiled(decoder(80))
    for n in range(1, 80):
        record = warned(record, f"partition_{n}", message=f"cache{n} moves.")
    (marked,) = [item for item in items(scene_of(record).graphs) if item.warned]
    assert words(marked.label).endswith("79 warnings: cache1 moves.")


def test_a_warning_about_a_whole_graph_stands_under_its_title():
    assert "Warning: It was compiled for the ninth time." in words(scene_of(everything(1)).graphs[0].label)


def test_the_default_detail_suits_the_size():
    assert scene_of(compiled(decoder(80))).detail == "kernels"
    assert scene_of(compiled(Plan((cut(0, "mylib::log"),))), "kernels").detail == "kernels"  # all cuts, so no code
    assert scene_of(tangle(10)).detail == "ops"
    assert scene_of(tangle(200)).detail == "partitions"


@needs_graphviz
def test_forward_and_backward_are_both_drawn(tmp_path):
    report = Report((compiled(decoder(1), "forward"), compiled(towers(2), "backward"), compiled(decoder(0))))
    texts = svg_texts(render(report, tmp_path / "step.svg"))
    assert {"1. Forward graph", "2. Backward graph", "3. Inference graph"} <= set(texts)


@needs_graphviz
@pytest.mark.parametrize("plan", [Plan(()), Plan((Partition("empty", (), True), Partition("views", (), False)))])
def test_a_plan_with_no_ops_is_drawn(tmp_path, plan):
    assert {"inputs", "outputs"} <= set(svg_texts(render(plan, tmp_path / "plan.svg")))


@pytest.mark.parametrize("detail", DETAILS)
def test_hostile_names_stay_text(each_graphviz, tmp_path, detail):
    texts = svg_texts(render(hostile(), tmp_path / "plan.svg", detail=detail))
    assert " ".join(texts).count(HOSTILE) >= 4  # the partition's name, and the cut's op, reason and wrapped line


@needs_graphviz
@pytest.mark.parametrize(
    ("text", "shown"), [("a\0b\x1b\n", r"a\x00b\x1b\n"), ("\udc80", r"\udc80"), ("ends\\", "ends\\"), ("]", "]")]
)
def test_text_that_xml_or_dot_would_reject_is_still_shown(tmp_path, text, shown):
    assert shown in svg_texts(render(hostile(text), tmp_path / "plan.svg"))


def test_a_slow_layout_is_refused_before_graphviz_starts_and_keeps_the_old_file(no_graphviz, tmp_path):
    path = tmp_path / "plan.svg"
    path.write_text("earlier")
    with pytest.raises(DiagramError, match="could take minutes. Use detail='partitions'"):
        render(tangle(2000), path, detail="ops")
    assert path.read_text() == "earlier"
    assert "op1999" in render(tangle(2000), tmp_path / "plan.dot", detail="ops").read_text(encoding="utf-8")


def test_with_no_coarser_detail_the_refusal_says_to_print(tmp_path):
    plan = Plan(tuple(cut(n, f"mylib::op{n}") for n in range(3100)))
    with pytest.raises(DiagramError, match="Print the plan"):
        render(plan, tmp_path / "plan.svg")


@pytest.mark.parametrize(
    ("script", "message"),
    [("import time; time.sleep(60)", "was stopped after"), ("raise SystemExit('no such format')", "no such format")],
)
def test_a_graphviz_that_hangs_or_fails_is_reported(monkeypatch, tmp_path, script, message):
    monkeypatch.setattr(layout, "_command", lambda _: [sys.executable, "-c", script])
    monkeypatch.setattr(layout, "_TIMEOUT_SECONDS", 0.2 if "sleep" in script else 60)
    with pytest.raises(DiagramError, match=message):
        render(decoder(1), tmp_path / "plan.svg")


def test_without_graphviz_the_error_says_what_to_install_and_dot_files_still_work(no_graphviz, tmp_path):
    with pytest.raises(DiagramError, match="pip install 'pygraphviz"):
        render(decoder(1), tmp_path / "plan.svg")
    with pytest.raises(DiagramError, match="pip install graphviz"):
        to_dot(decoder(1))
    assert render(decoder(1), tmp_path / "plan.dot").read_bytes().startswith(b"digraph")
    shown = notebook(decoder(1))
    assert "pygraphviz" in shown and "is in split_ops" in shown


@pytest.mark.parametrize(
    ("x", "name", "detail", "error", "message"),
    [
        (decoder(1), "plan.jpg", None, DiagramError, ".svg, .png, .pdf, .dot, .html"),
        (decoder(1), "plan.svg", "op", DiagramError, "'partitions', 'kernels' or 'ops'"),
        (decoder(1), "plan.svg", "kernels", DiagramError, "needs generated code"),
        (Report(()), "plan.svg", None, DiagramError, "compiled no graph"),
        ("model", "plan.svg", None, TypeError, "a split module, a plan or a report"),
    ],
)
def test_bad_requests_name_the_remedy(tmp_path, x, name, detail, error, message):
    with pytest.raises(error, match=message):
        render(x, tmp_path / name, detail=detail)
    assert not list(tmp_path.iterdir())


@needs_graphviz
def test_plans_and_reports_display_themselves_in_a_notebook():
    for x in (hostile().plan, Report((replace(hostile(), kind="forward"),))):
        shown = x._repr_html_()
        assert "<svg" in shown and "&lt;img" in shown
        assert "<img" not in shown and "<script" not in shown


def test_importing_viz_loads_neither_torch_nor_graphviz(tmp_path):
    # As when installed. With no entry point, importing the package has to register the backend with torch.
    (tmp_path / "fxpasses-0.dist-info").mkdir()
    (tmp_path / "fxpasses-0.dist-info/entry_points.txt").write_text("[torch_dynamo_backends]\nfxpasses = a:b")
    check = "import sys, fxpasses.viz; print(*{'torch', 'triton', 'graphviz', 'fxpasses.codegen'} & set(sys.modules))"
    assert run_python("-c", check, cwd=tmp_path).strip() == ""
