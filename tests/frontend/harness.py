"""A backend that runs the front end and then plain ATen, and keeps the graphs for inspection."""

import pickle
from functools import partial

import torch
from torch import fx

from fxpasses.frontend import trace
from fxpasses.graphs.nodes import storages
from fxpasses.ops.cuts import resolve_cuts
from fxpasses.passes import BEFORE_TRACING, ON_JOINT_GRAPH, run_passes, simplify


class AtenRunner:
    """Runs a graph, and checks each node's real value against its fake one."""

    def __init__(self, gm):
        self.gm = gm

    def __call__(self, args):
        return list(Checker(self.gm).run(*args))

    def __reduce__(self):
        raise pickle.PicklingError("fake tensors cannot be stored")


class Checker(fx.Interpreter):
    def __init__(self, gm):
        super().__init__(gm, garbage_collect_values=False)

    def run_node(self, node):
        real, fake = super().run_node(node), node.meta.get("val")
        if node.op == "call_function" and isinstance(real, torch.Tensor) and real.numel():
            assert real.dtype == fake.dtype and real.dim() == fake.dim(), node
            for source in node.all_input_nodes:
                if isinstance(self.env[source], torch.Tensor):
                    shared = storages(real) == storages(self.env[source])
                    assert shared == (storages(fake) == storages(source.meta["val"])), f"{node} and {source}"
        return real


class Backend:
    def __init__(self, split_ops=(), decompositions=None, runner=AtenRunner, **options):
        self.cuts = resolve_cuts(list(split_ops))
        self.decompositions, self.runner, self.options = decompositions or {}, runner, options
        self.graphs = []

    def __call__(self, gm, inputs):
        options = {"cuts": self.cuts, "decompositions": self.decompositions, **self.options}
        return trace(
            gm,
            inputs,
            prepare=partial(run_passes, BEFORE_TRACING, cuts=self.cuts),
            prepare_joint=partial(run_passes, ON_JOINT_GRAPH, cuts=self.cuts),
            compile_graph=self.compile_graph,
            **options,
        )

    def compile_graph(self, graph):
        simplify(graph.gm, self.cuts)
        graph.gm.graph.lint()
        self.graphs.append(graph)
        return self.runner(graph.gm)

    def ops(self, which=-1):
        return ops(self.graphs[which].gm)


def ops(gm):
    """The graph's calls by short name, as "add" or "copy_"."""
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    return [node.target.__name__.split(".")[0] for node in calls]


def compiled(fn, split_ops=(), dynamic=False, **options):
    backend = Backend(split_ops, **options)
    return torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic), backend
