"""Kernels compiled for an H100, with no GPU: 128-bit loads, no spills, and shared memory within the limit."""

import re
import subprocess
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
import triton

import fxpasses
from benchmarks.formats import FORMATS
from fxpasses import devices
from fxpasses.devices.building import compile_kernel
from fxpasses.executable.kernels import Variant
from tests.codegen import programs

H100 = fxpasses.Target("cpu", "H100", dependent_launch=True, scalar_reciprocal=True)


class Collector(fxpasses.DeviceBackend):
    """Takes the kernels that an H100 would get, and runs none."""

    def __init__(self):
        self.sources = []

    def target(self, device):
        return H100

    def load(self, binary, device):
        self.sources += [binary] * bool(binary.ops)  # not the one that fills the table of sizes

    def compile(self, source, variant, device):
        return source

    def launch(self, task, stream):
        pass


@dataclass
class Machine:
    template: str | None
    ptx: str
    sass: str
    stack_bytes: int
    shared_bytes: int
    sizes_loaded: int

    def widths(self, kind):
        """The bits that each load ("ld") or store ("st") of global memory moves."""
        plain = re.findall(rf"\b{kind}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", self.ptx)
        copies = re.findall(r"cp\.async\.c[ag]\.shared\.global\S* [^,]+,[^,]+, (\w+)", self.ptx) if kind == "ld" else []
        return [int(lanes or 1) * int(bits) for lanes, bits in plain] + [8 * int(size, 0) for size in copies]


@pytest.fixture
def build(monkeypatch, tmp_path):
    monkeypatch.setattr("fxpasses.runtime.kernels._LOADED", {})  # so that each kernel is loaded, and thus seen
    monkeypatch.setitem(devices._BACKENDS, "cpu", collector := Collector())

    def machine_code(source):
        kernel = compile_kernel(source, Variant(), ("cuda", 90, 32))
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", tmp_path / "kernel.cubin"]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        stack_bytes = int(re.search(r"STACK:(\d+)", listing)[1])
        cells = source.text.count("_cell)")
        return Machine(source.template, kernel.asm["ptx"], listing, stack_bytes, kernel.metadata.shared, cells)

    def build(fn, shapes, symbolic_rows=False, **options):
        args = [shape if torch.is_tensor(shape) else torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
        for arg in args if symbolic_rows else ():
            if len(arg) == len(args[0]):
                torch._dynamo.mark_dynamic(arg, 0)
        torch.compile(fn, backend="fxpasses", options={"cache": False, **options})(*args)
        assert collector.sources
        kernels = [machine_code(source) for source in collector.sources]
        for kernel in kernels:
            assert kernel.stack_bytes == 0, "registers spill"
            assert "VIADD.16x2" not in kernel.sass, "ptxas can lose this instruction's constant"
            assert kernel.shared_bytes <= H100.shared_memory
            assert "griddepcontrol.wait" in kernel.ptx  # or it could read what the kernel before is still writing
        return kernels

    return build


def layer_norm_backward(grad, x, scale):
    mean, rstd = x.float().mean(-1, keepdim=True), x.float().var(-1, keepdim=True).rsqrt()
    return torch.ops.aten.native_layer_norm_backward(grad, x, [2048], mean, rstd, scale, scale, [True] * 3)


MEMORY_BOUND = {
    "bias and gelu": (lambda x, bias: F.gelu(x + bias), [(32, 197, 768), (768,)]),
    "swiglu": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], [(1024, 11008)]),
    "rotary": (programs.rotary, [(8, 32, 197, 128), (197, 128), (197, 128)]),
    "heads to tokens": (lambda x: x.transpose(1, 2).contiguous(), [(32, 12, 197, 64)]),
    "transpose": (lambda x: x.t().contiguous(), [(2048, 4096)]),
    "rms norm with residual": (programs.residual_rms_norm, [(2048, 4096), (2048, 4096), (4096,)]),
    "layer norm": (programs.layer_norm, [(6304, 768), (768,), (768,)]),
    "softmax": (lambda x: x.softmax(-1), [(4096, 2048)]),
    "log softmax of a vocabulary": (lambda x: x.log_softmax(-1), [(512, 32000)]),
}


