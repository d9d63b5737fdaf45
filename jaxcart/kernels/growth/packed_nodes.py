"""A regression tree's nodes in two arrays, which the host fetches faster than a `NodeTable`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcart.kernels.state import NodeLocation, NodeTable, SplitRecord, StatisticsRecord
from jaxcart.runtime.arrays import AnyArray


class PackedNodes(NamedTuple):
    """The fields of a `NodeTable` that the host reads, in arrays of shape (field, node)."""

    integers: AnyArray
    floats: AnyArray  # the last field is the result of `compute_leaf_means`, if there is one

    @classmethod
    def from_table(cls, nodes: NodeTable, leaf_means: Array | None) -> "PackedNodes":
        """Pack `nodes`, which have one output, and neither random thresholds nor value bounds."""
        location, (weight, impurity, value), split, _ = nodes
        integers = location.size, location.offset, *split[:5]
        floats = [weight, impurity, value[:, 0, 0], split.impurity_decrease]
        floats += [] if leaf_means is None else [leaf_means]
        return cls(jnp.stack(integers, dtype=np.int32), jnp.stack(floats))

    @property
    def leaf_means(self) -> AnyArray | None:
        """The `leaf_means` of `from_table`."""
        return self.floats[4] if len(self.floats) > 4 else None

    def fetch_nodes(self) -> "PackedNodes":
        """Return NumPy copies of the arrays, without the unused capacity."""
        integers, floats = np.asarray(self.integers), np.asarray(self.floats)
        n_nodes = np.count_nonzero(integers[0])  # every node has rows
        return PackedNodes(integers[:, :n_nodes].copy(), floats[:, :n_nodes].copy())

    def to_table(self) -> NodeTable:
        """Return a table of views of the arrays. The fields that were not packed are None."""
        arrays: Any = self  # NumPy arrays stand in for the JAX arrays that the records declare
        (size, offset, *split), (weight, impurity, value, decrease, *_) = arrays
        absent: Any = None
        return NodeTable(
            NodeLocation(absent, absent, size, offset, absent),
            StatisticsRecord(weight, impurity, value[:, None, None]),
            SplitRecord._make((*split, decrease, None)),
            bounds=None,
        )
