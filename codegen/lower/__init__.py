"""From an ATen graph to a Program. This is the only stage that knows FX."""

from fxpasses.codegen.lower import convolutions, flex, indexing, layout, pointwise, pooling, products, reductions  # noqa: F401  (rules)
from fxpasses.codegen.lower.attention import find_attention
from fxpasses.codegen.lower.decompositions import decompositions, register_decomposition, user_decompositions
from fxpasses.codegen.lower.graph import lower, obstacle_to
from fxpasses.codegen.lower.operands import find_operands
from fxpasses.codegen.lower.rules import HIGHER_ORDER_RULES, RULES

__all__ = [
    "HIGHER_ORDER_RULES",
    "RULES",
    "decompositions",
    "find_attention",
    "find_operands",
    "lower",
    "obstacle_to",
    "register_decomposition",
    "user_decompositions",
]
