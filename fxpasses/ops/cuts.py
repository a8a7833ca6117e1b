"""Which ops the user asked to cut: names, op objects and rules, parsed and checked."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fxpasses.compat.inductor_config import inductor_setting
from fxpasses.compat.operators import (
    OpOverload,
    OpOverloadPacket,
    find_packet,
    is_composite,
    is_triton_op,
    overloads,
    packet_name,
    registered_names,
    unwrap_custom_op,
)
from fxpasses.errors import OpNameError
from fxpasses.ops.names import op_name


@dataclass(frozen=True)
class Rule:
    """Cut the calls of `op` for which `when` is true, and give `reason` in the plan.

    `when` is called as the op is, with fake tensors and with defaults filled in. Without it, every call is cut.
    `capture_if` is called with no arguments, once for each call of a compiled graph. If it says yes, the op is recorded
    along with the work around it.
    """

    op: Any
    when: Callable[..., Any] | None = None
    reason: str | None = None
    capture_if: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        if self.when is not None and not callable(self.when):
            raise OpNameError(f"A Rule's `when` must be a function of the op's arguments, not {self.when!r}.")
        if self.reason is not None and not isinstance(self.reason, str):
            raise OpNameError(f"A Rule's `reason` must be a string, not {self.reason!r}.")
        if self.capture_if is not None and not _takes_nothing(self.capture_if):
            raise OpNameError(
                "A Rule's `capture_if` must be a function of no arguments, such as `lambda: batch.only_decodes`, "
                f"not {self.capture_if!r}. It is asked before the op's arguments exist."
            )


def _takes_nothing(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # a function written in C may not say what it takes
        pass
    return True


@dataclass(frozen=True)
class NamedCut:
    """One item of the user's list, resolved."""

    name: str  # "ns::op" for a packet, "ns::op.overload" for one overload
    overloads: tuple[OpOverload, ...]
    when: Callable[..., Any] | None = None
    reason: str | None = None
    capture_if: Callable[[], Any] | None = None


@dataclass(frozen=True)
class CutSet:
    """The ops to cut, as `resolve_cuts` returns them."""

    entries: tuple[NamedCut, ...] = ()

    @cached_property
    def by_overload(self) -> dict[OpOverload, list[NamedCut]]:
        table: dict[OpOverload, list[NamedCut]] = {}
        for entry in self.entries:
            for op in entry.overloads:
                table.setdefault(op, []).append(entry)
        return table

    @cached_property
    def overloads(self) -> frozenset[OpOverload]:
        """Every overload that is named, by a rule too."""
        return frozenset(self.by_overload)

    @cached_property
    def inlinable(self) -> dict[str, list[NamedCut]]:
        """By packet name, the entries that tracing may replace with other ops."""
        table: dict[str, list[NamedCut]] = {}
        for entry in (entry for entry in self.entries if entry.overloads):
            is_aten_packet = entry.name.startswith("aten::") and "." not in entry.name  # decomposed, or made functional
            if is_aten_packet or any(is_composite(op) or is_triton_op(op) for op in entry.overloads):
                table.setdefault(packet_name(entry.overloads[0]), []).append(entry)
        return table

    def names(self, op: object) -> bool:
        """Whether this overload is named."""
        return op in self.overloads

    @property
    def reasons(self) -> dict[str, str | None]:
        """By each entry's name. This is all that a saved file can hold of it."""
        return {entry.name: entry.reason for entry in self.entries}

    def conditions(self, rules: Collection[str]) -> tuple[Callable[[], Any], ...]:
        """The distinct `capture_if` of the rules of these names."""
        found = [entry.capture_if for entry in self.entries if entry.capture_if and entry.name in rules]
        return tuple(it for i, it in enumerate(found) if it not in found[:i])

    @property
    def key(self) -> str | None:
        """A string for cache keys, the same in every process; None if there is a predicate, which has no such name."""
        if any(entry.when for entry in self.entries):
            return None
        return repr(sorted({(entry.name, entry.reason or "", bool(entry.capture_if)) for entry in self.entries}))


def resolve_cuts(ops: Any = None) -> CutSet:
    """Parse one op or a list of them: names, op objects or rules. None reads Inductor's list, as it is now."""
    if ops is None:
        ops = list(inductor_setting("custom_should_partition_ops") or ())
    if isinstance(ops, CutSet):
        return ops
    if isinstance(ops, (str, bytes, OpOverloadPacket)) or not isinstance(ops, Iterable):
        ops = [ops]
    entries = [_resolve(item) for item in ops]
    if isinstance(ops, (set, frozenset)):
        entries.sort(key=lambda entry: entry.name)  # plans must not depend on the hash seed
    return CutSet(tuple(entries))


def _resolve(item: Any) -> NamedCut:
    rule = item if isinstance(item, Rule) else Rule(item)
    op = _parse(rule.op) if isinstance(rule.op, str) else unwrap_custom_op(rule.op)
    if isinstance(op, OpOverload):
        return NamedCut(op_name(op), (op,), rule.when, rule.reason, rule.capture_if)
    if isinstance(op, OpOverloadPacket):
        return NamedCut(op_name(op), overloads(op), rule.when, rule.reason, rule.capture_if)
    name = getattr(op, "__name__", None)
    guess = f" Did you mean 'aten::{name}'?" if isinstance(name, str) and find_packet("aten", name) else ""
    raise OpNameError(
        f"Cannot cut at {op!r}: it is not a registered operator. Give a name such as 'mylib::attention', an op from "
        f"torch.ops, a torch.library.custom_op or a Rule.{guess}"
    )


def _parse(text: str) -> OpOverload | OpOverloadPacket:
    parts = text.strip().removeprefix("torch.ops.").replace("::", ".", 1).split(".")
    if len(parts) == 4 and parts[2] == parts[3]:
        parts.pop()  # Inductor appends the overload to a name that already ends in it
    if len(parts) not in (2, 3) or not all(part.isidentifier() for part in parts):
        raise OpNameError(
            f"{text!r} is not an op name. Write 'namespace::op' or 'namespace::op.overload', one op to a string."
            + _suggest(text.strip())
        )
    packet = find_packet(parts[0], parts[1])
    if packet is None:
        raise OpNameError(
            f"No op named {text!r} is registered.{_suggest('::'.join(parts[:2]))} "
            "If the name is right, import the module that defines the op first."
        )
    if len(parts) == 2:
        return packet
    if parts[2] not in packet.overloads():
        known = ", ".join(repr(op_name(op)) for op in overloads(packet))
        raise OpNameError(f"{text!r} names no overload. Use {op_name(packet)!r} for all of them, or one of {known}.")
    overload: OpOverload = getattr(packet, parts[2])
    return overload


def _suggest(name: str) -> str:
    registered = registered_names()
    ending = "::" + name.rpartition("::")[2]
    nearest = [other for other in registered if other.endswith(ending)] + difflib.get_close_matches(name, registered)
    return f" Did you mean {' or '.join(map(repr, list(dict.fromkeys(nearest))[:3]))}?" if nearest else ""
