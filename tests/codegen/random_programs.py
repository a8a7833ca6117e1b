"""A seeded generator of small programs made of views, broadcasts, reductions and in-place writes.

Values stay small whole numbers, which float32 adds and multiplies exactly in any order, so results must equal eager's
bit for bit. A program never spells out a size, so it also runs at other sizes. To see one:

    python -c "from tests.codegen.random_programs import generate; print(generate(7).source)"
"""

import random
from dataclasses import dataclass, field

import torch

SIZES = [(5, 8, 3), (7, 20, 4), (18, 9, 6)]
INPUTS = ["cube", "matrix", "row", "column", "counts"]
LARGEST_VALUE = 1024
MOST_ELEMENTS = 4096  # with the bound above, every partial sum is exact

# `a`, `b` and `c` stand for tensors, `d` and `e` for dimensions of `a`, and `k` for a small number.
VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.unsqueeze({d})",
    "{a}.select({d}, -1)",
    "{a}.narrow({d}, 1, {a}.shape[{d}] - 1)",
    "{a}[::2]",
    "{a}[..., 1::2]",
    "{a}.flatten(min({d}, {e}), max({d}, {e}))",
    "{a}.reshape({a}.shape[-1], -1)",
    "{a}.chunk(2, {d})[-1]",
    "{a}.unsqueeze(0).expand({k}, *{a}.shape)",
]
MOVES = [
    "{a}.flip({d})",
    "{a}.roll({k}, {d})",
    "{a}.repeat({k}, *[1] * ({a}.dim() - 1))",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, -{a}], {d})",
    "torch.nn.functional.pad({a}, ({k}, 1), value=-1)",
    "{a}.index_select({d}, counts.flatten()[:3] % {a}.shape[{d}])",
    "{a}.gather({d}, {a}.long() % {a}.shape[{d}])",
    "{a}.tril({k} - 2)",
]
POINTWISE = [
    "{a} + {b}",
    "{a} - {k} * {b}",
    "{a} * {b}",
    "torch.maximum({a}, {b})",
    "torch.where({a} > 0, {b}, {c})",
    "{a}.abs() - {k}",
    "{a}.clamp(-{k}, {k})",
    "{a}.long() // {k}",
    "{a} % ({k} + 1)",
    "({a} <= {b}).float()",
    "{a} + torch.arange({a}.shape[-1], device={a}.device)",
]
REDUCTIONS = [
    "{a}.sum({d})",
    "{a}.sum({d}, keepdim=True)",
    "{a}.sum(({d}, {e}))",
    "{a}.sum()",
    "{a} - {a}.amax({d}, keepdim=True)",
    "{a}.amin({d})",
    "{a}.argmax({d})",
    "({a} > {k}).any({d}).float()",
    "{a}.cumsum({d})",
]
# The clones keep a write from overlapping its own operand, which eager leaves undefined.
WRITES = [
    "{a}.add_({b}.clone())",
    "{a}.copy_({b}.clone())",
    "{a}.sub_({a}.flip({d}))",
    "{a}.mul_(-{k})",
    "{a}.masked_fill_({b} > 0, {k})",
    "{a}.select({d}, 0).fill_({k})",
    "{a}[1:].copy_({a}[:-1] + 1)",
]
PRODUCTS = [
    "{a}.float().sign() @ torch.outer(row, row).sign()",
    "torch.addmm(row, {a}.float().sign(), torch.outer(row, row).sign())",
    "{a}.float().sign() @ {b}.transpose(-1, -2).float().sign()",
    "{a}.transpose(-1, -2).float().sign() @ {b}.float().sign()",
]
SCATTERS = [
    "{a}.scatter_add({d}, {a}.long() % {a}.shape[{d}], {a}.sign())",
    "{a}.index_add(0, counts[:, 0] % {a}.shape[0], {a}.sign())",
    "{a}.index_fill({d}, counts.flatten()[:2] % {a}.shape[{d}], {k})",
]
INDEXED_WRITES = [
    "{a}.index_add_(0, counts[:, 0] % {a}.shape[0], {a}.sign())",
    "{a}.index_copy_({d}, counts[0, :1] % {a}.shape[{d}], {a}.narrow({d}, 0, 1) + 1)",
]
FAMILIES = [(VIEWS, 3), (MOVES, 2), (POINTWISE, 4), (REDUCTIONS, 2), (WRITES, 2)]


def make_inputs(sizes, device="cpu"):
    n, m, k = sizes
    floats = [torch.randint(-4, 5, shape).float() for shape in ((k, n, m), (m, n), (m,), (n, 1))]
    floats[1] = floats[1].t()
    return [tensor.to(device) for tensor in (*floats, torch.randint(0, 9, (n, m)))]


@dataclass
class Program:
    statements: list = field(default_factory=list)
    results: list = field(default_factory=list)

    @property
    def source(self):
        lines = [*self.statements, f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def program({', '.join(INPUTS)}):", *lines])

    def function(self):
        scope = {"torch": torch}
        exec(self.source, scope)
        return scope["program"]


def _values(statements, names, all_sizes):
    """What the names hold at the first sizes, or None unless the statements are sound at every size."""
    function = Program(statements, names).function()
    try:
        runs = [function(*make_inputs(sizes)) for sizes in all_sizes]
    except (RuntimeError, IndexError, TypeError):
        return None
    small = all(0 < x.numel() <= MOST_ELEMENTS and x.abs().max() <= LARGEST_VALUE for run in runs for x in run)
    return dict(zip(names, runs[0])) if small else None


def generate(seed, length=12, families=FAMILIES, all_sizes=SIZES):
    """Draws statements at random, and keeps those that eager accepts."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    statements, unread = [], []
    values = _values(statements, INPUTS, all_sizes)
    expanded = set()  # these may hold one element many times, so they are never written
    while len(statements) < length:
        names = list(values)
        # Mostly build on recent values, so that chains grow long enough to fuse.
        a, b, c = rng.choice(names[-3:] if rng.random() < 0.6 else names), *rng.choices(names, k=2)
        d, e = (rng.randrange(max(1, values[a].dim())) for _ in range(2))
        family = rng.choices(*zip(*families))[0]
        writes = family in (WRITES, INDEXED_WRITES)
        template, name = rng.choice(family), f"v{len(statements)}"
        expression = template.format(a=a, b=b, c=c, d=d, e=e, k=rng.randint(1, 3))
        if writes and a in expanded:
            continue
        statement, added = (expression, []) if writes else (f"{name} = {expression}", [name])
        if grown := _values([*statements, statement], names + added, all_sizes):
            statements, values = [*statements, statement], grown
            if family is VIEWS and (a in expanded or "expand" in template):
                expanded.add(name)
            operands = {operand for key, operand in zip("abc", (a, b, c)) if f"{{{key}}}" in template}
            unread = [other for other in unread if writes or other not in operands] + added
    return Program(statements, unread)