@pytest.mark.parametrize("symbolic_rows", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", MEMORY_BOUND)
def test_every_access_of_a_memory_bound_kernel_has_128_bits(build, name, symbolic_rows):
    (kernel,) = build(*MEMORY_BOUND[name], symbolic_rows)
    widths = sorted(kernel.widths("ld"))
    assert set(widths[kernel.sizes_loaded :]) == {128}
    # With symbolic rows, nothing says that the rows of their transpose are aligned.
    assert set(kernel.widths("st")) == {128} or (name == "transpose" and symbolic_rows)


@pytest.mark.parametrize("rows", [5, 40])
def test_a_product_with_symbolic_rows_keeps_its_pipeline(build, rows):
    (kernel,) = build(programs.gated, [(rows, 2048), (8192, 2048), (8192, 2048)], symbolic_rows=True)
    assert kernel.template == "tiled" and "cp.async" in kernel.ptx and "wgmma" in kernel.ptx
    assert set(sorted(kernel.widths("ld"))[kernel.sizes_loaded :]) == {128}


@pytest.mark.parametrize(("normed", "templates"), [(False, ["tiled"]), (True, [None])])
def test_an_epilogue_that_saves_no_kernel_leaves_many_rows_to_the_library(build, normed, templates):
    def fn(x, weight):
        total = x + F.linear(x, weight)
        return total.softmax(-1) if normed else total

    assert [kernel.template for kernel in build(fn, [(128, 2048), (2048, 2048)])] == templates


@pytest.mark.parametrize(("width", "columns", "template"), [(96, 384, "tiled"), (384, 72, "tiled"), (768, 384, None)])
def test_a_large_product_takes_its_epilogue_if_it_is_short(build, width, columns, template):
    (kernel,) = build(lambda x, weight: F.gelu(F.linear(x, weight)), [(20000, width), (columns, width)])
    assert kernel.template == template and set(kernel.widths("st")) == {128}


@pytest.mark.parametrize(
    ("rows", "width", "columns", "launches"),
    [(16, 2048, 3072, 2), (48, 2048, 3072, 2), (48, 576, 3072, 1), (16, 2048, 16384, 1), (48, 2048, 16384, 1)],
)
def test_two_halves_of_a_product_share_a_tile_only_if_it_is_wide_enough(build, rows, width, columns, launches):
    def fn(x, weight):
        gate, up = F.linear(x, weight).chunk(2, -1)
        return gate.sigmoid() * up

    assert len(build(fn, [(rows, width), (columns, width)], templates=["tiled"])) == launches


SPLIT = {
    "column sum": (lambda x: x.sum(0), [(8192, 2048)]),
    "full sum": (lambda x: x.square().sum(), [(4096, 4096)]),
    "layer norm backward": (layer_norm_backward, [(4096, 2048), (4096, 2048), (2048,)]),
}


@pytest.mark.parametrize("name", SPLIT)
def test_a_split_reduction_reads_its_input_128_bits_at_a_time(build, name):
    assert max(build(*SPLIT[name])[0].widths("ld")) == 128


@pytest.mark.parametrize("width, sums", [(1024, 9), (4096, 4), (8192, 2), (6001, 2)])
def test_running_sums_of_columns_do_not_spill(build, width, sums):
    def summed_both_ways(x):
        return x.softmax(-1), [(x + i).sum(0) for i in range(sums)]

    build(summed_both_ways, [(2048, width)])


def test_pairs_of_16_bit_integers_reach_the_assembler_one_by_one(build):
    (kernel,) = build(programs.pairs_of_shorts, [(1 << 20,), (1 << 20,)])
    assert set(kernel.widths("ld")) == {128} and "EXIT" in kernel.sass


def test_a_pooling_backward_reads_stored_winners(build):
    kernels = build(programs.pooled_and_back, [(2, 2, 6, 6)])
    assert len(kernels) == 2 and all(len(kernel.widths("ld")) <= 8 for kernel in kernels)


PRODUCTS = {
    "matvec": (lambda x, weight, residual: F.linear(x, weight) + residual, [(1, 8192), (2048, 8192), (1, 2048)]),
    "tiled": (lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)), [(128, 768), (3072, 768), (3072,)]),
    "decompose_k": (lambda a, b: (a @ b).relu(), [(32, 32768), (32768, 32)]),
}


@pytest.mark.parametrize("template", PRODUCTS)
def test_a_product_reads_its_operands_128_bits_at_a_time(build, template):
    kernel = build(*PRODUCTS[template], templates=[template])[0]
    widths = kernel.widths("ld")
    assert widths.count(128) > len(widths) // 2  # the rest are the epilogue's
    assert ("mma" in kernel.ptx) == (template != "matvec")


@pytest.mark.parametrize(("name", "length"), [("int4", 11008), *((name, 4096) for name in FORMATS if "4" in name)])
def test_packed_weights_reach_the_matrix_unit_in_registers(build, monkeypatch, name, length):
    monkeypatch.setattr(Collector, "target", lambda self, device: replace(H100, ptx=True))
    weight = FORMATS[name].make(1024, length, torch.bfloat16, "cpu")
    kernel = build(lambda x, *weight: F.linear(x, FORMATS[name].expand(*weight)), [(16, length), *weight])[0]
    assert kernel.shared_bytes < (32 if name == "int4_across" else 64) << 10, "an unpacked tile takes 32 KiB more"
    assert kernel.sass.count("HMUL2") == 64 and "FMUL" not in kernel.sass, "a thread scales its 128 weights in pairs"


@pytest.mark.parametrize("batch", [1, 16])
def test_a_decoder_layer(build, batch):
    shapes = programs.decoder_shapes(batch, width=2048, head=64, kv=512, hidden=8192)
    kernels = build(programs.decoder_layer, shapes, split_ops=["programs::attend"])
    # A kernel on a few rows of activations may narrow its loads, to spread over more processors.
    assert all(128 in kernel.widths("ld") for kernel in kernels if kernel.template)


@pytest.mark.parametrize("rows", [256, 1024])
def test_a_loss_whose_labels_are_a_ramp_compiles(build, rows):
    """Its count of labels is a reduction that loads nothing, and is both stored and divided by."""
    scores = torch.empty(rows, rows, requires_grad=True)
    assert build(lambda scores: F.cross_entropy(scores, torch.arange(rows)), [scores])
