"""From tiled kernels to Triton source."""

from fxpasses.codegen.emit.launches import emit
from fxpasses.codegen.emit.listing import listing

__all__ = ["emit", "listing"]
