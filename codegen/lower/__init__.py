"""From an ATen graph to a Program. This is the only stage that knows FX."""

from fxpasses.codegen.lower import indexing, layout, pointwise, pooling, products, reductions  # noqa: F401  (rules)
from fxpasses.codegen.lower.decompositions import decompositions, register_decomposition, user_decompositions
from fxpasses.codegen.lower.graph import lower
from fxpasses.codegen.lower.rules import RULES

__all__ = ["RULES", "decompositions", "lower", "register_decomposition", "user_decompositions"]
