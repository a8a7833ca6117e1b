"""`rewrite`: a pass from two plain functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.infra.pass_base import PassResult

from fxpasses.codegen.lower import decompositions
from fxpasses.compat.fake_tensors import FakeTensorMode, real_tensors
from fxpasses.compat.pattern_tracing import core_aten_decompositions, faking_constants, inductors_decompositions
from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.symbolic_sizes import new_fake_mode
from fxpasses.diagnostics.records import NearMiss, PassInfo
from fxpasses.diagnostics.wording import first_line_of, plural
from fxpasses.errors import PassError
from fxpasses.graphs import nodes
from fxpasses.graphs.metadata import fake_modes, recompute
from fxpasses.graphs.nodes import aten, value
from fxpasses.graphs.tracing import DIALECT, Dialect
from fxpasses.ops.nests import leaves
from fxpasses.passes.rewriting.binding import Arguments, results_of
from fxpasses.passes.rewriting.guessing import appears_in, is_wildcard
from fxpasses.passes.rewriting.search import Pattern
from fxpasses.passes.rewriting.sweep import Recipe, Sweep
from fxpasses.passes.rewriting.terms import Sight, Terms, Use
from fxpasses.passes.users.protocol import REWRITES, Keyed, name_of


class RewriteResult(PassResult):
    matches: int
    near_misses: tuple[NearMiss, ...]


def rewrite(
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    example_inputs: Sequence[Any],
    when: Callable[..., Any] | None = None,
) -> Callable[[fx.GraphModule], RewriteResult]:
    """A pass that puts `replacement` wherever an ATen graph computes `pattern`, at any sizes.

    All three functions take the same arguments. Those that are ints or floats in `example_inputs` match any number.
    `when` is given a match's fake tensors and numbers, and may refuse it.
    """
    for role, function in (("pattern", pattern), ("replacement", replacement), ("when", when or callable)):
        if not callable(function):
            raise TypeError(f"rewrite's {role} must be a function, and is a {type(function).__name__}.")
    given = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
    if not isinstance(given, list | tuple) or any(isinstance(x, Tensor) for it in given for x in _inside(it)):
        raise TypeError(
            "example_inputs must be a flat tuple, with a tensor or a number for each of the pattern's arguments."
        )
    with private_apis_for("`rewrite`"):
        return Rewrite(pattern, replacement, given, when)


def _inside(argument: Any) -> list[Any]:
    return [] if isinstance(argument, Tensor) else list(leaves(argument))


class Rewrite(Keyed):
    def __init__(self, pattern: Any, replacement: Any, examples: Sequence[Any], when: Any) -> None:
        self.__name__ = name_of(pattern)
        # Only their layouts matter, so their memory is let go of.
        self.devices = tuple(x.device if isinstance(x, Tensor) else None for x in examples)
        with real_tensors():
            light = tuple(x.detach().to("meta") if isinstance(x, Tensor) else x for x in examples)
        self.recipe = Recipe(pattern, replacement, light, when)
        self._check()

    def key_parts(self) -> object:
        return vars(self.recipe), self.devices

    def __repr__(self) -> str:
        return f"<rewrite of {self.__name__}>"

    @private_apis_for("`rewrite`")
    def __call__(self, gm: fx.GraphModule | fx.Graph) -> RewriteResult:
        if not isinstance(gm, fx.GraphModule | fx.Graph):
            remedy = " Pass its .module()." if hasattr(gm, "graph_signature") else ""
            raise TypeError(f"A rewrite takes a GraphModule, and got a {type(gm).__name__}.{remedy}")
        # Inductor hands a pass the bare graph, and needs it to stay functional.
        gm, is_functional = (gm.owning_module, True) if isinstance(gm, fx.Graph) else (gm, False)
        assert isinstance(gm, fx.GraphModule)
        sweep = Sweep(self.recipe, gm.graph, mode := _settled_mode(gm))
        with faking_constants(mode):
            forms = self._forms(gm, sweep.graph, is_functional)
            for rough, dialect in forms:
                sweep.replace_all(rough, dialect)
            misses = sweep.near_misses(forms[0][0])
        if sweep.matches:
            gm.graph.lint()
            gm.recompile()
        gm.meta.get(REWRITES, []).append(PassInfo(self.__name__, sweep.matches, misses))
        result = RewriteResult(gm, sweep.matches > 0)
        result.matches, result.near_misses = sweep.matches, misses
        return result

    def _forms(self, gm: fx.GraphModule, graph: Terms, is_functional: bool) -> list[tuple[Pattern, Dialect]]:
        """The pattern in each dialect that the graph may be in. The one that has the most of its ops comes first."""
        kinds, forms = {graph[node].kind for node in gm.graph.nodes}, dict[str, tuple[Pattern, Dialect]]()
        for dialect in _dialects(gm, is_functional):
            traced = self._on_examples("pattern", dialect)
            if (rough := Pattern(traced, Sight.CASTS)).real:
                forms.setdefault(traced.code, (rough, dialect))
        if not forms:
            raise PassError(f"The pattern {self.__name__} only takes views, so there is nothing to match.")

        def share(form: tuple[Pattern, Dialect]) -> float:
            return sum(form[0][node].kind in kinds for node in form[0].real) / len(form[0].real)

        first, *others = sorted(forms.values(), key=share, reverse=True)
        return [first, *(form for form in others if share(form) == 1)]

    def _on_examples(self, role: str, dialect: Dialect) -> fx.GraphModule:
        mode, graph, given = new_fake_mode(), fx.Graph(), []
        for it, device in zip(self.recipe.examples, self.devices, strict=True):
            if device is not None:
                fake = _fake_like(it, device, mode)
                (node := graph.placeholder("x")).meta["val"] = fake
                it = Use(node, fake)
            given.append(it)
        try:
            return Arguments(given).trace(getattr(self.recipe, role), dialect, mode, adds_guards=False)
        except Exception as error:
            raise PassError(
                f"The {role} of the rewrite {self.__name__} cannot be traced on its example inputs: "
                f"{first_line_of(error)}"
            ) from error

    def _check(self) -> None:
        """Says now what would keep it from ever matching."""
        examples, name = self.recipe.examples, self.__name__
        tensors = [i for i, device in enumerate(self.devices) if device is not None]
        if not tensors:
            raise PassError(f"The rewrite {name} needs a tensor among its example inputs.")
        ours, theirs = (self._on_examples(role, Dialect()) for role in ("pattern", "replacement"))
        counts = [len(results_of(it)) - len(tensors) for it in (ours, theirs)]
        if counts[0] != counts[1]:
            raise PassError(
                f"The pattern {name} returns {plural(counts[0], 'tensor')}, and its replacement {counts[1]}. "
                "Return the same from both."
            )
        rough = Pattern(ours, Sight.CASTS)
        if not rough.real:
            raise PassError(
                f"The pattern {name} computes nothing that it returns or writes, so there is nothing to match."
            )
        read = {rough.chain(it.node, rough.sight)[-1] for node in rough.real for it in rough[node].operands}
        unknown = [i for i, node in zip(tensors, rough.inputs, strict=True) if node not in read]
        unknown += [i for i, it in enumerate(examples) if is_wildcard(it) and not appears_in(rough, it)]
        if unknown:
            raise PassError(
                f"No op of the pattern {name} takes its argument {min(unknown)} as it is, so a match could not tell "
                "its value. Make the argument what the op gets, such as `1 / n` for n, or close over it."
            )


def _dialects(gm: fx.GraphModule, is_functional: bool) -> list[Dialect]:
    """Those that the graph may be in, the plainest first."""
    if DIALECT in gm.meta:
        return [gm.meta[DIALECT]]
    if is_functional and (table := inductors_decompositions()):
        return [Dialect(table, functional=True, is_compiled=True)]
    functional = [Dialect(table, functional=True) for table in ({}, _core(), decompositions())]
    if is_functional or any(node.target in nodes.FUNCTIONALIZED for node in gm.graph.nodes):
        return functional
    plain = [Dialect(), Dialect(whole_composites=True), Dialect(_core()), Dialect(decompositions())]
    writes = any(nodes.written_by(node) and node.target is not aten.copy_.default for node in gm.graph.nodes)
    return plain if writes else plain + functional


def _fake_like(x: Tensor, device: torch.device, mode: FakeTensorMode) -> Tensor:
    return nodes.run_fake(aten.empty_strided.default, (x.shape, x.stride()), {"dtype": x.dtype, "device": device}, mode)


@cache
def _core() -> dict[Any, Any]:
    return dict(core_aten_decompositions())


def _settled_mode(gm: fx.GraphModule) -> FakeTensorMode:
    """The mode of all of its fake values. Those of a graph that was traced on real tensors show no aliasing yet."""
    graph = gm.graph
    inputs, modes = graph.find_nodes(op="placeholder"), fake_modes(graph)
    if any(node.op == "call_method" for node in graph.nodes) or not any(isinstance(x, Tensor) for x in value(inputs)):
        raise PassError(
            "A rewrite needs a graph of ATen ops whose inputs have fake values, as make_fx and torch.export give. "
            'Under torch.compile, pass it as options={"passes": [...]}.'
        )
    is_whole = all("val" in node.meta for node in graph.nodes if node.users and node.op == "call_function")
    if len(modes) == 1 and is_whole:
        return modes.pop()
    mode = modes.pop() if len(modes) == 1 else new_fake_mode()
    with faking_constants(mode):
        for node in graph.nodes:
            if node.op in ("get_attr", "call_function"):
                recompute(node, mode)
            elif isinstance(x := value(node), Tensor) and getattr(x, "fake_mode", None) is not mode:
                node.meta["val"] = _fake_like(x, x.device, mode)
    return mode
