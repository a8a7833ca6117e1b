"""The module that comes back, from every kind of graph, and where nodes land in it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._dynamo.backends.debugging import aot_eager

from fxpasses.errors import OptionError
from fxpasses.partition import apply_partition_pass
from tests.partition.ops import (
    LOG,
    assert_same_behaviour,
    capturable,
    compiled_graph,
    ops_of,
    part,
    pattern,
    trace,
    trace_on,
)
from tests.processes import run_python


class Layer(nn.Module):
    """As serving engines write one: the cut op writes to a cache and to an out-argument."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(4, 4)
        self.cache = nn.Buffer(torch.zeros(2, 4))

    def forward(self, x):
        query, key = self.first(x).chunk(2, -1)
        out = torch.zeros(x.shape)
        part.attend(query.sin(), key, self.cache, out)
        return x + self.second(out.view(2, 4))


@torch.library.custom_op("part::attend", mutates_args=("cache", "out"))
def attend(query: torch.Tensor, key: torch.Tensor, cache: torch.Tensor, out: torch.Tensor) -> None:
    cache.copy_(key)
    out.copy_(query * cache)


def decoder(layers):
    return nn.Sequential(*(Layer() for _ in range(layers))).requires_grad_(False)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = (nn.ModuleList(nn.Linear(4, 4) for _ in range(4)) for _ in range(2))

    def forward(self, x):
        return torch.cat([self.after[i](part.baz(self.before[i](x[i]).relu())) for i in range(4)])


def split_with(tracer, model, x, ops):
    if tracer.startswith("symbolic_trace"):
        return apply_partition_pass(fx.symbolic_trace(model), ops, example_inputs=(x,) if "+" in tracer else None)
    if tracer == "make_fx":
        return apply_partition_pass(trace(model, x, _allow_non_fake_inputs=True), ops)
    if tracer == "export":
        return apply_partition_pass(torch.export.export(model, (x,)), ops)
    return apply_partition_pass(compiled_graph(model, x, aot=tracer == "aot"), ops)


STANDALONE = ["symbolic_trace", "symbolic_trace+inputs", "make_fx", "export"]


@pytest.mark.parametrize("tracer", [*STANDALONE, "dynamo", "aot"])
def test_repeated_layers_share_a_fingerprint(tracer):
    layers = 16 if tracer == "make_fx" else 4
    model, x = decoder(layers), torch.randn(2, 4)
    split = split_with(tracer, model, x, "part::attend")
    assert pattern(split) == "Pc" * layers + "P"
    assert len({p.fingerprint for p in capturable(split)}) == 3
    if tracer in STANDALONE:
        torch.testing.assert_close(split(x), model(x))


@pytest.mark.parametrize("tracer", [*STANDALONE, "dynamo", "aot"])
def test_independent_towers_share_two_partitions(tracer):
    assert pattern(split_with(tracer, Towers(), torch.randn(4, 4), "part::baz")) == "PccccP"


def test_submodules_follow_the_plan():
    gm = trace(decoder(2), torch.randn(2, 4), _allow_non_fake_inputs=True)
    code, metas = gm.code, [dict(node.meta) for node in gm.graph.nodes]
    split = apply_partition_pass(gm, "part::attend")
    gm.recompile()
    assert gm.code == code and all(n.meta.keys() == meta.keys() for n, meta in zip(gm.graph.nodes, metas))
    assert [n.target for n in split.graph.nodes if n.op == "call_module"] == [p.name for p in split.plan.partitions]
    for partition in split.plan.partitions:
        graph = getattr(split, partition.name).graph
        graph.lint()
        assert [n.name for n in graph.find_nodes(op="placeholder")] == [value.name for value in partition.inputs]
        assert tuple(n.name for n in graph.output_node().args[0]) == tuple(v.name for v in partition.outputs)
        assert all("val" in n.meta for n in graph.nodes if n.users) and not graph.find_nodes(op="get_attr")
    cut = split.plan.partitions[1]
    assert [(v.is_weight, v.mutated) for v in cut.inputs] == [(False, False)] * 2 + [(True, True), (False, True)]
    assert [v.producer for v in cut.inputs] == ["partition_0", "partition_0", None, "partition_0"]


def pieces_of(split):
    return {p.name: getattr(split, p.name) for p in split.plan.partitions}


def graph_from(tracer, model, x):
    if tracer == "make_fx":
        return trace(model, x, _allow_non_fake_inputs=True)
    if tracer == "export":
        return torch.export.export(model, (x,)).module()
    return compiled_graph(model, x, aot=tracer == "aot")


