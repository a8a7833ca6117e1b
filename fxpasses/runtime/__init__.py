"""An Executable and tensors in, tensors out: uncaptured at first, then as recordings with the cut ops between them."""

from fxpasses.runtime.kernels import KernelCache
from fxpasses.runtime.options import RunOptions
from fxpasses.runtime.runner import Runner

__all__ = ["KernelCache", "RunOptions", "Runner"]
