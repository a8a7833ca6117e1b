"""A cache key for users' passes: their code, and all that the code can reach.

Code is read from the objects that will run, and not from their files, which may have been edited since.
"""

from __future__ import annotations

import builtins
import copyreg
import dis
import enum
import functools
import importlib
import logging
import re
import sys
import threading
import types
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxpasses.cache.digests import digest
from fxpasses.compat.fake_tensors import real_tensors
from fxpasses.compat.operators import (
    HigherOrderOperator,
    OpOverload,
    fake_function,
    is_inlined,
    is_triton_op,
    namespace_name,
    schema,
)
from fxpasses.compat.probing import version_of
from fxpasses.errors import NotStorable
from fxpasses.ops.copies import bytes_of
from fxpasses.ops.facts import is_builtin
from fxpasses.ops.names import every_overload, op_name
from fxpasses.passes.users.protocol import Keyed, UserPass

# The key has their versions, and what they compute follows from their arguments.
_TRUSTED = frozenset(
    """torch fxpasses triton sympy numpy builtins abc bisect collections contextlib copy copyreg dataclasses enum
    functools heapq inspect itertools logging math numbers operator re reprlib string textwrap types typing
    typing_extensions warnings""".split()
)
# But these parts of them read files, torch's settings, the machine, the process group or a random state.
_REACHING_OUTSIDE = re.compile(
    r"""
      .*\.(open|input|eval|exec|globals|__import__|load|loadtxt|fromfile|from_file)
    | (numpy\.random|sympy\.core\.random|torch\.(accelerator|backends|cuda|distributed|random))(\..*)?
    | torch(\._C)?\._?(get_\w+|\w+_enabled)
    | builtins | numpy | torch  # whole modules, through which any of those could be reached
    """,
    re.VERBOSE,
)
_REFLECTION = ("__subclasses__", "__globals__")
_SAID_BY_REPR = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, re.Pattern, uuid.UUID),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Tag, torch.finfo, torch.iinfo),
)
_STATELESS = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
_BOOKKEEPING = frozenset(
    """__dict__ __weakref__ __doc__ __firstlineno__ __annotations__ __annotate_func__ __annotations_cache__
    __orig_bases__ __dataclass_fields__ __dataclass_params__ __abstractmethods__ _abc_impl __slotnames__""".split()
)
_MOST_OBJECTS, _LARGEST_TENSOR = 20_000, 1 << 24  # and bytes. Past these, a key takes longer than it saves.


def passes_key(passes: Sequence[UserPass]) -> str:
    """Raises NotStorable, with the pass's name and the reason, if something could change it unnoticed."""
    parts = []
    for each in passes:
        try:
            parts.append((each.takes_graph, _Walker().key(each.function)))
        except NotStorable as reason:
            raise NotStorable(f"the pass {each.name} {reason}") from None
        except RecursionError:
            raise NotStorable(f"the pass {each.name} holds objects that are nested too deeply") from None
    return digest(sys.version_info[:2], version_of("numpy"), version_of("sympy"), parts)


def _is_trusted(path: str) -> bool:
    return path.partition(".")[0].lstrip("_") in _TRUSTED and not _REACHING_OUTSIDE.fullmatch(path)


def _is_said_by_name(path: str, has_code: bool = True) -> bool:
    """If not, it is the user's own, and is keyed by its code. Raises NotStorable if neither would do."""
    if _is_trusted(path):
        return True
    if not has_code or path.partition(".")[0] in _TRUSTED | sys.stdlib_module_names:
        raise NotStorable(f"uses {path}, whose results may change")
    return False


