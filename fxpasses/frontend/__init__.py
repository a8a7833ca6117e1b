"""Tracing only: Dynamo's graph or an exported program in, ATen graphs out."""

from fxpasses.frontend.graph_cache import GraphCache
from fxpasses.frontend.tracing import AtenGraph, trace

__all__ = ["AtenGraph", "GraphCache", "trace"]