@pytest.mark.parametrize("tracer", ["make_fx", "export", "dynamo", "aot"])
def test_metadata_is_kept_and_is_not_shared(tracer):
    gm, key = graph_from(tracer, Towers(), torch.randn(4, 4)), "example_value" if tracer == "dynamo" else "val"
    originals = {node.name: node for node in gm.graph.nodes}
    for holder in (gm, *gm.graph.nodes):
        holder.meta["mine"] = {"tags": [getattr(holder, "name", "module")]}
    split = apply_partition_pass(gm, "part::baz")
    pieces = pieces_of(split)

    for module in (split, *pieces.values()):
        assert gm.meta.items() <= module.meta.items()
        module.meta["mine"]["tags"].append("edited")
        for node in module.graph.nodes:
            if node.name in pieces or (node.op == "output" and module is not split):
                results = pieces.get(node.name, module).graph.output_node().args[0]
                for kind in (key,) if tracer == "dynamo" else (key, "tensor_meta"):
                    assert all(a is n.meta[kind] for a, n in zip(node.meta[kind], results, strict=True))
                continue
            original = originals[node.name]
            lost = {"eager_input_vals"} if node.target != original.target else set()
            assert original.meta.keys() - lost <= node.meta.keys() and lost.isdisjoint(node.meta)
            assert node.meta.get(key) is original.meta.get(key) and node.meta["mine"] == {"tags": [node.name]}
            node.meta["mine"]["tags"].append("edited")
    assert all(len(holder.meta["mine"]["tags"]) == 1 for holder in (gm, *gm.graph.nodes))

    twin = copy.deepcopy(split)
    assert twin.plan == split.plan and twin.partition_0.meta["mine"] == split.partition_0.meta["mine"]
    assert key in twin.partition_0.graph.output_node().meta


def test_a_piece_of_a_split_module_does_not_inherit_its_plan():
    split = apply_partition_pass(fx.symbolic_trace(Towers()), "aten::relu")
    again = apply_partition_pass(split, "part::baz")
    assert not any(hasattr(copy.deepcopy(piece), "plan") for piece in pieces_of(again).values())
    assert copy.deepcopy(split).plan == split.plan != again.plan


def assert_symbols_can_be_read(examples):
    """As Inductor requires: each is a whole input, size or stride."""
    numbers = [n for x in examples for n in ((*x.shape, *x.stride()) if isinstance(x, torch.Tensor) else [x])]
    formulas = {n.node.expr for n in numbers if isinstance(n, torch.SymInt)}
    assert {symbol for formula in formulas for symbol in formula.free_symbols} <= formulas


def compiled_in_pieces(fn, cut, splits, **settings):
    def backend(gm, inputs):
        splits.append(split := apply_partition_pass(gm, cut))
        for name, piece in pieces_of(split).items():
            placeholders = piece.graph.find_nodes(op="placeholder")
            assert not any("unbacked_bindings" in node.meta for node in placeholders)
            assert_symbols_can_be_read(examples := [node.meta["example_value"] for node in placeholders])
            delattr(split, name)
            setattr(split, name, aot_eager(piece, examples))
        return split

    torch.compiler.reset()
    return torch.compile(fn, backend=backend, fullgraph=True, **settings)


def flattened(x, weight):
    y = (torch.cat([x, x]).sin() @ weight).flatten().flip(0)
    return (y.cos() * y.mean()).view(2, -1).flip(1).sum(0) + 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_another_compiler_takes_the_pieces(dynamic):
    splits, weight = [], torch.randn(3, 5, requires_grad=True)
    compiled = compiled_in_pieces(flattened, "aten::flip", splits, dynamic=dynamic)
    for rows in (4, 7) if dynamic else (4,):
        x = torch.randn(rows, 3)
        ours, theirs = ((y := fn(x, weight), torch.autograd.grad(y.sum(), weight)) for fn in (compiled, flattened))
        torch.testing.assert_close(ours, theirs)
    (split,) = splits
    assert pattern(split) == "PcPcP"
    assert [v.dtype for v in split.plan.partitions[2].inputs] == ["float32", *["SymInt"] * 2 * dynamic]


def test_another_compiler_takes_pieces_with_a_size_from_data():
    def fn(x):
        found = part.baz((x > 0).nonzero())
        return part.baz(torch.cat([found, found])).sum() + x

    compiled = compiled_in_pieces(fn, "part::baz", [])
    for x in (torch.tensor([1.0, -1, 1, 1]), torch.tensor([1.0, -1, -1, 1])):
        torch.testing.assert_close(compiled(x), fn(x))


