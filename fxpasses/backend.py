"""The ways in from Dynamo: the torch.compile backend, and `explain`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxpasses.compat.aot_autograd import is_ahead_of_time, is_inside_dynamo
from fxpasses.compat.dynamo_backends import BackendCompilerFailed, uncompiled
from fxpasses.compat.dynamo_cache import leaving_no_trace
from fxpasses.compat.probing import private_apis_for
from fxpasses.compiler.cliffs import warn_of_ignored_settings
from fxpasses.compiler.pipeline import Compiler, Observer
from fxpasses.devices import backend_for
from fxpasses.diagnostics import notices
from fxpasses.errors import CompileError, FxpassesError, PassError, TemplateError
from fxpasses.options import parse_options
from fxpasses.partition import main_device

if TYPE_CHECKING:
    from fxpasses.compiler.report import Report


class _Backend:
    """An object, so that a compiled module can be pickled and `torch.compiler.reset()` reaches us."""

    __name__ = "fxpasses"

    def __init__(self, observer: Observer | None) -> None:
        self.observer = observer

    @private_apis_for("tracing")
    def __call__(
        self, gm: fx.GraphModule, inputs: Sequence[Any], options: Any = None, mode: str | None = None, name: Any = None
    ) -> Any:
        if not is_inside_dynamo():
            from fxpasses.standalone.compiling import compile

            return compile(gm, tuple(inputs), options=options, mode=mode)
        if is_ahead_of_time():
            from fxpasses.standalone.torch_hook import SavableFunction

            return SavableFunction.of(gm, inputs, options, mode)
        device = main_device(gm.graph)
        parsed = parse_options(options, mode, backend_for(device).option_defaults)
        warn_of_ignored_settings()
        return Compiler(parsed, self.observer).compile(gm, inputs, device)

    def reset(self) -> None:
        notices.forget()

    def __reduce__(self) -> Any:
        return "backend" if self is backend else (_Backend, (self.observer,))


def make_backend(observer: Observer | None = None) -> Callable[..., Any]:
    """A Dynamo backend. With an observer, it reports each graph, and compiles a backward along with its forward."""
    return _Backend(observer)


backend = make_backend()


def explain(
    model: Callable[..., Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    profile: bool = False,
) -> Callable[..., Report]:
    """Returns a function that compiles `model` for its arguments, calls it once, and returns a `Report`.

    With `profile` it calls the model up to 12 more times, to time each kernel, library call and cut. The other
    keywords are `torch.compile`'s. Each call compiles afresh, and leaves other compiled functions as they were.
    """
    if not callable(model):
        remedy = " Pass its .module()." if hasattr(model, "graph_signature") else ""
        raise TypeError(f"explain takes a module or a function, but got a {type(model).__name__}.{remedy}")

    def run(*args: Any, **kwargs: Any) -> Report:
        from fxpasses.compiler.explaining import Witness

        backend = make_backend(witness := Witness())
        original = uncompiled(model)
        settings = None if options is None else dict(options)
        with private_apis_for("`explain`"), leaving_no_trace(backend):
            compiled = torch.compile(
                original, backend=backend, options=settings, mode=mode, dynamic=dynamic, fullgraph=fullgraph
            )
            try:
                return witness.report_of(partial(compiled, *args, **kwargs), profile)
            except BackendCompilerFailed as error:
                inner = error.inner_exception
                if isinstance(inner, FxpassesError) and not isinstance(inner, CompileError | TemplateError):
                    # Bad input: say just that. But where a pass failed, its author needs the traceback.
                    raise inner from inner.__cause__ if isinstance(inner, PassError) else None
                raise

    return run
