"""Undo functionalization where it costs a copy, and unwrap the calls that it wrapped.

AOTAutograd's graph writes nothing until the `copy_` into each mutated input at its end. Each storage in it is
therefore one *version* of a tensor, and an op may overwrite a version that nobody reads afterwards.
"""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, fx

from fxpasses.compat.higher_order_ops import (
    auto_functionalized,
    auto_functionalized_v2,
    get_mutable_args,
    triton_kernel_wrapper_functional,
    triton_kernel_wrapper_mutation,
)
from fxpasses.compat.operators import OpOverload, schema
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.graphs import nodes
from fxpasses.graphs.editing import NodeBuilder, call_directly, calls, refresh_alias, replace
from fxpasses.graphs.nodes import REBUILT_OUTPUTS, aten, storages, value
from fxpasses.graphs.views import clone_with_strides, strided_view
from fxpasses.ops.cuts import CutSet

_IN_PLACE: dict[Any, Any] = {
    aten.copy.default: aten.copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten._unsafe_index_put.default: aten.index_put_.default,
    aten.scatter.reduce: aten.scatter_.reduce,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter.value_reduce: aten.scatter_.value_reduce,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.scatter_reduce.two: aten.scatter_reduce_.two,
}
# op(base, source, *where) is `base` with `source` in the place of view(base, *where).
_VIEW_OF = {
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}
_WRITE_BACKS = {*_VIEW_OF, aten.copy.default}


def reinplace_writes(gm: fx.GraphModule, cuts: CutSet) -> None:
    """Turn functional updates into writes. The graph must be as functionalization left it."""
    _Rewriter(gm.graph, cuts).run()


class _Versions:
    """Who reads which version, as the functional graph has it."""

    def __init__(self, graph: fx.Graph, cuts: CutSet) -> None:
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.fake = {node: value(node) for node in graph.nodes}
        self.of: dict[fx.Node, Hashable] = {}
        self.reads: dict[Hashable, list[int]] = defaultdict(list)
        self.final_copy: dict[Hashable, int] = {}  # by input
        for node, position in self.position.items():
            self.of[node] = self._version(node)
            read = node.all_input_nodes
            if node.op == "output":
                rebuilt = node.meta.get(REBUILT_OUTPUTS, ())
                outputs = enumerate(tree_leaves(node.args))
                read = [output for i, output in outputs if isinstance(output, fx.Node) and i not in rebuilt]
            elif nodes.is_view(node) and not nodes.is_named(node, cuts):
                continue
            elif node.target is aten.copy_.default and read[0].op == "placeholder":
                self.final_copy[read[0]] = position
            # From its final copy on, an input holds its new value whatever is decided here.
            for version in {self.of[argument] for argument in read} - self.final_copy.keys():
                self.reads[version].append(position)

    def _version(self, node: fx.Node) -> Hashable:
        """An input is its own version: AOTAutograd has merged the mutated inputs that overlap."""
        if node.op == "placeholder":
            return node
        own = storages(self.fake[node])
        for source in node.all_input_nodes:
            if isinstance(self.of[source], fx.Node) and own & storages(self.fake[source]):
                return self.of[source]
        return frozenset(own)

    def reads_after(self, tensor: fx.Node, position: int) -> int:
        reads = self.reads[self.of[tensor]]
        return len(reads) - bisect.bisect_right(reads, position)

    def write_backs(self, base: fx.Node, result: fx.Node) -> list[fx.Node]:
        """The scatters and copies that do nothing but put `result` where `base` came from. Innermost first."""
        found, place = [], self.fake[base]
        while len(result.users) == 1:
            (user,) = result.users
            if user.target in _WRITE_BACKS and user.args[1] is result and user.args[0] is not result:
                view = outer = self.fake[user.all_input_nodes[0]]
                if user.target in _VIEW_OF:
                    view = nodes.run_fake(_VIEW_OF[user.target], (outer, *value(user.args[2:])), value(user.kwargs))
                if not nodes.same_elements(view, place):
                    break
                found.append(user)
                place = outer
            elif nodes.is_view(user) and isinstance(self.fake[user], Tensor):
                try:
                    place = nodes.run_fake(user.target, (place, *value(user.args[1:])), value(user.kwargs))
                except (RuntimeError, ValueError):  # the base's strides do not allow this view
                    break
            else:
                break
            result = user
        return found