def test_a_symbol_that_is_no_node_comes_with_a_tensor():
    def fn(x):
        return part.baz(torch.cat([x, x])).sin()

    split = apply_partition_pass(trace(fn, torch.ones(3), tracing_mode="symbolic"), "part::baz")
    for piece in pieces_of(split).values():
        assert_symbols_can_be_read([node.meta["val"] for node in piece.graph.find_nodes(op="placeholder")])
    torch.testing.assert_close(split(torch.ones(5)), fn(torch.ones(5)))


def test_parameters_are_shared_under_their_own_names_and_get_gradients():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), torch.randn(3, 4)
    split = apply_partition_pass(fx.symbolic_trace(model), "aten::batch_norm", example_inputs=(x,))
    assert pattern(split) == "PcP" and model[1].num_batches_tracked == 0
    assert split.state_dict().keys() == model.state_dict().keys()
    split.load_state_dict(model.state_dict())
    split(x).square().sum().backward()
    assert all(p.grad is not None for p in model.parameters()) and model[1].num_batches_tracked == 1
    split.eval()
    assert not model[1].training


def test_the_result_can_be_copied_pickled_traced_and_split_again():
    model, x = Towers(), torch.randn(4, 4)

    def split():
        return apply_partition_pass(fx.symbolic_trace(model), "aten::relu")

    again = apply_partition_pass(split(), "part::baz")
    assert not again.plan.unused and copy.deepcopy(split()).plan == split().plan
    traced = trace(split(), x, _allow_non_fake_inputs=True)
    for module in (copy.deepcopy(split()), again, traced, torch.compile(split(), backend="eager", fullgraph=True)):
        torch.testing.assert_close(module(x), model(x))
    plain = apply_partition_pass(fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), [])
    torch.testing.assert_close(pickle.loads(pickle.dumps(plain))(x), plain(x))


def test_a_python_signature_is_kept():
    def fn(x, scale=2, *rest, **named):
        return {"out": part.baz(x * scale) + rest[0] + named["bias"], "same": x, "none": None}

    split, x = apply_partition_pass(fx.symbolic_trace(fn), "part::baz"), torch.randn(2)
    torch.testing.assert_close(split(x, 3, x, bias=1), fn(x, 3, x, bias=1))


def test_an_exported_signature_and_its_checks_are_kept():
    class Model(nn.Module):
        def forward(self, batch, *, scale):
            return {"out": part.baz(batch["x"].sin()).reshape(batch["x"].shape[0] * 4) * scale}

    sizes = {"batch": {"x": {0: torch.export.Dim("rows")}}, "scale": None}
    program = torch.export.export(Model(), ({"x": torch.ones(3, 4)},), {"scale": torch.ones(())}, dynamic_shapes=sizes)
    batch, scale = {"x": torch.randn(5, 4)}, torch.tensor(2.0)
    for source in (program, program.module()):
        split = apply_partition_pass(source, "part::baz")
        assert pattern(split) == "PcP"
        torch.testing.assert_close(split(batch, scale=scale), Model()(batch, scale=scale))
        with pytest.raises(AssertionError, match="Guard failed"):
            split({"x": torch.randn(5, 3)}, scale=scale)


def test_example_inputs_run_no_real_op():
    def fn(x):
        x.add_(1)
        return part.baz(x + torch.rand_like(x)) + part.baz(torch.tensor(1.0) + x.sum())

    gm, x = fx.symbolic_trace(fn), torch.zeros(3)
    LOG.clear()
    state = torch.get_rng_state()
    split = apply_partition_pass(gm, "part::baz", example_inputs=(x,))
    assert not LOG and not x.any() and state.equal(torch.get_rng_state()) and not split.plan.unchecked
    assert "example_inputs" in apply_partition_pass(gm, "part::baz").plan.unchecked[0]


def test_example_inputs_write_to_no_tensor_that_the_code_closes_over():
    count = torch.zeros(())

    def counted(x):
        return x * count.add_(1)

    graph = fx.Graph()
    graph.output(graph.call_function(part.baz, (graph.call_function(counted, (graph.placeholder("x"),)),)))
    split = apply_partition_pass(fx.GraphModule(nn.Module(), graph), "part::baz", example_inputs=(torch.ones(3),))
    assert count == 0
    split(torch.ones(3))
    assert count == 1


def test_bad_arguments():
    gm = fx.symbolic_trace(lambda x: x.view(7) + 1)
    with pytest.raises(TypeError, match="Trace it first"):
        apply_partition_pass(nn.Linear(2, 2), [])
    with pytest.raises(OptionError, match="has 2 values, but the graph takes 1"):
        apply_partition_pass(gm, [], example_inputs=(torch.ones(2),) * 2)
    assert "view failed on fake" in apply_partition_pass(gm, [], example_inputs=(torch.ones(2),)).plan.unchecked[0]


def secretly_doubles(x):
    x.data.mul_(2)


fx.wrap("secretly_doubles")


