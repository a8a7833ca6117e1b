"""Plans and records written out by hand, so that a test knows exactly what a picture must show."""

import importlib.util
import shutil
import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import pytest

from fxpasses.compiler.report import GraphRecord
from fxpasses.diagnostics.records import (
    KernelInfo,
    NearMiss,
    PartitionCode,
    PartitionTiming,
    PassInfo,
    ProductInfo,
    SizeInfo,
    StepInfo,
    Timing,
    WarningInfo,
)
from fxpasses.partition.plan import NodeInfo, Partition, Plan, Reason, ValueInfo
from fxpasses.viz import layout
from fxpasses.viz.graphs import read_graphs

needs_graphviz = pytest.mark.skipif(
    not (shutil.which("dot") or importlib.util.find_spec("pygraphviz")), reason="needs `dot` or pygraphviz"
)

HOSTILE = r"""<img src=x onerror="pwned=1"> &lt; \N \\ 'é注意' ]]> $x"""
NORM = KernelInfo("rms_norm", "@triton.jit\ndef rms_norm(x):\n    return x < 1\n", None, ("aten::mul.Tensor",) * 2)
PRODUCT = KernelInfo("down", "@triton.jit\ndef down(a, b):\n    pass\n", "decompose_k", ("aten::mm.default",))


def tensor(name, producer=None, **fields):
    return ValueInfo(name, "bfloat16", (1, 2048), 4096, producer, **fields)


def decoder(layers):
    """A partition before each attention op and one after the last. Attention writes into `out` and into its cache."""
    partitions = []
    for n in range(layers + 1):
        name, before = f"partition_{n}", f"partition_{n - 1}"
        reads = [tensor(f"x{n - 1}", before), tensor(f"out{n - 1}", before)] if n else [tensor("tokens")]
        nodes = (
            NodeInfo(f"x{n}", "aten::add.Tensor", tuple(v.name for v in reads), "model.py:5: x = x + y", f"layers.{n}"),
            NodeInfo(f"q{n}", "aten::mm.default", (f"x{n}", f"w{n}"), "model.py:6: q = x @ w", f"layers.{n}.qkv"),
            NodeInfo(f"out{n}", "aten::empty.memory_format", ()),
        )
        partitions.append(
            Partition(
                name,
                nodes,
                capturable=True,
                inputs=(*reads, ValueInfo(f"w{n}", "bfloat16", (2048, 2048), 2**23, is_weight=True)),
                outputs=tuple(tensor(node.name, name) for node in nodes),
                fingerprint="first" if n == 0 else "last" if n == layers else "middle",
            )
        )
        if n < layers:
            cache = tensor(f"cache{n}", is_weight=True, mutated=True)
            inputs = (tensor(f"q{n}", name), tensor(f"out{n}", name, mutated=True), cache)
            partitions.append(cut(n, "mylib::attention", inputs))
    return Plan(tuple(partitions), outputs=(tensor(f"q{layers}", f"partition_{layers}"),), device="cuda")


def cut(number, op, inputs=(), source="model.py:7: attention(q, cache, out)"):
    node = NodeInfo(f"call{number}", f"{op}.default", tuple(value.name for value in inputs), source)
    reason = Reason("named", f"{op} is in split_ops", source, "Remove it from split_ops.")
    return Partition(f"cut_{number}", (node,), capturable=False, reasons=(reason,), inputs=tuple(inputs))


def towers(count):
    names = [f"feature{n}" for n in range(count)]
    before = Partition("partition_0", tuple(NodeInfo(n, "aten::relu.default", ("x",)) for n in names), True)
    cuts = [cut(n, "mylib::exchange", [tensor(name, before.name)]) for n, name in enumerate(names)]
    results = tuple(tensor(c.nodes[0].name, c.name) for c in cuts)
    cat = NodeInfo("cat", "aten::cat.default", tuple(value.name for value in results))
    return Plan((before, *cuts, Partition("partition_1", (cat,), True, inputs=results)))


def tangle(count):
    """One partition in which nothing repeats, and each op also reads one far above it."""
    nodes = tuple(NodeInfo(f"n{n}", f"mylib::op{n}", (f"n{n - 1}", f"n{n // 2}") if n else ()) for n in range(count))
    return Plan((Partition("partition_0", nodes, True),))


