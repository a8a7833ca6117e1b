"""From tiled kernels to Triton source, and a plan of launches."""

from fxpasses.codegen.emit.plan import emit

__all__ = ["emit"]
