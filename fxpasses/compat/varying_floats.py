"""A patch: lets an optimizer's learning rate change from step to step where it is a Python float.

Needs: The pass that turns floats into tensors, and the name by which AOTAutograd calls it.
Why: It has a float compiled in unless one op takes it as it is, so `x * -rate` compiles again for every rate.
Versions: torch 2.11. By 2.16 the pass sees the floats inside a formula, and the patch changes nothing.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from fxpasses.compat.probing import private_apis_for

with private_apis_for("tracing"):
    from torch._functorch._aot_autograd import graph_compile

aten = torch.ops.aten


@contextmanager
def varying_in_updates() -> Iterator[None]:
    """For graphs that only write. In others a float seldom changes, and passing it in would cost a cut."""
    module: Any = graph_compile
    tensorify = module.tensorify_python_scalars

    def with_each_float_used(gm: fx.GraphModule, *args: Any, **kwargs: Any) -> None:
        if not gm.graph.output_node().all_input_nodes:
            for number in gm.graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default):
                (tensor,) = number.all_input_nodes
                if isinstance(number.meta["val"], torch.SymFloat) and tensor.op == "placeholder":
                    with gm.graph.inserting_after(number):  # the pass removes it again, as dead code
                        gm.graph.call_function(aten.mul.Tensor, (tensor, number)).meta["val"] = tensor.meta["val"]
        tensorify(gm, *args, **kwargs)

    module.tensorify_python_scalars = with_each_float_used  # Dynamo's lock keeps other compilations out meanwhile
    try:
        yield
    finally:
        module.tensorify_python_scalars = tensorify
