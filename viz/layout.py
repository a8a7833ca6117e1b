"""Chooses the level of detail, and has Graphviz lay a scene out."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Sequence

from fxpasses.viz import dot
from fxpasses.viz.compose import build_scene
from fxpasses.viz.graphs import DiagramError, DrawnGraph
from fxpasses.viz.scene import DETAILS, Scene, boxes

_PAGE_BOXES = {"kernels": 48, "ops": 32}  # the most boxes in one graph that still read well without zooming
_DIAGRAM_BOXES = 96  # and in all graphs together
# In units of `effort`. Time climbs steeply: tangled graphs took 0.2 s at 1,700, 2 s at 4,000, over 25 s at 10,000.
QUICK_EFFORT = 1_000
_MAX_EFFORT = 6_000
_TIMEOUT_SECONDS = 60

# pygraphviz lays out inside the calling process, where it could be neither stopped nor survived.
_PYGRAPHVIZ_SCRIPT = """
import sys
sys.path[:] = sys.argv[2:]
import pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


def available_details(graphs: Sequence[DrawnGraph]) -> list[str]:
    return [detail for detail in DETAILS if detail != "kernels" or any(graph.kind for graph in graphs)]


def choose_scene(graphs: Sequence[DrawnGraph], detail: str | None) -> Scene:
    """The scene at `detail`. By default: kernels, or ops where no code was generated, if that fits a page."""
    if not graphs:
        raise DiagramError("There is nothing to draw: the call compiled no graph. Does the model run any tensor op?")
    available = available_details(graphs)
    if detail is None:
        scene = build_scene(graphs, "kernels" if any(graph.code for graph in graphs) else "ops")
        counts = [len(list(boxes([graph]))) for graph in scene.graphs]
        fits = max(counts) <= _PAGE_BOXES[scene.detail] and sum(counts) <= _DIAGRAM_BOXES
        return scene if fits else build_scene(graphs, "partitions")
    if detail not in DETAILS:
        raise DiagramError(f"Unknown detail {detail!r}. Use 'partitions', 'kernels' or 'ops'.")
    if detail not in available:
        raise DiagramError(
            "detail='kernels' needs generated code, which a plan lacks. Draw the report of "
            "explain(model)(*inputs), or use detail='partitions' or detail='ops'."
        )
    return build_scene(graphs, detail)


def effort(scene: Scene) -> int:
    """Roughly how many nodes Graphviz must place: it adds a hidden one wherever an arrow passes a row."""
    rows = {box.id: 0 for box in boxes(scene.graphs)}
    order = {name: position for position, name in enumerate(rows)}
    for arrow in sorted(scene.arrows, key=lambda arrow: order[arrow.tail.box]):
        rows[arrow.head.box] = max(rows[arrow.head.box], rows[arrow.tail.box] + 1)
    # Graphviz pulls a box that nothing points at down to its first reader.
    heads = {arrow.head.box for arrow in scene.arrows}
    lowest: dict[str, int] = {}
    for arrow in scene.arrows:
        if arrow.tail.box not in heads:
            lowest[arrow.tail.box] = min(lowest.get(arrow.tail.box, len(rows)), rows[arrow.head.box] - 1)
    rows.update(lowest)
    return len(rows) + sum(abs(rows[arrow.head.box] - rows[arrow.tail.box]) for arrow in scene.arrows)


def draw(graphs: Sequence[DrawnGraph], scene: Scene, file_format: str) -> bytes:
    """The picture as "svg", "png" or "pdf"."""
    if effort(scene) > _MAX_EFFORT:
        raise _too_large(graphs, scene, "could take minutes")
    source = dot.source(scene, dpi=144 if file_format == "png" else None)
    try:
        done = subprocess.run(
            _command(file_format), input=source.encode(), capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _too_large(graphs, scene, f"was stopped after {_TIMEOUT_SECONDS} s") from None
    if done.returncode or not done.stdout:
        complaint = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise DiagramError(f"Graphviz could not draw a .{file_format} ({complaint}). Try another format or detail.")
    return done.stdout


def _command(file_format: str) -> list[str]:
    if program := shutil.which("dot"):
        return [program, f"-T{file_format}"]
    if importlib.util.find_spec("pygraphviz"):
        return [sys.executable, "-c", _PYGRAPHVIZ_SCRIPT, file_format, *sys.path]
    raise DiagramError(
        "Drawing needs Graphviz. Run `pip install 'pygraphviz>=2'`, whose wheel holds one, or install the system's "
        "(`apt install graphviz`, `brew install graphviz`). A .dot file needs neither."
    )


def _too_large(graphs: Sequence[DrawnGraph], scene: Scene, outcome: str) -> DiagramError:
    available = available_details(graphs)
    coarser = reversed(available[: available.index(scene.detail)])
    usable = next((detail for detail in coarser if effort(build_scene(graphs, detail)) <= _MAX_EFFORT), None)
    remedy = f"Use detail={usable!r}" if usable else "Print the plan"
    return DiagramError(
        f"Laying out {len(list(boxes(scene.graphs)))} boxes and {len(scene.arrows)} arrows at detail={scene.detail!r} "
        f"{outcome}. {remedy}, or write a .dot file."
    )
