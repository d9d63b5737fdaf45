"""A disk cache of compiled kernels, so that a later process neither traces nor compiles them."""

from jaxcart.cache.kernel import CachedKernel, cached_jit

__all__ = ["CachedKernel", "cached_jit"]
