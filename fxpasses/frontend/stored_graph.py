"""A flat program's graph as torch.export's JSON, and back.

torch's reader hands formulas to `eval` and writes names into generated Python. So before it sees a document, every
name must be an identifier, every op an op, and every formula plain arithmetic.
"""

from __future__ import annotations

import ast
import json
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from fxpasses.compat.exported import graph_from_json, graph_to_json, outside_any_trace
from fxpasses.compat.operators import HigherOrderOperator, OpOverload
from fxpasses.diagnostics.wording import root_cause
from fxpasses.errors import FormatError, FxpassesError, NotStorable
from fxpasses.graphs.sources import shortened

_NAME = re.compile(r"([A-Za-z_]\w*)?", re.ASCII)
_ON_SIZES = re.compile(r"(_operator|math)\.[a-z]\w*|torch\._?sym_\w+", re.ASCII)  # torch has a list of those it takes
_SYMBOL = re.compile(r"[a-z]{1,3}\d+|true|false|oo|zoo|nan|int_oo")
_FUNCTIONS = """Symbol Integer Rational Float Add Mul Pow Mod Max Min Abs And Or Not Equality Unequality Eq Ne LessThan
GreaterThan StrictLessThan StrictGreaterThan Piecewise ExprCondPair floor ceiling FloorDiv CleanDiv CeilDiv PythonMod
ModularIndexing Where FloorToInt CeilToInt TruncToInt RoundToInt TruncToFloat RoundDecimal ToFloat IntTrueDiv
FloatTrueDiv FloatPow PowByNatural LShift RShift Identity IsNonOverlappingAndDenseIndicator""".split()


def dumps(gm: fx.GraphModule, ranges: Mapping[Any, Any]) -> bytes:
    try:
        with outside_any_trace():
            document = graph_to_json(gm, ranges)
    except FxpassesError:
        raise
    except Exception as error:  # torch has no one class for these
        raise NotStorable(f"torch.export cannot serialise its graph ({_cause(error)})") from error
    if fault := next(_faults(document), None):
        raise NotStorable(f"its graph holds {fault}")
    _trim_metadata(document)
    return json.dumps(document, separators=(",", ":")).encode()


def loads(data: bytes) -> fx.GraphModule:
    try:
        document = json.loads(data)
        if fault := next(_faults(document), None):
            raise ValueError(f"it holds {fault}")
        with outside_any_trace():
            return graph_from_json(document)
    except FxpassesError:
        raise
    except Exception as error:
        raise FormatError(f"The stored graph cannot be read: {_cause(error)}. Save the model again.") from error


def _trim_metadata(data: Any) -> None:
    """Whole stack traces are most of a document, and show the folders of the machine that it was made on."""
    if isinstance(data, dict) and "target" in data and "metadata" in data:
        kept = {key: text for key, text in data["metadata"].items() if key in ("nn_module_stack", "custom")}
        data["metadata"] = kept | {"stack_trace": shortened(data["metadata"].get("stack_trace", ""))}
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        _trim_metadata(item)


def _cause(error: BaseException) -> str:
    return root_cause(error)[:300]


def _faults(data: Any) -> Iterator[str]:
    for key, item in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        if isinstance(item, str):
            if key in ("name", "as_name") and not _NAME.fullmatch(item):
                yield f"the name {item!r}, which is no identifier"
            elif key in ("target", "as_operator") and not (
                _is_op(item) or (key == "target" and _ON_SIZES.fullmatch(item))
            ):
                yield f"a call of {item!r}, which is no op"
            elif key == "expr_str" and not _is_arithmetic(ast.parse(item, mode="eval").body):
                yield f"the size {item!r}, which is no arithmetic"
        elif key in ("name", "as_name", "target", "expr_str") and isinstance(item, list):
            yield f"a list as its {key}"
        elif key in ("guards_code", "forward_arg_names") and item:
            yield "Python source"
        yield from ["a call's structure"] if key in ("in_spec", "out_spec") and isinstance(item, str) else _faults(item)


def _is_op(name: str) -> bool:
    try:
        found = name.startswith("torch.ops.") and operator.attrgetter(name.removeprefix("torch.ops."))(torch.ops)
    except AttributeError:
        return False
    return isinstance(found, OpOverload | HigherOrderOperator)


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.Constant(str() as text):
            return bool(_SYMBOL.fullmatch(text) or re.fullmatch(r"[-+.\de]+", text))
        case ast.Constant():
            return isinstance(node.value, int | float)
        case ast.Name(name):
            return bool(_SYMBOL.fullmatch(name))
        case ast.UnaryOp(ast.USub(), operand):
            return _is_arithmetic(operand)
        case ast.Call(ast.Name(name), args, keywords):
            is_known = name in _FUNCTIONS or re.fullmatch(r"(OpaqueUnaryFn|BitwiseFn)_\w+", name)
            return bool(is_known) and all(map(_is_arithmetic, [*args, *(it.value for it in keywords)]))
    return False
