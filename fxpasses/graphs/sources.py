"""Where in the user's program a node came from."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable

import torch
from torch import fx

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)[^\n]*(?:\n(?!\s*File ")[ \t]*([^\n]*))?', re.MULTILINE)
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, "<")
_INDEXING = re.compile(r"""\._(?:modules|parameters)\[['"]([^'"]*)['"]\]|\[['"]?([^\]'"]*)['"]?\]""")


def source_line(node: fx.Node) -> str | None:
    """As "model.py:12: y = x @ w": the innermost frame that is not torch's."""
    trace = node.meta.get("stack_trace")
    return _innermost_user_frame(trace) if trace else None


def shortened(trace: str) -> str:
    """A stack trace that gives the same `source_line`, and holds no folder."""
    place, _, code = (_innermost_user_frame(trace) or "").partition(": ")
    file, _, line = place.rpartition(":")
    return f'File "{file}", line {line}\n{code}' if place else ""


def first_line(nodes: Iterable[fx.Node]) -> str | None:
    return next(filter(None, (source_line(node) for node in nodes if node.op != "placeholder")), None)


def module_path(node: fx.Node) -> str | None:
    """As "layers.0.qkv"."""
    if node.op == "call_module":
        return str(node.target)
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    innermost = next(reversed(stack.values()))
    return _dotted(innermost[0] if isinstance(innermost, tuple) else str(innermost))


@functools.lru_cache(maxsize=4096)
def _innermost_user_frame(trace: str) -> str | None:
    frames = _FRAME.findall(trace)
    if not frames:
        return None
    path, line, code = ([frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames)[-1]
    place = f"{os.path.basename(path)}:{line}"
    return f"{place}: {code.strip()}" if code.strip() else place


@functools.lru_cache(maxsize=4096)
def _dotted(path: str) -> str | None:
    """Dynamo writes the expression that it reached the module by, as "L['self'].layers[0]".

    Under a decorator, `self` is `args[0]`.
    """
    dotted = _INDEXING.sub(lambda match: f".{match[1] or match[2]}", path)
    return re.sub(r"^[LG]\.((self|args\.0)\b\.?)?", "", dotted) or None
