"""The disk cache. It imports without torch."""

from fxpasses.cache.store import CacheInfo, clear, info

__all__ = ["CacheInfo", "clear", "info"]
