"""Values: pure functions of a kernel's axes and of the memory as it was before the kernel."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fxpasses.codegen.ir.buffers import Buffer
from fxpasses.codegen.ir.index import Atom, Axis, Index
from fxpasses.codegen.ir.node import Node, Rewriter
from fxpasses.codegen.ir.sizes import Size, normal, show
from fxpasses.codegen.ir.tiling import Tiling

HALVES = (torch.float16, torch.bfloat16)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
NARROW_FLOATS = (*HALVES, *FLOAT8S)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64)
PREDICATES = frozenset({"lt", "le", "eq", "ne", "signbit"})


def _operator(op: str, reflected: bool = False) -> Any:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


class Value(Node):
    """Floats of 8 and 16 bits are only loaded, selected, cast and stored; until emitting, arithmetic is in float32."""

    dtype: torch.dtype

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Value:
        return self * -1  # 0 - x would lose the sign of zero

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == torch.bool else -1)


@dataclass(frozen=True, eq=False, repr=False)
class Const(Value):
    bits: int  # a float's are those of a double, so that NaN equals itself and -0.0 differs from 0.0
    dtype: torch.dtype

    @property
    def value(self) -> int | float:
        return struct.unpack("d", struct.pack("q", self.bits))[0] if self.dtype.is_floating_point else self.bits

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, eq=False)
class Scalar(Value):
    """A symbolic number, which the host evaluates and passes as an int64 or a float64."""

    expression: Any
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Position(Value):
    """An index used as a number."""

    index: Index
    dtype = torch.int64

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.index,)

    def rebuild(self, *children: Any) -> Value:
        return position(*children)


@dataclass(frozen=True, eq=False)
class Below(Value):
    """index < bound. Unlike a comparison of values, the scheduler can reason about it."""

    index: Index
    bound: Size
    dtype = torch.bool

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.index,)

    def rebuild(self, *children: Any) -> Value:
        return below(children[0], self.bound)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Value):
    """An element of a buffer, or zero where the mask is false."""

    buffer: Buffer
    dtype: torch.dtype
    index: Index
    mask: Value

    @property
    def children(self) -> tuple[Node, ...]:
        return self.index, self.mask

    def rebuild(self, *children: Any) -> Value:
        return const(0, self.dtype) if children[1] is FALSE else Load(self.buffer, self.dtype, *children)

    def __repr__(self) -> str:
        return f"{self.buffer.name}[{self.index}{'' if self.mask is TRUE else f' if {self.mask}'}]"


@dataclass(frozen=True, eq=False, repr=False)
class Indirect(Atom):
    """A value used as an index. Outside [0, bound) it is an error, unless the mask is false, and then it is 0."""

    value: Value
    bound: Size
    mask: Value

    @property
    def children(self) -> tuple[Node, ...]:
        return self.value, self.mask

    def rebuild(self, *children: Any) -> Index:
        return indirect(children[0], self.bound, children[1])

    @property
    def high(self) -> Size:
        return normal(self.bound - 1)

    @cached_property
    def order(self) -> tuple[str, int]:
        return "~", self.serial

    def __repr__(self) -> str:
        return f"checked(#{self.serial} < {show(self.bound)})"


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Value):
    op: str
    dtype: torch.dtype
    args: tuple[Value, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.args

    def rebuild(self, *children: Any) -> Value:
        if self.op == "as_float":
            return as_float(children[0], self.dtype)
        return cast(children[0], self.dtype) if self.op == "cast" else apply(self.op, *children)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


class Fold(Value):
    """A value that consumes an axis. Inside it, that axis hides any outer one of the same name."""

    axis: Axis

    def free_axes(self) -> frozenset[Axis]:
        return super().free_axes() - {self.axis}


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Fold):
    op: str  # "sum", "prod", "max" or "min"; the last two let NaN win
    axis: Axis
    body: Value
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)

    def rebuild(self, *children: Any) -> Value:
        return Reduce(self.op, self.axis, children[0], self.dtype)

    def __repr__(self) -> str:
        return f"{self.op}({self.body} for {self.axis})"


@dataclass(frozen=True, eq=False, repr=False)
class Dot(Fold):
    """The sum of left * right in float32, or in int32 for integers."""

    axis: Axis
    left: Value
    right: Value
    tiling: Tiling

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return torch.float32 if self.left.dtype.is_floating_point else torch.int32

    @property
    def children(self) -> tuple[Node, ...]:
        return self.left, self.right

    def rebuild(self, *children: Any) -> Value:
        return Dot(self.axis, children[0], children[1], self.tiling)

    def __repr__(self) -> str:
        return f"dot({self.left}, {self.right} for {self.axis})"


@dataclass(frozen=True, eq=False)
class Scan(Value):
    """The running sum or product of `body` along an axis, which stays free."""

    op: str
    axis: Axis
    body: Value
    dtype: torch.dtype

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)

    def free_axes(self) -> frozenset[Axis]:
        return self.body.axes | {self.axis}

    def rebuild(self, *children: Any) -> Value:
        return Scan(self.op, self.axis, children[0], self.dtype)


def const(number: Any, dtype: torch.dtype) -> Const:
    """A number as eager converts it: floats round, and integers wrap."""
    if dtype == torch.bool:
        return Const(int(bool(number)), dtype)
    if dtype.is_floating_point:
        return Const(struct.unpack("q", struct.pack("d", _rounded(float(number), dtype)))[0], dtype)
    limits = torch.iinfo(dtype)
    return Const((int(number) - limits.min) % (1 << limits.bits) + limits.min, dtype)


def _rounded(number: float, dtype: torch.dtype) -> float:
    if dtype == torch.float64:
        return number
    if dtype in FLOAT8S:
        return torch.tensor(number, dtype=torch.float32, device="cpu").to(dtype).item()
    try:
        packed = struct.pack("f", number)
        if dtype == torch.bfloat16 and number == number:
            (bits,) = struct.unpack("I", packed)
            packed = struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000)
        (single,) = struct.unpack("f", packed)
        return struct.unpack("e", struct.pack("e", single))[0] if dtype == torch.float16 else single
    except OverflowError:
        return number * float("inf")


TRUE, FALSE = const(True, torch.bool), const(False, torch.bool)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is done."""
    return torch.float32 if dtype in NARROW_FLOATS else dtype


def cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const) and (dtype.is_floating_point or not value.dtype.is_floating_point):
        return const(value.value, dtype)
    if isinstance(value, Apply) and value.op == "cast" and value.args[0].dtype == dtype and wide(dtype) == value.dtype:
        return value.args[0]
    if torch.float32 not in (value.dtype, dtype) and (value.dtype in NARROW_FLOATS or dtype in NARROW_FLOATS):
        return cast(cast(value, torch.float32), dtype)
    if dtype == torch.bool:
        return apply("ne", value, 0)
    if dtype in INTEGERS[:3] and value.dtype.is_floating_point:
        return cast(cast(value, torch.int64), dtype)  # wraps as eager does, where a direct conversion saturates
    return Apply("cast", dtype, (value,))


def as_float(bits: Value, dtype: torch.dtype = torch.float32) -> Value:
    return Apply("as_float", dtype, (bits,))


def apply(op: str, *operands: Any) -> Value:
    """An elementwise operation. Python numbers take the type of the other operands."""
    typed = operands[1:] if op == "where" else operands
    dtype = next(operand.dtype for operand in typed if isinstance(operand, Value))
    args = tuple(operand if isinstance(operand, Value) else const(operand, dtype) for operand in operands)
    if op == "where" and (isinstance(args[0], Const) or args[1] is args[2]):
        return args[1] if args[0] is TRUE else args[2]
    if op == "div" and args[0] is const(1, dtype) and isinstance(args[1], Apply) and args[1].op == "sqrt":
        return apply("rsqrt", *args[1].args)  # one instruction for dozens, and what eager's norms use
    if op == "div" and isinstance(args[1], Const) and math.frexp(args[1].value)[0] == 0.5 and args[1].value >= 1:
        return args[0] * (1 / args[1].value)  # exact for a power of two
    if dtype == torch.bool:
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
        if op in ("lt", "le"):
            return ~args[0] & args[1] if op == "lt" else ~args[0] | args[1]
        if op == "xor" and isinstance(args[0], Const) and isinstance(args[1], Const):
            return const(args[0] is not args[1], dtype)
        if op in ("and", "or"):
            neutral = TRUE if op == "and" else FALSE
            for one, other in (args, args[::-1]):
                if isinstance(one, Const) or one is other:
                    return other if one is neutral else one
    return Apply(op, torch.bool if op in PREDICATES else dtype, args)


