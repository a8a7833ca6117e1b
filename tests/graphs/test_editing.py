"""Nodes that a pass adds have right fake values, at any size and storage offset."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.graphs.editing import NodeBuilder
from fxpasses.graphs.nodes import same_strides, storages, value
from fxpasses.graphs.views import clone_with_strides


def test_a_copy_with_gaps_keeps_its_strides_at_other_sizes():
    gm = make_fx(lambda x: x[1:, ::2], tracing_mode="symbolic")(torch.ones(5, 6))
    output = gm.graph.output_node()
    (view,) = output.all_input_nodes
    copy = clone_with_strides(NodeBuilder(output, view), view)
    assert same_strides(value(copy), value(view)) and not storages(value(copy)) & storages(value(view))
    output.args = (copy,)
    gm.recompile()
    x = torch.randn(8, 10)
    assert gm(x).equal(x[1:, ::2]) and gm(x).stride() == (10, 2)
    assert all("val" in node.meta for node in gm.graph.nodes if node is not output)
