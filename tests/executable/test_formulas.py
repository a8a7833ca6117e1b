import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.codegen.ir.sizes import as_number, size_of, traced_values
from fxpasses.errors import FormatError
from fxpasses.executable.formulas import Formula, plus, value_at

ARITHMETIC = [
    lambda n: (n * n - 7) // 3 + (-n) % 4,
    lambda n: torch.sym_max(n, 9) - torch.sym_min(n - 20, 2),
    lambda n: math.ceil(n / 3) + math.floor(n * 0.7) + math.trunc(-n / 2) + round(n / 4),
    lambda n: 1 / torch.sym_sqrt(n) + torch.sym_float(n) ** 0.3 + abs(8 - n),
    lambda n: math.trunc(torch.sym_sqrt(n)) + torch._sym_cos(n) + torch._sym_log2(n),
    lambda n: (n << 2) + (n >> 1) + (n & 6) + (n | 8) + 2**n,
    lambda n: ((n > 4) & (n != 9)) | (n == 2),
]


@pytest.mark.parametrize("function", ARITHMETIC)
def test_a_formula_of_torchs_gives_what_python_gives(function):
    found = []
    make_fx(lambda x: found.append(size_of(function(x.shape[0]))), tracing_mode="symbolic")(torch.empty(11))
    ((name, traced),) = traced_values(found[0]).items()
    assert traced == 11
    for n in range(2, 30):
        assert value_at(as_number(found[0]), {name: n}) == pytest.approx(function(n), rel=1e-12)


def test_sums():
    assert (plus(1, 2), plus(0, Formula("s")), plus(Formula("s"), 0)) == (3, Formula("s"), Formula("s"))
    assert value_at(plus(Formula("s & 1"), Formula("-s")), {"s": 3}) == -2


@pytest.mark.parametrize("text", ["s.real", "print(s)", "[s]", "'s'", "lambda: s", "s +", "max(s, key=s)", ""])
def test_anything_but_arithmetic_is_refused(text):
    with pytest.raises(FormatError):
        Formula(text)
