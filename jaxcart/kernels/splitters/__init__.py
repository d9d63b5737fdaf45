"""The searches for each node's best split. They differ in speed, and all find the same split.

| Splitter | Method | Fastest for |
| --- | --- | --- |
| `PresortedSplitter` | Sorts once, and keeps every feature sorted | Deep trees; accelerators |
| `NodeSortSplitter` | Sorts the sampled features in each node | A small `max_features` |
| `SparseSortSplitter` | Sorts the stored entries in each node | A sparse matrix, on a CPU |
| `HistogramSplitter` | Sums rows by bin, and sorts only a few bins | Large nodes, on a CPU |
| `BestFirstSplitter` | The same, applying one split at a time | `max_leaf_nodes`, on a CPU |

`interface` defines what a splitter implements. All splitters share `node_search` (limits, feature
sampling and the tie rule), `categorical` and `row_layouts`.
"""

from jaxcart.kernels.splitters.histogram.best_first import BestFirstSplitter
from jaxcart.kernels.splitters.histogram.splitter import HistogramSplitter
from jaxcart.kernels.splitters.interface import Splitter
from jaxcart.kernels.splitters.sorting.node_sort import NodeSortSplitter
from jaxcart.kernels.splitters.sorting.presorted import PresortedSplitter
from jaxcart.kernels.splitters.sorting.sparse_sort import SparseSortSplitter

__all__ = [
    "BestFirstSplitter",
    "HistogramSplitter",
    "NodeSortSplitter",
    "PresortedSplitter",
    "SparseSortSplitter",
    "Splitter",
]