class _Rewriter:
    def __init__(self, graph: fx.Graph, cuts: CutSet) -> None:
        self.graph, self.cuts = graph, cuts
        self.versions = _Versions(graph, cuts)
        self.done: set[fx.Node] = set()  # write-backs whose source was written in its place already
        self.input_of: dict[Hashable, Hashable] = {node: node for node in graph.find_nodes(op="placeholder")}
        self.foreign: set[Hashable] = set()  # versions in a constant, or in memory that an op may still use
        final = set(self.versions.final_copy.values())
        for node, version in self.versions.of.items():
            if isinstance(value(node), Tensor) and (node.op == "get_attr" or _is_opaque_result(node, cuts)):
                self.foreign.add(version)
            if self.versions.position[node] not in final:  # a write that a user's pass added
                self.foreign.update(self.versions.of[target] for target in nodes.written_by(node))

    def run(self) -> None:
        # Decide everything first, while the graph is still the one that was analysed.
        in_place = {(node, *place) for node in self.graph.nodes for place in self._decide(node)}
        starts = {
            node: [base.storage_offset() for base in value(node.kwargs.get("_all_bases", ()))]
            for node in self.graph.find_nodes(op="call_function", target=auto_functionalized_v2)
        }
        for node in calls(self.graph):
            refresh_alias(node)
            if node in self.done:
                replace(node, node.all_input_nodes[0])
            elif node.target is aten.copy_.default:
                self._finish_copy(node)
            elif (node, None, 0) in in_place:
                self._write_rows(node)
            elif (bases := _mutated_bases(node)) is not None:
                build = NodeBuilder(node)
                for key, base in bases.items():
                    targets = [
                        one if one is None or (node, key, i) in in_place else clone_with_strides(build, one)
                        for i, one in enumerate(tree_leaves(base))
                    ]
                    bases[key] = targets if isinstance(base, (list, tuple)) else targets[0]
                _call_mutating_op(build, node, bases, starts.get(node, []))

    def _decide(self, node: fx.Node) -> Iterator[tuple[Any, int]]:
        """The results that may take the memory of the value that they update.

        Each is its index in the node's result (None for the only one) and its place in the list there (else 0).
        """
        if node in self.done or node.op != "call_function":
            return
        if node.target in _IN_PLACE or node.target in _VIEW_OF:
            base, *operands = tree_leaves((node.args, node.kwargs))
            version = self.versions.of[base]
            overlaps = any(isinstance(x, fx.Node) and self.versions.of[x] == version for x in operands)
            # An intermediate stays functional, so that the code generator can fuse it.
            worthwhile = version in self.input_of and not nodes.is_named(node, self.cuts)
            if worthwhile and not overlaps and self._claim(node, base, [node]):
                yield None, 0
        for key, base in (_mutated_bases(node) or {}).items():
            for i, one in enumerate(tree_leaves(base)):
                results = [item for item in node.users if item.args[1] == key]
                if isinstance(base, (list, tuple)):
                    results = [item for result in results for item in result.users if item.args[1] == i]
                if one is not None and self._claim(node, one, results):
                    yield key, i

    def _claim(self, node: fx.Node, base: fx.Node, results: list[fx.Node]) -> bool:
        """Let `results`, which name one new value, take the memory of `base` if no reader could tell."""
        versions = self.versions
        version = versions.of[base]
        write_backs = versions.write_backs(base, results[0]) if len(results) == 1 else []
        if version in self.foreign or versions.reads_after(base, versions.position[node]) > len(write_backs):
            return False
        if write_backs:
            base, results = write_backs[-1].all_input_nodes[0], write_backs[-1:]
        if any(not nodes.same_strides(versions.fake[base], versions.fake[result]) for result in results):
            return False
        if version in self.input_of:
            # An input may change only if it is overwritten in the end, and nothing needs this value after that.
            end = versions.final_copy.get(self.input_of[version])
            if end is None or any(versions.reads_after(result, end) for result in results):
                return False
            self.input_of.update({versions.of[result]: self.input_of[version] for result in results})
        self.done.update(write_backs)
        return True

    def _write_rows(self, node: fx.Node) -> None:
        build, base = NodeBuilder(node), node.all_input_nodes[0]
        if node.target in _VIEW_OF:
            view = build.call(_VIEW_OF[node.target], base, *node.args[2:], **node.kwargs)
            build.add(aten.copy_.default, (view, node.args[1]), {}, value(view))
        else:
            build.add(_IN_PLACE[node.target], node.args, node.kwargs, value(base))
        replace(node, base)

    def _finish_copy(self, node: fx.Node) -> None:
        target, source = value(node.args[:2])
        if isinstance(source, Tensor) and storages(target) == storages(source):
            if nodes.same_elements(target, source):
                replace(node, node.all_input_nodes[0])
            else:
                node.update_arg(1, NodeBuilder(node).call(aten.clone.default, node.args[1]))


