"""Custom ops and small helpers that the partition tests share."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

LOG = []  # every real call of an op below: its name and what it was given

library = torch.library.Library("part", "DEF")


def define(schema, real, fake, tags=()):
    name = schema.partition("(")[0]

    def logged(*args, **kwargs):
        LOG.append((name, [arg.clone() for arg in args if isinstance(arg, Tensor)]))
        return real(*args, **kwargs)

    library.define(schema, tags=tags)
    library.impl(name, logged, "CPU")
    torch.library.register_fake(f"part::{name}", fake, lib=library)


def like(x, *args, **kwargs):
    return torch.empty_like(x)


def nothing(*args):
    return None


def _bump(x, y):
    x.add_(y.clone())


define("baz(Tensor x) -> Tensor", lambda x: x * 0.5, like)
define("baz.v2(Tensor x, float by=2., *, int layer=0) -> Tensor", lambda x, by=2.0, layer=0: x * by, like)
define("pair(Tensor x) -> (Tensor, Tensor)", lambda x: (x + 1, x - 1), lambda x: (like(x), like(x)))
define("bump(Tensor(a!) x, Tensor y) -> ()", _bump, nothing)
define("peek(Tensor x) -> ()", nothing, nothing)
define("note(Tensor x) -> ()", nothing, nothing)
define("noisy(Tensor x) -> Tensor", lambda x: x + torch.rand_like(x), like)
define("unsafe(Tensor x) -> Tensor", lambda x: x + 1, like, tags=(torch.Tag.cudagraph_unsafe,))
library._register_effectful_op("part::note", torch.library.EffectType.ORDERED)
part = torch.ops.part


@torch.library.custom_op("part::decorated", mutates_args=())
def decorated(x: Tensor) -> Tensor:
    return x + 2


decorated.register_fake(like)


def trace(fn, *args, **kwargs):
    return make_fx(fn, **{"tracing_mode": "fake", **kwargs})(*args)


def trace_on(fn, *specs):
    """Trace with fake tensors made from (shape, device) pairs, which need no such device."""
    with FakeTensorMode(shape_env=ShapeEnv()):
        return trace(fn, *(torch.empty(shape, device=device) for shape, device in specs))


def compiled_graph(fn, *args, aot=False, **kwargs):
    """The one graph that Dynamo, or AOTAutograd after it, hands to a backend."""
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def keep(gm, inputs):
        graphs.append(gm)
        return gm.forward

    backend = aot_autograd(fw_compiler=keep, keep_inference_input_mutations=True) if aot else keep
    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(fn, backend=backend, fullgraph=True, **kwargs)(*args)
    (graph,) = graphs
    return graph


def capturable(split):
    return [p for p in split.plan.partitions if p.capturable]


def cuts(split):
    return [p for p in split.plan.partitions if p.is_cut]


def kinds(split):
    return [reason.kind for p in cuts(split) for reason in p.reasons]


def pattern(split):
    """One letter a partition: P if it is capturable, c for a cut, v for views only."""
    return "".join("P" if p.capturable else "c" if p.is_cut else "v" for p in split.plan.partitions)


def ops_of(partition):
    return [node.op.removeprefix("aten::").partition(".")[0] for node in partition.nodes]


def assert_same_behaviour(actual, expected, make_args):
    """Equal results, inputs afterwards, and calls of custom ops, from the same seed."""
    runs = []
    for module in (actual, expected):
        torch.manual_seed(0)
        args = make_args()
        LOG.clear()
        result = module(*args)
        runs.append(([name for name, _ in LOG], (result, args, [seen for _, seen in LOG])))
    assert runs[0][0] == runs[1][0]
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=0, equal_nan=True)
