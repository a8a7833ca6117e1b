"""What is asked of a user's pass, and what it may tell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fxpasses.compat.inductor_config import inductor_setting

# In a GraphModule's meta: a list, which each rewrite that runs on it adds its PassInfo to.
REWRITES = "fxpasses_rewrites"
_HOOKS = ("post_grad_custom_pre_pass", "post_grad_custom_post_pass")


class Keyed:
    """A pass of ours that holds functions of the user's."""

    def key_parts(self) -> object:
        raise NotImplementedError


@dataclass(frozen=True)
class UserPass:
    function: Callable[..., Any]
    takes_graph: bool  # as Inductor's do, and not the GraphModule

    @property
    def name(self) -> str:
        return name_of(self.function)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", type(function).__name__))


def user_passes(given: tuple[Callable[..., Any], ...]) -> tuple[UserPass, ...]:
    """Those of the option, between the two that Inductor's settings may name."""
    before, after = ([UserPass(it, True) for it in _listed(inductor_setting(hook))] for hook in _HOOKS)
    own = (UserPass(it, any(kind.__name__ == "CustomGraphPass" for kind in type(it).__mro__)) for it in given)
    return *before, *own, *after


def _listed(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, list | tuple) else [setting] * (setting is not None)
