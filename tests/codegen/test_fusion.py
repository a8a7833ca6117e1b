"""How many launches the common patterns take, and the fusions that must be refused because they would race."""

import pytest
import torch
import torch.nn.functional as F

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Axis
from fxpasses.codegen.ir.steps import Kernel, Store, View
from fxpasses.codegen.schedule import merging
from tests.codegen import programs
from tests.comparing import check


def launches(target, fn, shapes, split_ops=(), options=None, dynamic=False):
    """Checks results and writes against eager, and returns the number of launches in each partition."""

    def make_args(step):
        args = [torch.randn(shape, device=target.device) / 4 for shape in shapes]
        for arg in args:
            torch._dynamo.mark_static(arg, arg.dim() - 1)  # a model's width is fixed
        return args

    check(target.compile(fn, split_ops, options, dynamic=dynamic), fn, make_args, calls=3, rtol=1e-3, atol=1e-4)
    report = target.explain(fn, split_ops, options, dynamic=dynamic)(*make_args(0))
    assert not report.library_calls
    return [len(code.steps) for graph in report.graphs for code in graph.code.values()]


ONE_KERNEL = {
    "rms norm with residual": (programs.residual_rms_norm, [(2, 3, 96), (2, 3, 96), (96,)]),
    "layer norm": (programs.layer_norm, [(2, 3, 96), (96,), (96,)]),
    "softmax": (lambda x: x.softmax(-1), [(6, 197)]),
    "masked softmax": (lambda x, mask: (x / 8 + mask).softmax(-1), [(2, 3, 5, 40), (2, 1, 1, 40)]),
    "log softmax of columns": (lambda x: x.log_softmax(0), [(40, 12)]),
    "rotary": (programs.rotary, [(2, 3, 5, 32), (5, 32), (5, 32)]),
    "rotary of q and k": (
        lambda q, k, *angles: (programs.rotary(q, *angles), programs.rotary(k, *angles)),
        [(2, 4, 5, 32), (2, 3, 5, 32), (5, 32), (5, 32)],
    ),
    "swiglu of two halves": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], [(6, 96)]),
    "views between ops": (lambda x, y: (x.sin().transpose(0, 1).flatten(1) + y).flip(0).exp(), [(3, 4, 5), (15,)]),
    "mean and variance": (lambda x: (x.mean(-1), x.var(-1)), [(6, 40)]),
    "padding": (lambda x: F.pad(x.tanh(), (1, 2)) * 2, [(6, 40)]),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(kernel_target, name, dynamic):
    assert launches(kernel_target, *ONE_KERNEL[name], dynamic=dynamic) == [1]


def test_a_decoder_layer_at_batch_1(kernel_target):
    """Norm, q, k, v and rotary; then the output projection, the norm with gate and up, and the down projection."""
    shapes = programs.decoder_shapes(batch=1, width=64, head=16, kv=32, hidden=96)
    options = {"templates": ["matvec"]}  # which the heuristics keep for wider layers than the interpreter has time for
    assert launches(kernel_target, programs.decoder_layer, shapes, ["programs::attend"], options) == [1, 3]


def test_a_write_in_place_is_one_kernel(kernel_target):
    assert launches(kernel_target, lambda x, y: x.mul_(2).add_(y.sin()), [(40, 40), (40, 40)]) == [1]