def compiled(plan, kind="inference"):
    """Gives each capturable partition a norm, a library call and a product, and has it copy the tokens in."""
    steps = (StepInfo(NORM.name, NORM, ()), StepInfo("aten::mm.default", None, (0,)), StepInfo("down", PRODUCT, (0, 1)))
    products = (ProductInfo("mm bf16 32x32x32768", "decompose_k", {"splits": 64}, "heuristic"),)
    code = {
        p.name: PartitionCode(
            steps, products, "rms_norm(x)\nmm(x, w)", {v.name: v.nbytes for v in p.inputs if v.name == "tokens"}
        )
        for p in plan.partitions
        if p.capturable
    }
    return GraphRecord(kind, plan.device, plan, code, runs_kernels=True, seconds={"partition": 0.25, "codegen": 0.5})


def described(record):
    """Gives each step its shapes and its layer's module, and each partition a range of sizes."""
    row, weight = ValueInfo("x", "bfloat16", ("s0", 2048), 4096), ValueInfo("w", "bfloat16", (2048, 2048), 2**23)
    code = {}
    for layer, (name, old) in enumerate(record.code.items()):
        details = zip(old.steps, [(row,), (row, weight), (row, row, weight)], ["norm", "attn.qkv", "mlp.down"])
        steps = tuple(replace(s, reads=r, writes=(row,), modules=(f"layers.{layer}.{m}",)) for s, r, m in details)
        code[name] = replace(old, steps=steps, sizes=(SizeInfo("s0", 5, 1, 8, 512),))
    return replace(record, code=code)


def profiled(record, cut_host_us=4.0):
    """On the GPU a norm takes 2 us, a library call 10, a product 30 and a cut 8, give or take a little noise."""
    timings = {}
    for position, partition in enumerate(record.plan.partitions):
        noise = position * 1e-6
        steps = (Timing(1.0, 2.0 + noise, 4e9), Timing(3.0, 10.0 + noise), Timing(1.0, 30.0 + noise, 2e12))
        whole = PartitionTiming(Timing(5.0, 42.0 + 3 * noise), steps)
        timings[partition.name] = whole if partition.capturable else PartitionTiming(Timing(cut_host_us, 8.0))
    return replace(record, timings=timings)


def warned(record, *partitions, message="The cache moves on every call, so it is copied in. Keep it in one place."):
    return replace(record, warnings=(*record.warnings, WarningInfo(message, "model.py:9: cache = grow()", partitions)))


def everything(layers):
    """A profile, a warning about the whole graph and one about the last partition, and a rewrite."""
    record = warned(profiled(described(compiled(decoder(layers)))), f"partition_{layers}")
    misses = tuple(NearMiss(f"mul_{n}", "its result is used twice", "model.py:4: y = x * w") for n in range(layers))
    passes = (PassInfo("fuse_norm", 2, misses), PassInfo("tidy"))
    return replace(warned(record, message="It was compiled for the ninth time."), passes=passes)


def hostile(text=HOSTILE):
    """A record with `text` wherever a user's words can arrive."""
    value = ValueInfo(text, text, (text,), 8)
    node = NodeInfo(text, text, (), text, text)
    kernel = KernelInfo(text, f"# </pre></script>{text}", text, (text,))
    stop = Partition("cut_0", (node,), False, (Reason(text, text, text, text),), inputs=(value,))
    plan = Plan((Partition(text, (node,), True, inputs=(value,)), stop), (text,), (text,), (text,))
    step, size = StepInfo(text, kernel, (), (value,), (value,), (text,)), SizeInfo(text, 1, 1, 2, None)
    code = PartitionCode((step,), (ProductInfo(text, text, {text: 1}, text),), text, sizes=(size,))
    time = Timing(1.0, 2.0, 3e9)
    return replace(
        compiled(plan),
        code={text: code},
        passes=(PassInfo(text, 1, (NearMiss(text, text, text),)),),
        warnings=(WarningInfo(text, text), WarningInfo(text, text, (text, "cut_0"))),
        timings={text: PartitionTiming(time, (time,)), "cut_0": PartitionTiming(time)},
    )


def scene_of(x, detail=None):
    return layout.choose_scene(read_graphs(x), detail)


def items(groups):
    """Every box and every group."""
    for item in groups:
        yield item
        yield from items(getattr(item, "children", ()))


def words(label):
    return "\n".join(filter(None, (" ".join(span.text for span in line if span.text) for line in label)))


def svg_texts(path):
    """Parsing also proves that the file is well-formed XML."""
    elements = ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return [(element.text or "").replace("\xa0", " ") for element in elements]
