"""The two ways to run a kernel: sequential for CPUs, and data-parallel for accelerators."""

from jaxcart.kernels.backends.interface import (
    Backend,
    GroupedSum,
    MedianQuery,
    Segment,
    SegmentList,
    WeightedMedian,
)
from jaxcart.kernels.backends.parallel.backend import ParallelBackend
from jaxcart.kernels.backends.sequential.backend import SequentialBackend

__all__ = [
    "Backend",
    "GroupedSum",
    "MedianQuery",
    "ParallelBackend",
    "Segment",
    "SegmentList",
    "SequentialBackend",
    "WeightedMedian",
]