# Each spans several programs, so that a fused kernel would read what an earlier program has written.
RACES = {
    "transposed": lambda x: x.copy_(x.t() + 1),
    "flipped": lambda x: x.add_(x.flip(0)),
    "shifted": lambda x: x[1:].copy_(x[:-1] * 2),
    "first row": lambda x: x.sub_(x[0].clone()),
    "column sums": lambda x: x.div_(x.abs().sum(0).flip(0)),
    "old value kept": lambda x: (x.t() * 2, x.zero_()),
    "new value read": lambda x: x.add_(1).t() + x,
    "swapped halves": lambda x: x.copy_(torch.cat(x.chunk(2)[::-1])),
    "gathered": lambda x: x.copy_(x[torch.arange(len(x), device=x.device) // 2]),
    "scattered": lambda x: x.index_add_(0, torch.arange(len(x), device=x.device).flip(0), x * 2),
    "product": lambda x: x.copy_(x @ x),
}


@pytest.mark.parametrize("name", RACES)
def test_a_write_is_not_fused_with_a_read_of_other_elements(kernel_target, name):
    assert sum(launches(kernel_target, RACES[name], [(64, 64)], options={"templates": ["tiled"]})) >= 2


def test_a_refusal_gives_its_reason():
    i = Axis("i", 64)
    x, between = Buffer("x", "input", torch.float32, 64, rewritten=True), Buffer("t", "scratch", torch.float32, 64)

    def copy(to, source, at):
        return Kernel((i,), (Store(to, i.index, View(source, torch.float32, (64,), (1,)).load([at])),), ())

    back = copy(x, between, i.index)
    assert isinstance(merging.merge(copy(between, x, i.index), back), Kernel)
    refusal = merging.merge(copy(between, x, i.index * -1 + 63), back)
    assert refusal == "one program would read an element that another writes"


def test_halves_of_a_symbolic_dimension_fuse(kernel_target):
    def gated(x):
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    report = kernel_target.explain(gated, dynamic=True)(torch.randn(4, 64, device=kernel_target.device))
    assert len(report.kernels) == 1


def test_a_maximum_in_the_users_own_offset_is_kept(kernel_target):
    def tail(x, n):
        return x[:, torch.sym_max(1, n) :].sin()

    compiled, x = kernel_target.compile(tail, dynamic=True), torch.randn(3, 9, device=kernel_target.device)
    for n in (4, 3, 0, -2):
        torch.testing.assert_close(compiled(x, n), tail(x, n))


def test_scatters_into_a_dead_tensor_copy_nothing(kernel_target):
    def twice(x, w, rows, new):
        return (x @ w).index_add(0, rows, new).index_add(0, rows, new * 2)

    def still_read(x, w, rows, new):
        product = x @ w
        return product.index_add(0, rows, new) + product

    device = kernel_target.device
    args = [torch.randn(8, 8, device=device) for _ in range(2)]
    args += [torch.tensor([1, 5], device=device), torch.randn(2, 8, device=device)]
    (graph,) = kernel_target.explain(twice, options={"templates": ["aten"]})(*args).graphs
    (code,) = graph.code.values()
    assert len(code.steps) == 3, "the product and two scatters"
    for fn in (twice, still_read):
        torch.testing.assert_close(kernel_target.compile(fn)(*args), fn(*args), rtol=1e-4, atol=1e-4)


def test_a_product_is_not_fused_into_the_operand_of_another(kernel_target):
    assert launches(kernel_target, lambda a, b, c: (a @ b).expand(1, 8) @ c, [(1, 8), (8, 1), (8, 1)]) == [2]


def norm_backward(grad, x, scale):
    """The shape of any norm's backward: sums along each row, and sums down the columns of the same matrices."""
    return grad * scale - x * (grad * x).mean(-1, keepdim=True), (grad * x).sum(0), grad.sum(0)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("rows, width", [(1061, 1024), (2200, 500), (530, 4096)])
def test_a_matrix_that_is_summed_both_ways_is_read_once(kernel_target, rows, width, dynamic):
    shapes = [(rows, width), (rows, width), (width,)]
    assert launches(kernel_target, norm_backward, shapes, dynamic=dynamic) == [2]  # the second adds the partial sums


def test_a_matrix_that_is_summed_both_ways_need_not_be_loaded(kernel_target):
    def soft_histogram(x):
        weights = (-((x[:, None] - torch.arange(1024, device=x.device) / 1024) ** 2)).softmax(-1)
        return weights, weights.sum(0)

    launches(kernel_target, soft_histogram, [(1100,)])


def test_programs_with_no_rows_left_add_nothing_to_a_sum_of_columns(kernel_target):
    compiled = kernel_target.compile(norm_backward, options={"capture_sizes": [1100]})  # one range, and so one kernel
    for rows in (1100, 3):
        args = [torch.randn(shape, device=kernel_target.device) for shape in [(rows, 1024), (rows, 1024), (1024,)]]
        for matrix in args[:2]:
            torch._dynamo.mark_dynamic(matrix, 0)
        torch.testing.assert_close(compiled(*args), norm_backward(*args), rtol=1e-4, atol=1e-4)
    assert kernel_target.count("partitions_lowered") <= 1
