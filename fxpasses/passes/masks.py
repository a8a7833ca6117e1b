"""Drop attention masks that hide nothing, and turn causal ones into `is_causal=True`.

Model libraries build a mask when they are traced and pass none in eager, and a mask rules out the fastest kernels.
This runs on Dynamo's graph, since AOTAutograd has to choose the kernel and its backward.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxpasses.codegen.ir import masks
from fxpasses.codegen.ir.index import coordinates
from fxpasses.codegen.ir.sizes import size_of
from fxpasses.codegen.ir.values import Value
from fxpasses.codegen.lower import lower
from fxpasses.compat.fake_tensors import python_dispatcher, real_tensors
from fxpasses.compat.higher_order_ops import tag_activation_checkpoint
from fxpasses.compat.operators import HigherOrderOperator
from fxpasses.compat.pytrees import tree_leaves
from fxpasses.compat.symbolic_sizes import bounds_of
from fxpasses.compat.tensor_internals import is_transformed, storage_id, write_count
from fxpasses.executable.target import Target
from fxpasses.graphs import nodes
from fxpasses.graphs.attention import arguments_of, attention_calls, example, set_arguments
from fxpasses.graphs.nodes import storages
from fxpasses.ops.cuts import CutSet
from fxpasses.ops.facts import is_builtin, op_facts
from fxpasses.ops.names import every_overload
from fxpasses.passes.mask_following import TEMPLATE_ARGUMENT, MaskEvaluator, MaskFollower, MaskTracer, Unprovable

_EVALUATION_LIMIT = 1 << 24  # elements


def simplify_attention_masks(gm: fx.GraphModule, cuts: CutSet) -> None:
    attention = attention_calls(gm, cuts)
    if not attention:
        return
    prover = _Prover([node for module in nodes.graphs_of(gm) for node in module.graph.nodes], cuts)
    verdicts: dict[object, str | None] = {}
    for node in attention:
        arguments = arguments_of(node)
        mask = arguments.get("attn_mask")
        if not isinstance(mask, fx.Node) or arguments.get("is_causal", False) is not False:
            continue
        lengths = [example(arguments[name]).shape[-2] for name in ("query", "key")]
        key = (prover.outer.get(mask, mask), str(lengths))
        if key not in verdicts:
            verdicts[key] = prover.classify(mask, lengths)
        if verdicts[key] is not None:
            set_arguments(node, arguments | {"attn_mask": None, "is_causal": verdicts[key] == "causal"})
    if any(verdicts.values()):
        for module in nodes.graphs_of(gm):
            module.recompile()


class _Prover:
    """Runs a mask's ancestors again on fake tensors. A small mask of fixed sizes is computed, and any other lowered."""

    def __init__(self, everything: list[fx.Node], cuts: CutSet) -> None:
        self.cuts = cuts
        self.outer: dict[fx.Node, Any] = {}  # what a checkpointed region's placeholders stand for
        self.writes: dict[int, set[int | None]] = {}  # by storage: the write counts of the tensors in it
        for node in everything:
            if any(map(is_transformed, tree_leaves(example(node)))):
                continue
            if isinstance(fake := example(node), Tensor):
                self.writes.setdefault(storage_id(fake), set()).add(write_count(fake))
            if node.target is tag_activation_checkpoint:
                body = getattr(node.graph.owning_module, node.all_input_nodes[0].target)  # type: ignore[arg-type]
                self.outer.update(zip(body.graph.find_nodes(op="placeholder"), node.args[1:]))
            elif _may_write_uncounted(node.target):
                for storage in storages(example(node.all_input_nodes)):
                    self.writes.setdefault(storage, set()).add(None)
        # A region's body comes after the graph that calls it, but its nodes follow only their own ancestors.
        self.order = {node: i for i, node in enumerate(everything)}

    def classify(self, mask: fx.Node, lengths: list[Any]) -> str | None:
        """Gives "open" if the mask hides nothing, "causal" if it hides just the later keys, else None."""
        try:
            steps = self._ancestors(mask)
            shapes = [fake.shape for fake in map(example, steps) if isinstance(fake, Tensor)]
            fixed = all(isinstance(size, int) for shape in (*shapes, lengths) for size in shape)
            symbols = any(isinstance(example(x), torch.SymInt) for step in steps for x in step.all_input_nodes)
            if fixed and not symbols and max(shape.numel() for shape in shapes) <= _EVALUATION_LIMIT:
                evaluator = MaskEvaluator(self.cuts)
                return _classify_values(evaluator.value_of(self._replay(steps, mask, evaluator)), lengths)
            tracer = MaskTracer(self.cuts)
            return _classify_formula(tracer.graph_of(self._replay(steps, mask, tracer)), lengths)
        except Unprovable:
            return None

    def _ancestors(self, mask: fx.Node) -> list[fx.Node]:
        found: set[fx.Node] = set()
        pending = [mask]
        while pending:
            node = pending.pop()
            if node in found or isinstance(example(node), torch.SymInt):
                continue
            found.add(node)
            if node in self.outer:
                pending.append(self.outer[node])
                continue
            module = getattr(node.target, "__module__", None) or ""
            if node.op not in ("call_function", "call_method") or "functorch" in module:
                raise Unprovable
            if isinstance(node.target, HigherOrderOperator):
                raise Unprovable
            template = TEMPLATE_ARGUMENT.get(nodes.spelling(node))
            fx.map_arg(([x for i, x in enumerate(node.args) if i != template], node.kwargs), pending.append)
        return sorted(found, key=self.order.__getitem__)

    def _replay(self, steps: list[fx.Node], mask: fx.Node, follower: MaskFollower) -> Tensor:
        fakes: dict[fx.Node, Any] = {}
        with torch.inference_mode(False), example(mask).fake_mode, python_dispatcher(), follower:
            for node in steps:
                if node in self.outer:
                    fakes[node] = fakes.get(self.outer[node], example(node))
                    continue
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: fakes.get(x, example(x)))  # type: ignore
                call: Any = getattr(Tensor, node.target, None) if isinstance(node.target, str) else node.target
                if call is None:
                    raise Unprovable
                fakes[node] = call(*args, **kwargs)
        for node, fake in fakes.items():
            # Dynamo's tensors have seen every write in the graph. Ours must have seen the same ones.
            if isinstance(fake, Tensor):
                traced = example(node)
                if self.writes[storage_id(traced)] != {write_count(fake)} or traced.dtype != fake.dtype:
                    raise Unprovable
        return fakes[mask]


