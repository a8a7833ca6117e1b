"""The expressions behind symbolic numbers.

Needs: A SymInt's node, its ShapeEnv's hints and ranges, and torch's sympy functions and printer.
Why: The public operations on a SymInt add guards, and hide its formula. sympy is imported on first use, since that is
    slow.
Versions: torch 2.11 to 2.16.
Probe: Each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxpasses.compat.fake_tensors import FakeTensorMode
from fxpasses.compat.pytrees import tree_leaves

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, SYMBOLS)


def has_symbolic_sizes(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def has_unbacked_symbols(value: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return bool(free_unbacked_symbols(value))


def depends_on_data(values: Any) -> bool:
    def may(x: Any) -> bool:
        return has_symbolic_sizes(x) if isinstance(x, torch.Tensor) else isinstance(x, torch.SymInt)

    return any(has_unbacked_symbols(leaf) for leaf in tree_leaves(values) if may(leaf))


def size_hint(size: int | torch.SymInt) -> int:
    """A size's example value, without adding a guard. One that depends on data counts as 1."""
    hint = size if isinstance(size, int) else size.node.hint
    return 1 if hint is None else int(hint)


def float_hint(number: torch.SymFloat) -> float:
    """Its example value, without adding a guard."""
    return float(number.node.hint)


def expression_of(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    return value.node.expr


def expression_and_hints(value: Any) -> tuple[Any, dict[Any, Any]]:
    """A symbolic number's sympy expression, and the traced value of each symbol in it."""
    expression, shapes = value.node.expr, value.node.shape_env
    return expression, {symbol: shapes.backed_var_to_val.get(symbol, 0) for symbol in expression.free_symbols}


def bounds_of(value: torch.SymInt) -> tuple[int | None, int | None]:
    """The least and the most that tracing allows a symbol to be. None is no bound."""
    return ends_of(value.node.shape_env.var_to_range[value.node.expr])


def ends_of(bounds: Any) -> tuple[int | None, int | None]:
    """The same of one of torch's ranges."""
    low, high = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
    return low, high


def python_source(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def floor_div(size: Any, divisor: int) -> Any:
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv(size, divisor)


def formula_to_nodes(graph: fx.Graph, formula: Any, symbols: dict[Any, fx.Node]) -> fx.Node:
    """Add the arithmetic of a sympy formula at the graph's insertion point."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(node, tracer) for symbol, node in symbols.items()}
    return sympy_interp(PythonReferenceAnalysis, proxies, formula).node


def new_fake_mode() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    # A fallback kernel is the real kernel, run on zeros.
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, allow_fallback_kernels=False)