def _mutated_bases(node: fx.Node) -> dict[Any, Any] | None:
    """For a wrapped mutating call, the old value (or list of them) behind each new one, by its index in the result."""
    kwargs: Any = node.kwargs
    if node.target is triton_kernel_wrapper_functional:
        return {name: kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]}
    op = nodes.called_op(node)
    if node.target not in nodes.FUNCTIONALIZED or not isinstance(op, OpOverload):
        return None
    names = get_mutable_args(op)[0]
    if any(f"_{name}_dtype" in kwargs for name in names):
        return None  # an op tagged `out`: the wrapper allocates its outputs, and clones nothing
    bases = kwargs["_all_bases"] if node.target is auto_functionalized_v2 else map(kwargs.get, names)
    return dict(enumerate(bases, start=max(1, len(schema(op).returns))))


def _is_opaque_result(node: Any, cuts: CutSet) -> bool:
    """Whether an op that we cannot see into returned this tensor. The new value of its argument does not count."""
    index = None
    while node.target is operator.getitem:
        node, index = node.args
    return nodes.is_opaque(node, cuts) and index not in (_mutated_bases(node) or ())


def _call_mutating_op(build: NodeBuilder, node: fx.Node, bases: dict[Any, Any], starts: list[Any]) -> None:
    """Replace a wrapper with a call that writes into `bases`, whose storage offsets were `starts` when traced."""
    kwargs: dict[str, Any] = dict(node.kwargs)
    if node.target is triton_kernel_wrapper_functional:
        del kwargs["tensors_to_clone"]
        build.add(triton_kernel_wrapper_mutation, (), {**kwargs, "kwargs": {**kwargs["kwargs"], **bases}}, None)
        for item in list(node.users):
            replace(item, bases[item.args[1]])
        node.graph.erase_node(node)
        return

    op, ordered = nodes.called_op(node), list(bases.values())
    for i, name in enumerate(get_mutable_args(op)[0]):
        if node.target is auto_functionalized:
            kwargs[name] = ordered[i]
        elif (length := kwargs.get(f"_{name}_length")) is not None:
            kwargs[name] = [_view_argument(build, kwargs, f"_{name}_{j}", ordered, starts) for j in range(length)]
        else:
            kwargs[name] = _view_argument(build, kwargs, f"_{name}", ordered, starts)
    args: list[Any] = []
    keywords = {}
    for i, formal in enumerate(schema(op).arguments):
        if formal.name in kwargs and not formal.kwarg_only and len(args) == i:
            args.append(kwargs[formal.name])
        elif formal.name in kwargs:
            keywords[formal.name] = kwargs[formal.name]
    for item in list(node.users):  # a list of bases is no node, so its elements are replaced one by one
        if isinstance(elements := bases.get(item.args[1]), (list, tuple)):
            for element in list(item.users):
                replace(element, elements[element.args[1]])  # type: ignore[index]
            node.graph.erase_node(item)
    call_directly(node, op, args, keywords, first=0, others=bases)


def _view_argument(
    build: NodeBuilder, kwargs: dict[str, Any], prefix: str, bases: list[Any], starts: list[Any]
) -> fx.Node | None:
    """The tensor that auto_functionalized_v2 describes in the keywords that start with `prefix`."""
    if (index := kwargs.get(f"{prefix}_base_index")) is None:
        return None
    if f"{prefix}_slice_dim" in kwargs:
        dim, start, end = (kwargs[f"{prefix}_slice_{part}"] for part in ("dim", "start", "end"))
        if nodes.equal([starts[index]], [0]):
            return build.call(aten.slice.Tensor, bases[index], dim, start, end)
        # Torch counts these bounds from the start of the storage, and not from the base's first element.
        size, stride = list(value(bases[index]).shape), value(bases[index]).stride()
        size[dim], offset = value(end) - value(start), value(start) * stride[dim] - starts[index]
        return strided_view(build, bases[index], [*map(build.size, size)], [*map(build.size, stride)], offset)
    if f"{prefix}_storage_offset" in kwargs:
        size, stride, offset = (kwargs[f"{prefix}_{part}"] for part in ("size", "stride", "storage_offset"))
        return strided_view(build, bases[index], size, stride, value(offset) - starts[index])
    return bases[index]
