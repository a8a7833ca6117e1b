"""A plan in, a picture out. Plans, records and reports are read as plain data, so nothing here imports torch.

The picture: graphs (what was given) -> groups (what repeats) -> compose (a scene) -> dot -> layout (Graphviz)
The figures: graphs -> summary (data) -> sections (tables and findings) -> a terminal, or with the picture a page
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fxpasses.cache.files import replacing
from fxpasses.viz import dot, layout, page
from fxpasses.viz.graphs import DiagramError, read_graphs

if TYPE_CHECKING:
    import graphviz

__all__ = ["DiagramError", "notebook", "render", "to_dot"]

SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".html")


def render(x: object, path: str | os.PathLike[str], *, detail: str | None = None) -> Path:
    """Draws a split module, a plan or a report, and returns the path that it wrote.

    The suffix picks the format: .svg, .png, .pdf, .dot or .html. `detail` is "partitions", "kernels" or "ops"; the
    default suits the size of the graph. If it fails, an earlier file stays as it was.
    """
    path = Path(path)
    suffix = check_suffix(path)
    graphs = read_graphs(x)
    scene = layout.choose_scene(graphs, detail)
    if suffix == ".dot":
        content = dot.source(scene).encode()
    elif suffix == ".html":
        content = page.page(graphs, scene).encode()
    else:
        content = layout.draw(graphs, scene, suffix[1:])
    with replacing(path) as file:
        file.write(content)
    return path


def to_dot(x: object, *, detail: str | None = None) -> graphviz.Digraph:
    """The diagram of a split module, a plan or a report, before layout."""
    body = dot.statements(layout.choose_scene(read_graphs(x), detail))
    try:
        import graphviz
    except ImportError:
        raise DiagramError(
            "to_dot needs the graphviz package: run `pip install graphviz`. render(x, 'plan.dot') works without it."
        ) from None
    return graphviz.Digraph("fxpasses", body=body)


def notebook(x: object) -> str:
    """HTML for a notebook cell. Where no diagram can be made, it says why and still gives the summary."""
    return page.fragment(read_graphs(x))


def check_suffix(path: Path) -> str:
    """The suffix in lower case, if it names a format."""
    if path.suffix.lower() not in SUFFIXES:
        raise DiagramError(f"Cannot tell a format from {str(path)!r}. End the name with one of {', '.join(SUFFIXES)}.")
    return path.suffix.lower()