def _may_write_uncounted(target: Any) -> bool:
    if isinstance(target, HigherOrderOperator):
        return True
    return any(not is_builtin(op) and op_facts(op).written for op in every_overload(target))


def _classify_formula(graph: fx.Graph, lengths: list[Any]) -> str | None:
    def always(verdict: int, known: Mapping[Value, Value]) -> bool:
        found = masks.outcomes(formula, known)
        numbers = [torch.tensor(each.value, dtype=each.dtype, device="cpu") for each in found or ()]
        return found is not None and all(_shown_and_hidden(number)[verdict] for number in numbers)

    with real_tensors():
        program = lower(graph, Target("cpu", "no card"), deterministic=False)
        (view,), shown, hidden = program.outputs, 0, 1
        symbols = [n for n in lengths if isinstance(size_of(n), sympy.Symbol)]
        largest = {size_of(n): most for n in symbols if (most := bounds_of(n)[1]) is not None}
        formula = masks.element(program, view, at := coordinates(view.sizes), largest)
        if always(shown, {}):
            return "open"
        if view.sizes[-2:] != tuple(map(size_of, lengths)):
            return None
        earlier, later = (masks.assuming_at_most(at[-1], at[-2], holds) for holds in (True, False))
        return "causal" if always(shown, earlier) and always(hidden, later) else None


def _classify_values(mask: Tensor, lengths: list[int]) -> str | None:
    with real_tensors():
        shown, hidden = _shown_and_hidden(mask)
        if shown.all():
            return "open"
        earlier = torch.ones(lengths, dtype=torch.bool, device="cpu").tril()
        return "causal" if list(mask.shape[-2:]) == lengths and torch.where(earlier, shown, hidden).all() else None


def _shown_and_hidden(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Where a boolean or additive mask leaves a score alone, and where it takes the score's weight to zero."""
    if mask.dtype == torch.bool:
        return mask, ~mask
    if not mask.is_floating_point():
        raise Unprovable
    return mask == 0, mask <= torch.finfo(mask.dtype).min
