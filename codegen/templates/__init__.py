"""Matrix products and attention: the templates, the choices among them, and where a choice comes from."""

from fxpasses.codegen.templates.choices import Choice, Extras, generate_choices
from fxpasses.codegen.templates.expansions import TEMPLATES
from fxpasses.codegen.templates.heuristics import Heuristics, override_heuristic, register_heuristic
from fxpasses.codegen.templates.problem import Problem
from fxpasses.codegen.templates.selection import Selector
from fxpasses.codegen.templates.table import Entry, LookupTable

__all__ = [
    "TEMPLATES",
    "Choice",
    "Entry",
    "Extras",
    "Heuristics",
    "LookupTable",
    "Problem",
    "Selector",
    "generate_choices",
    "override_heuristic",
    "register_heuristic",
]
