"""From Dynamo's graph to clean ATen graphs: `trace` runs AOTAutograd, and `simplify` tidies what it gives."""

from fxpasses.frontend.graph_cache import GraphCache
from fxpasses.frontend.passes import simplify
from fxpasses.frontend.tracing import AtenGraph, trace

__all__ = ["AtenGraph", "GraphCache", "simplify", "trace"]
