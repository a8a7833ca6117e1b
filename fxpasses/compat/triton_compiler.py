"""Triton's ahead-of-time compiler.

Needs: ASTSource, GPUTarget, and the backend's make_cubin.
Why: Kernels are compiled with no GPU and no launch, and their PTX is repaired before it is assembled.
Versions: triton 3.6 to 3.9.
Probe: The import, and each use inside `private_apis_for`.
On failure: A VersionError.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxpasses.compat.probing import private_apis_for
from fxpasses.compat.triton_parser import parse_one_at_a_time

with private_apis_for("compiling kernels"):
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

parse_one_at_a_time()


def compile_for(
    platform: tuple[str, Any, int],
    function: Any,
    signature: Sequence[str],
    alignments: Mapping[int, int],
    wide: bool,
    options: dict[str, Any],
    repair: Callable[[str], str],
) -> Any:
    types = dict(zip(function.arg_names, [*signature, "constexpr"], strict=True))
    attributes = {(i,): [["tt.divisibility", nbytes]] for i, nbytes in alignments.items()}
    source = ASTSource(function, types, {"INDEX": tl.int64 if wide else tl.int32}, attributes)
    target = GPUTarget(*platform)
    kernel = triton.compile(source, target=target, options=options)
    if "ptx" in kernel.asm and (ptx := repair(kernel.asm["ptx"])) != kernel.asm["ptx"]:
        backend = make_backend(target)
        kernel.kernel = backend.make_cubin(ptx, {}, backend.parse_options(options), target.arch)
        kernel.asm.update(ptx=ptx, cubin=kernel.kernel)
    return kernel
