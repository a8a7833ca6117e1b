"""Choices: a template with its parameters, applied to one product or attention, and built only when it is needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fxpasses.codegen.ir.attention import Attention
from fxpasses.codegen.ir.program import ExpandedStep
from fxpasses.codegen.ir.steps import Product, View
from fxpasses.codegen.templates import attention_defaults, defaults, formula_defaults
from fxpasses.codegen.templates.expansions import TEMPLATES, expand
from fxpasses.codegen.templates.heuristics import Heuristics
from fxpasses.codegen.templates.problem import AttentionProblem, Problem
from fxpasses.errors import TemplateError
from fxpasses.executable.target import Target


@dataclass(frozen=True)
class Extras:
    """Arguments that belong to the op and not to its configuration, and so are never stored in a table."""

    alpha: float
    beta: float
    epilogue: tuple[str, ...]


@dataclass(frozen=True)
class Built:
    steps: tuple[ExpandedStep | Product, ...]
    annotations: Mapping[str, Any]  # "choice" leads back to the Choice


@dataclass(frozen=True, eq=False)
class Choice:
    template: str
    parameters: Mapping[str, int]
    product: Any  # a Product, or an Attention, which has no `inputs`, `layout` or `extras`
    problem: Problem | AttentionProblem
    target: Target

    @property
    def inputs(self) -> tuple[View, ...]:
        return tuple(view for view in (self.product.a, self.product.b, self.product.bias) if view is not None)

    @property
    def layout(self) -> View:
        return self.product.out

    @property
    def extras(self) -> Extras:
        return Extras(self.product.alpha, self.product.beta, self.problem.fused)

    @cached_property
    def outcome(self) -> Built | TemplateError:
        """Its steps, or why there are none. The first use builds them, and either outcome is remembered."""
        try:
            steps = expand(self.template, self.parameters, self.product, self.target, self.problem.tf32)
        except TemplateError as error:
            return error
        return Built(tuple(steps), {"choice": self})


def generate_choices(
    product: Product | Attention,
    problem: Problem | AttentionProblem,
    target: Target,
    templates: Sequence[str] | None = None,
    overrides: Mapping[str, int] | None = None,
    heuristics: Heuristics | None = None,
) -> Iterator[Choice]:
    """The choices that the heuristics offer, best first. An override applies to the templates that take it."""
    heuristics = heuristics or Heuristics()
    if isinstance(problem, Problem):
        ranked = (formula_defaults.ranking if problem.formula else defaults.ranking)(problem, target)
    else:  # the library can always be asked for
        ranked = [*attention_defaults.ranking(problem, target), *["aten"] * (problem.has_library and bool(templates))]
    for template in dict.fromkeys(ranked):
        if template == "aten" and isinstance(problem, AttentionProblem):  # whose heuristics are those of products
            yield from [Choice(template, {}, product, problem, target)] * (templates is None or template in templates)
        elif templates is None or template in templates:
            taken = TEMPLATES[template].defaults
            forced = {key: value for key, value in (overrides or {}).items() if key in taken}
            for parameters in heuristics.find(template, target.device_type, problem.op)(problem, target):
                yield Choice(template, {**taken, **parameters, **forced}, product, problem, target)