def where(condition: Value, then: Any, otherwise: Any) -> Value:
    return apply("where", condition, then, otherwise)


def position(index: Index) -> Value:
    if index.terms:
        return Position(index)
    return const(index.constant, torch.int64) if type(index.constant) is int else Scalar(index.constant, torch.int64)


def below(index: Index, bound: Size) -> Value:
    if index.always_below(bound):
        return TRUE
    if (index - bound).never_negative:
        return FALSE
    return Below(*(index - index.constant).coarsened(normal(bound - index.constant)))


def inside(index: Index, bound: Size) -> Value:
    return ~below(index, 0) & below(index, bound)


def indirect(value: Value, bound: Size, mask: Value = TRUE) -> Index:
    known = value.index if isinstance(value, Position) else Index(value.bits, ()) if isinstance(value, Const) else None
    return known if known is not None and known.within(bound) else Indirect(value, bound, mask).index


class Masking(Rewriter):
    """Makes each load, and each check of an index, depend on the condition that is given for it."""

    def __init__(self, condition_for: Callable[[Node], Value]) -> None:
        super().__init__()
        self.condition_for = condition_for

    def visit(self, node: Node) -> Any:
        if not isinstance(node, Load | Indirect):
            return super().visit(node)
        return node.rebuild(self(node.children[0]), self(node.mask) & self.condition_for(node))


def masked(value: Value, condition: Value) -> Value:
    """The value with no load made and no index checked where the condition is false."""
    return value if condition is TRUE else Masking(lambda _: condition)(value)


def varying(value: Value, *axes: Axis) -> Value:
    """The same value, taken to vary along these axes whether or not it does."""
    for axis in axes:
        value = value if axis in value.axes else apply("after", value, Position(axis.index))
    return value


def identity(op: str, dtype: torch.dtype) -> Const:
    """The value that leaves a reduction's result as it is."""
    if op in ("sum", "prod"):
        return const(op == "prod", dtype)
    if dtype.is_floating_point:
        return const(float("-inf" if op == "max" else "inf"), dtype)
    return const(torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max, dtype)


COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def unrolled(op: str, axis: Axis, body: Value) -> Value:
    """A short reduction as straight-line code, which fuses as any pointwise value does."""
    terms = [Substitution({axis: Index(i, ())})(body) for i in range(axis.extent)]
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [apply(COMBINE[op], *pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return terms[0]


class Substitution(Rewriter):
    """Replaces free axes by indices, all at once."""

    def __init__(self, mapping: Mapping[Axis, Index]) -> None:
        self.mapping = {axis: index for axis, index in mapping.items() if index is not axis.index}
        super().__init__(known=self.mapping)

    def visit(self, node: Node) -> Any:
        if node.axes.isdisjoint(self.mapping):
            return node
        if isinstance(node, Fold) and node.axis in self.mapping:
            outer = {axis: index for axis, index in self.mapping.items() if axis is not node.axis}
            return node.rebuild(*map(Substitution(outer), node.children))
        if isinstance(node, Apply) and node.op == "where" and isinstance(test := self(node.args[0]), Const):
            return self(node.args[1 if test is TRUE else 2])  # so one part of a concatenation never visits the others
        return super().visit(node)
