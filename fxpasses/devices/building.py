"""Turns a kernel's source into something that runs: a binary for a GPU, or a function in Triton's interpreter.

Triton is imported on first use.
"""

from __future__ import annotations

import linecache
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fxpasses.compat.probing import private_apis_for
from fxpasses.devices.ptx import repaired
from fxpasses.errors import CompileError, TritonFailed, VersionError
from fxpasses.executable.kernels import POINTER_ALIGNMENT, Binary, Source, Variant


class _Turns:
    """The interpreter patches Triton's language for the whole process. So it runs alone; compiles run together."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.compiling = 0

    @contextmanager
    def to_compile(self) -> Iterator[None]:
        with self.changed:
            self.compiling += 1
        try:
            yield
        finally:
            with self.changed:
                self.compiling -= 1
                self.changed.notify_all()

    @contextmanager
    def to_interpret(self) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self.compiling)
            yield


_TURNS = _Turns()


def _jit_function(source: Source) -> Any:
    filename = f"<fxpasses {source.name}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "fxpasses_kernels"}
    exec(compile(source.text, filename, "exec"), namespace)
    return namespace[source.name]


def _signature(source: Source, variant: Variant) -> list[str]:
    return [("i64" if variant.wide else "i32") if kind == "index" else kind for kind in source.signature]


def compile_kernel(source: Source, variant: Variant, platform: tuple[str, Any, int]) -> Any:
    """Triton's compiled kernel for a platform such as ("cuda", 90, 32). No GPU is needed."""
    from fxpasses.compat.triton_compiler import compile_for

    pointers = (i for i, kind in enumerate(source.signature) if kind[0] == "*")
    aligned = {i: POINTER_ALIGNMENT for i in pointers if i not in variant.misaligned}
    options = {
        "num_warps": source.warps,
        "num_stages": source.stages,
        # Outside products, a * b + c rounds twice, as eager's two kernels do.
        "enable_fp_fusion": source.template is not None,
        "debug": "device_assert" in source.text,
        "sanitize_overflow": False,
        "enable_reflect_ftz": "tl.exp2" in source.text,  # or it would take four instructions
    }
    try:
        with _TURNS.to_compile(), private_apis_for("compiling kernels"):
            function = _jit_function(source)
            return compile_for(
                platform, function, _signature(source, variant), aligned, variant.wide, options, repaired
            )
    except VersionError:
        raise
    except Exception as error:
        raise TritonFailed(f"Triton could not compile {source.name}: {error}\n\n{source.text}") from error


def compile_binary(source: Source, variant: Variant, platform: tuple[str, Any, int]) -> Binary:
    kernel = compile_kernel(source, variant, platform)
    return Binary(kernel.metadata.name, kernel.kernel, kernel.metadata.num_warps * platform[2], kernel.metadata.shared)


@private_apis_for("interpreting kernels")
def interpreted(source: Source, variant: Variant) -> Callable[[int, Sequence[Any]], None]:
    """A function of the number of programs and the arguments, in which a pointer is an address in host memory."""
    from fxpasses.compat.triton_interpreter import interpret

    with _TURNS.to_interpret():
        function, signature = _jit_function(source), _signature(source, variant)

    def launch(programs: int, arguments: Sequence[Any]) -> None:
        for i, (kind, argument) in enumerate(zip(signature, arguments, strict=True)):
            if kind[0] == "*" and argument % POINTER_ALIGNMENT and i not in variant.misaligned:
                raise CompileError(f"{source.name} was given a misaligned pointer, on which a GPU would fault")
        with _TURNS.to_interpret(), private_apis_for("interpreting kernels"):
            interpret(function, programs, signature, arguments, variant.wide)

    return launch