def _set_row(x):
    x.__setitem__(0, 5.0)


WRITES = {
    "method": lambda x: x.t()[0].add_(1),
    "inplace_flag": lambda x: F.relu(x, inplace=True),
    "out": lambda x: torch.neg(x, out=x),
    "setitem": _set_row,
    "reshape": lambda x: x.reshape(-1).zero_(),
    "dropout": lambda x: F.dropout(x, 0.0, False).zero_(),
    "metadata": lambda x: x.t_(),
    "batch_norm": lambda x: F.batch_norm(x + 1, x[0], x[1], training=True),
    "unknown_function": lambda x: secretly_doubles(x),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("tracer", ["symbolic_trace", "symbolic_trace+inputs", "make_fx"])
def test_a_write_is_not_hoisted_past_a_cut_that_reads(write, tracer):
    def fn(x):
        y = x.sin()
        before = part.baz(y)
        WRITES[write](y)
        return before, part.baz(y)

    split = split_with(tracer, fn, torch.randn(3, 3), "part::baz")
    assert_same_behaviour(split, fn, lambda: (torch.randn(3, 3),))


def test_random_ops_keep_their_order_around_a_custom_op_that_draws():
    def fn(x):
        return part.noisy(x + torch.rand_like(x)), torch.rand_like(x)

    split = apply_partition_pass(trace(fn, torch.ones(3)), "part::noisy")
    assert_same_behaviour(split, fn, lambda: (torch.ones(3),))


def test_views_alone_are_not_captured():
    split = apply_partition_pass(trace(lambda x: part.baz(part.baz(x.t())[0]).sin(), torch.ones(2, 2)), "part::baz")
    assert pattern(split) == "vcvcP"


def test_a_reduction_goes_before_a_cut_and_an_expansion_after():
    def fn(x):
        big, small = x.sin(), x[0].cos()
        repeated = small.repeat(64, 1)
        return part.baz(small) + big.sum() + repeated

    first, _, last = apply_partition_pass(trace(fn, torch.ones(64, 8)), "part::baz").plan.partitions
    assert "sum" in ops_of(first) and "repeat" in ops_of(last)
    assert last.bytes_in == 32 + 32 + 4


def test_a_tie_leaves_a_kernel_where_it_was_and_moves_a_weights_view_to_its_consumer():
    def fn(x, weight):
        transposed, early = weight.t(), x.exp()
        return part.baz(x.sin()) @ transposed + early

    gm = trace(fn, torch.ones(4, 4), torch.ones(4, 4))
    gm.graph.find_nodes(op="placeholder")[1].meta["static"] = True
    first, _, last = apply_partition_pass(gm, "part::baz").plan.partitions
    assert ops_of(first) == ["exp", "sin"] and ops_of(last) == ["t", "mm", "add"] and last.bytes_in == 128


@pytest.mark.parametrize(("size", "held_back"), [(2**18, False), (2**22, True)])
def test_reordering_is_held_back_when_it_costs_memory(size, held_back):
    def fn(x):
        return sum(part.baz(x + tower).sum() for tower in range(16))

    plan = apply_partition_pass(trace_on(fn, ((size,), "cpu")), "part::baz").plan
    count = sum(p.capturable for p in plan.partitions)
    assert (2 < count < 17 and "held back" in plan.notes[0]) if held_back else (count == 2 and not plan.notes)


def test_a_deep_graph_needs_no_recursion():
    graph = fx.Graph()
    x = graph.placeholder("x")
    for step in range(3000):
        x = graph.call_function(part.baz.default if step == 1500 else torch.ops.aten.t.default, (x,))
    graph.output(x)
    split = apply_partition_pass(fx.GraphModule(nn.Module(), graph), "part::baz")
    assert split(torch.ones(1, 2)).tolist() == [[0.5], [0.5]]


@pytest.mark.slow
def test_it_works_without_triton_or_inductor():
    script = """
import sys
sys.modules["triton"] = None
import torch
import fxpasses  # in a source tree, registering the backend makes Dynamo load its own, Inductor included
before = set(sys.modules)
from fxpasses import apply_partition_pass
gm = torch.fx.symbolic_trace(lambda x: x.sin().neg().cos())
assert len(apply_partition_pass(gm, "aten::neg").plan.partitions) == 3
assert not [name for name in set(sys.modules) - before if name.startswith("torch._inductor")]
assert "fxpasses.codegen" not in sys.modules
split = apply_partition_pass(gm, "aten::neg", example_inputs=(torch.ones(2),))
print(len(split.plan.partitions), split.plan.unchecked, split(torch.zeros(1)).item())
"""
    assert run_python("-c", script).strip() == "3 () 1.0"