class _Walker:
    def __init__(self) -> None:
        self.seen: dict[int, tuple[int, Any]] = {}  # held, so that each keeps its id

    def key(self, x: Any) -> Any:
        if isinstance(x, _SAID_BY_REPR):
            return repr(x)
        if id(x) in self.seen:
            return "as before", self.seen[id(x)][0]
        if len(self.seen) > _MOST_OBJECTS:
            raise NotStorable(f"reaches more than {_MOST_OBJECTS} objects")
        # Whether two equal tuples are one object is the interpreter's affair.
        if type(x) not in (tuple, frozenset):
            self.seen[id(x)] = len(self.seen), x
        return self._key_by_kind(x)

    def _key_by_kind(self, x: Any) -> Any:
        if ops := every_overload(x):
            return [self._op(op) for op in ops]
        match x:
            case types.ModuleType():
                if not _is_trusted(x.__name__) and not namespace_name(x):
                    raise NotStorable(f"takes the whole module {x.__name__}, so that any of it may be read")
                return x.__name__
            case type():
                return self._class(x)
            case HigherOrderOperator():
                return op_name(x)
            case _ if isinstance(x, _STATELESS) or x is sys.stdout or x is sys.stderr:
                return "nothing that a graph could depend on"
            case enum.Enum():
                return repr(x), self.key(type(x))
            case Tensor():
                return self._tensor(x)
            case _ if callable(getattr(x, "uuid", None)):
                if (own := x.uuid()) is None:
                    raise NotStorable("has a uuid() that gives None")
                return type(x).__qualname__, self.key(own)
            case Keyed():
                return self.key(x.key_parts())
            case types.FunctionType():
                return self._function(x)
            case types.MethodType():
                return self.key((x.__func__, x.__self__))
            case types.BuiltinFunctionType() if not isinstance(x.__self__, types.ModuleType | None):
                return x.__name__, self.key(x.__self__)
            case _ if isinstance(x, types.BuiltinFunctionType) or "cython_function" in type(x).__name__:
                return _is_said_by_name(path := f"{x.__module__}.{x.__name__}", has_code=False) and path
            case types.MethodDescriptorType() | types.WrapperDescriptorType():
                return x.__name__, self.key(x.__objclass__)
            case staticmethod() | classmethod() | functools.cached_property() | property():
                return self.key([getattr(x, name, None) for name in ("__func__", "func", "fget", "fset")])
            case _ if hasattr(x, "cache_info") and hasattr(x, "__wrapped__"):
                return self.key(x.__wrapped__)
        return self._object(x)

    def _object(self, x: Any) -> Any:
        if isinstance(x, set | frozenset):
            return type(x).__name__, sorted(repr(_Walker().key(item)) for item in x)
        if type(x) in (list, tuple, dict):
            return type(x).__name__, [self.key(item) for item in (x.items() if isinstance(x, dict) else x)]
        if type(x).__module__ == "typing" or isinstance(x, types.GenericAlias | types.UnionType):
            return repr(x)
        try:  # as pickle would take it apart
            parts = reduce(x) if (reduce := copyreg.dispatch_table.get(type(x))) else x.__reduce_ex__(4)
        except Exception:
            raise NotStorable(f"holds a {type(x).__name__}, whose state cannot be read") from None
        state = [parts] if isinstance(parts, str) else [*parts[:3], *(list(it or ()) for it in parts[3:5])]
        return self.key((type(x), state, getattr(x, "__dict__", None)))

    def _class(self, kind: type) -> Any:
        if _is_said_by_name(path := f"{kind.__module__}.{kind.__qualname__}"):
            return path
        members = [
            self.key(pair) for pair in vars(kind).items() if pair[0] not in _BOOKKEEPING and not _is_a_field(pair[1])
        ]
        return kind.__qualname__, self.key((type(kind), *kind.__bases__)), members

    def _function(self, function: types.FunctionType) -> Any:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        if module == "functools" and hasattr(function, "registry"):  # of singledispatch
            return self.key(dict(function.registry))
        if _is_said_by_name(f"{module}.{code.co_name}"):  # but it may be a wrapper around one of the user's
            return module, code.co_name, self.key(cells) if "__class__" not in code.co_freevars else None
        codes = list(_codes(code))
        if name := next((name for it in codes for name in it.co_names if name in _REFLECTION), None):
            raise NotStorable(f"uses {name}, whose results may change")
        texts = [(it.co_code, it.co_names, it.co_varnames, getattr(it, "co_exceptiontable", None)) for it in codes]
        constants = [x for it in codes for x in it.co_consts if not isinstance(x, types.CodeType)]
        captured = dict(zip(code.co_freevars, cells, strict=True))
        named = [it for each in codes for it in _named_by(each, function.__globals__, captured)]
        return texts, self.key((constants, function.__defaults__, function.__kwdefaults__, function.__dict__, named))

    def _op(self, op: OpOverload) -> Any:
        if is_builtin(op):
            return op_name(op)
        if is_inlined(op) or is_triton_op(op):
            raise NotStorable(f"uses {op_name(op)}, whose body tracing inlines")
        return str(schema(op)), sorted(map(str, op.tags)), self.key(fake_function(op))

    def _tensor(self, x: Tensor) -> Any:
        is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
        if not is_plain or (x.nbytes > _LARGEST_TENSOR and not x.is_meta):
            raise NotStorable(f"holds a {type(x).__name__} that is not a small, plain tensor")
        with real_tensors():
            return x.dtype, x.device, x.shape, x.stride(), None if x.is_meta else digest(bytes_of(x))


def _is_a_field(member: Any) -> bool:
    """Of a named tuple or of slots. The instances have the values."""
    return type(member).__name__ in ("_tuplegetter", "member_descriptor", "getset_descriptor")


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _named_by(code: types.CodeType, names: dict[str, Any], captured: Mapping[str, Any]) -> Iterator[Any]:
    """What the code gets from outside. Of a module, that is the attribute that it takes, or else all of the module."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, wanted = (it.argval for it in steps[i - 2 : i])
            try:
                module = importlib.import_module("." * level + step.argval, names.get("__package__"))
            except (ImportError, TypeError):
                raise NotStorable(f"imports {step.argval}, which cannot be found") from None
            yield from (getattr(module, name, module) for name in wanted) if wanted else [module]
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (step.opname.endswith("DEREF") and step.argval in captured):
            found = (
                captured[step.argval]
                if "DEREF" in step.opname
                else names.get(step.argval, getattr(builtins, step.argval, None))
            )
            for after in steps[i + 1 :]:
                if not isinstance(found, types.ModuleType) or after.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    break
                found = getattr(found, after.argval, None)
            yield found
