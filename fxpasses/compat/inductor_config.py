"""Inductor's settings, which are all that is used of it.

Needs: torch._inductor.config.
Why: Users who come from Inductor name their cuts and their passes there, and must hear of settings that are ignored.
Versions: torch 2.11 to 2.16.
Probe: Each name is looked up with a default.
On failure: The setting counts as unset.
"""

from __future__ import annotations

from typing import Any


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name, None)
