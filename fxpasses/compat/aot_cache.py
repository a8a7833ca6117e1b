"""A patch: sends AOTAutograd's cache entries to our own store.

Needs: The key, the lookup and the save of AOTAutogradCache, and the fields of its entries.
Why: torch builds an entry and rebuilds a function from it, but its own key would import Inductor's lowerings and hash
    all of their source, which takes over a second. The patch lasts from the first compile with the cache on. Other
    backends' calls pass through.
Versions: torch 2.11 to 2.16.
Probe: The import, and the patching itself.
On failure: A missing module is a VersionError. A missing step warns once, and every process then traces again.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import fx

from fxpasses.compat.probing import holds, private_apis_for

with private_apis_for("tracing"):
    from torch._functorch._aot_autograd import autograd_cache
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache


class EntryStore(Protocol):
    """Where one trace's entries are kept."""

    def load(self, holds: Callable[[str | None], bool]) -> tuple[Any, list[Any]] | None: ...

    def save(self, guards: str | None, entry: Any, compiled: list[Any]) -> None: ...


def is_described_by_its_code(gm: fx.GraphModule) -> bool:
    """False if tracing `gm` runs Python of the user's that its printed code only names."""
    hooks = hasattr(gm, "saved_tensors_hooks_pack_0") or gm.meta.get("_checkpoint_context_fn") is not None
    if hooks or any(node.op == "call_module" or node.meta.get("is_wrapped") for node in gm.graph.nodes):
        return False
    try:
        autograd_cache.check_cacheable(gm)
    except autograd_cache.BypassAOTAutogradCache:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Receipt:
    """Travels with a compiled graph, because a lazy backward is saved long after `run_aot_autograd` returned."""

    entries: EntryStore
    compiled: Any


def boxed(compiled: Callable[..., Any], *, backward: bool, receipt: Receipt | None = None) -> Callable[..., Any]:
    """`compiled` with the marks that AOTAutograd looks for. A partial takes them and adds no Python frame."""
    call: Any = functools.partial(compiled)
    if backward:  # Dynamo shields the forward itself, but not a backward that runs inside a compiled function.
        call = torch.compiler.disable(call)
    call._boxed_call = True
    if receipt is not None:
        call._fx_graph_cache_key = receipt  # torch copies this into the entry that it asks to be saved
    return call


@dataclasses.dataclass
class _StoredGraph:
    """Takes the place of Inductor's compiled graph in an entry. `compiled` is stored apart, and put back on loading."""

    backward_state_indices: list[int] | None = None  # None in a forward
    num_symints_saved_for_bw_: int | None = None
    compiled: Any = None

    def load(self, example_inputs: object) -> Any:
        return self.compiled

    def post_compile(self, compiled: Any, config: object) -> Callable[..., Any]:
        return boxed(compiled, backward=self.backward_state_indices is not None)


current_entries: ContextVar[EntryStore | None] = ContextVar("fxpasses_entries", default=None)


def can_store_traces() -> bool:
    return _is_routed() and not torch._dynamo.config.caching_precompile  # which wants entries of Inductor's kind


@functools.cache
def _is_routed() -> bool:
    return holds(_route_cache, "keeping traces on disk")


def _route_cache() -> bool:
    """Wrap the cache's three steps, once. Every call that is not for one of our graphs passes straight through."""
    their_lookup, their_save = AOTAutogradCache._lookup, AOTAutogradCache.save
    their_key = autograd_cache.autograd_cache_key

    def make_key(*args: Any, **named: Any) -> tuple[str, list[str]]:
        return their_key(*args, **named) if current_entries.get() is None else ("fxpasses", [])

    def lookup(key: str, local: bool, remote: bool, args: Any, *rest: Any, **named: Any) -> Any:
        entries = current_entries.get()
        if entries is None:
            return their_lookup(key, local, remote, args, *rest, **named)
        sizes = [size.node.hint for size in AOTAutogradCache._filter_backed_symints(args)]
        found = entries.load(lambda guards: not guards or bool(AOTAutogradCache.evaluate_guards(guards, sizes)))
        if found is None:
            return None
        entry, graphs = found
        for part, compiled in zip((entry.compiled_fw, entry.compiled_bw), graphs):
            part.compiled = compiled
        return entry, b""

    def save(key: str, entry: Any, *rest: Any, **named: Any) -> None:
        receipt = getattr(entry.compiled_fw, "fx_graph_cache_info", [None])[0]
        if not isinstance(receipt, Receipt):
            return their_save(key, entry, *rest, **named)
        backward = entry.compiled_bw
        graphs = [part.fx_graph_cache_info[0].compiled for part in (entry.compiled_fw, backward) if part]
        ours = dataclasses.replace(
            entry,
            compiled_fw=_StoredGraph(),
            compiled_bw=backward and _StoredGraph(backward.backward_state_indices, backward.num_symints_saved_for_bw_),
            aot_joint_graph_str=None,
            aot_forward_graph_str=None,
            aot_backward_graph_str=None,
        )
        receipt.entries.save(entry.guards_expr, ours, graphs)

    autograd_cache.autograd_cache_key = make_key
    AOTAutogradCache._lookup = staticmethod(lookup)  # type: ignore[method-assign, assignment]
    AOTAutogradCache.save = staticmethod(save)  # type: ignore[method-assign, assignment]
    return True
