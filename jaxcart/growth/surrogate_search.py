"""Finding the surrogate splits of a grown tree, as Breiman et al. define them.

A node's surrogate on a feature is the split of that feature with the greatest agreement: the weight
of the rows that it sends the same way as the node's own split.

Each feature is sorted once. Its values then descend the tree a level at a time by stable
partitions, so each (node, feature) segment stays sorted, and one prefix sum scores all the
thresholds of a level. Weights are fixed-point integers, whose sums do not depend on the row order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.assemble import compute_threshold
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.runtime.matrices import HostMatrix, create_column_reader
from jaxcart.runtime.threads import map_threads
from jaxcart.tree.structure import Tree
from jaxcart.tree.surrogates import Surrogates, concatenate_surrogates

type _Floats = NDArray[np.float64]
type _Indices = NDArray[np.intp]
type _Mask = NDArray[np.bool_]
type _Weights = NDArray[np.int64]

BLOCK_ELEMENTS = 2**16  # (row, feature) pairs that descend together, unless a column has more
WEIGHT_BITS = 60  # a node's total weight is scaled to just below 2**60


class _Level(NamedTuple):
    """The (row, feature) pairs at one depth. Each node's values of a feature are one sorted run."""

    node: _Indices
    feature: _Indices
    value: NDArray[np.floating]
    signed_weight: _Weights  # positive if the node's split sends the row left


class _Groups(NamedTuple):
    """The distinct values of a `_Level`, in (node, feature) segments."""

    node: _Indices  # (segment,), as are the next three
    feature: _Indices
    starts: _Indices  # the segment's first group
    weight: _Weights
    segment: _Indices  # (group,), as are the rest
    value: NDArray[np.floating]
    row_count: _Indices
    excess: _Weights  # the weight that goes left, less the weight that goes right

    @classmethod
    def from_level(cls, level: _Level) -> "_Groups":
        """Return the groups of equal values in `level`, which is not empty."""
        node, feature, value, signed_weight = level
        starts_segment = np.append(True, (node[1:] != node[:-1]) | (feature[1:] != feature[:-1]))
        firsts = np.flatnonzero(starts_segment | np.append(True, value[1:] != value[:-1]))
        starts = np.flatnonzero(starts_segment[firsts])
        return cls(
            node=node[firsts[starts]],
            feature=feature[firsts[starts]],
            starts=starts,
            weight=np.add.reduceat(np.abs(signed_weight), firsts[starts]),
            segment=starts_segment[firsts].cumsum() - 1,
            value=value[firsts],
            row_count=np.diff(firsts, append=len(value)),
            excess=np.add.reduceat(signed_weight, firsts),
        )

    def sum_segments[T: np.integer](self, values: NDArray[T]) -> NDArray[T]:
        """Return the sum of the (group,) `values` in each segment."""
        return np.add.reduceat(values, self.starts)

    def accumulate_segments[T: np.integer](self, values: NDArray[T]) -> NDArray[T]:
        """Return the inclusive prefix sums of the (group,) `values` within each segment."""
        sums = values.cumsum()  # it may wrap around, which the subtraction undoes
        return sums - (sums[self.starts] - values[self.starts])[self.segment]


class SurrogateSearch:
    """Searches the surrogates of `tree`, which was grown on `X` with `weight`.

    `leaves` has each row's leaf. A surrogate must send at least `min_rows` rows each way.
    """

    def __init__(
        self,
        tree: Tree,
        X: HostMatrix,
        weight: _Floats | None,
        leaves: _Indices,
        min_rows: int,
    ) -> None:
        self._tree, self._X, self._weight, self._leaves = tree, X, weight, leaves
        self._min_rows, self._read_column = min_rows, create_column_reader(X)
        self._rows = np.arange(len(leaves)) if weight is None else np.flatnonzero(weight)
        self._weight_exponent = WEIGHT_BITS - np.frexp(tree.weighted_n_node_samples)[1]
        # By node, over the rows that have the feature of its split.
        self._total, self._excess = np.zeros((2, tree.node_count), np.int64)
        no_feature = np.full(len(self._rows), -1)
        for level in self._iterate_levels(self._rows, no_feature, np.zeros(len(self._rows))):
            groups = _Groups.from_level(level)
            self._total[groups.node], self._excess[groups.node] = groups.weight, groups.excess
        self._majority = (self._total + np.abs(self._excess)) // 2
        self._margin = (self._total * TOLERANCE).astype(np.int64)

    def find_surrogates(
        self, is_categorical: _Mask, max_surrogates: int, n_threads: int
    ) -> Surrogates | None:
        """Return each node's best `max_surrogates` that beat the majority rule, or None if none do.

        `is_categorical` marks the features that are split by subsets.
        """
        block_size = max(1, BLOCK_ELEMENTS // len(self._rows))
        blocks = [
            features[start : start + block_size]
            for features in (np.flatnonzero(~is_categorical), np.flatnonzero(is_categorical))
            for start in range(0, len(features), block_size)
        ]

        def search_block(features: _Indices) -> list[Surrogates]:
            search = (
                self._search_subsets if is_categorical[features[0]] else self._search_thresholds
            )
            levels = self._iterate_levels(*self._sort_features(features))
            return _select_best([search(_Groups.from_level(x)) for x in levels], max_surrogates)

        best: list[Surrogates] = []
        for start in range(0, len(blocks), n_threads):  # in waves, to bound the candidates' memory
            wave = blocks[start : start + n_threads]
            for tables in map_threads(search_block, wave, len(wave)):
                best += tables
            best = _select_best(best, max_surrogates)
        return best[0] if best else None

    def _sort_features(self, features: _Indices) -> tuple[_Indices, _Indices, NDArray[np.floating]]:
        """Return the row, feature and value of each non-missing value of `features`, sorted."""
        columns = np.stack([self._read_column(feature)[self._rows] for feature in features])
        order = columns.argsort(axis=1)
        values = np.take_along_axis(columns, order, axis=1)
        is_present = ~np.isnan(values)
        rows = self._rows[order[is_present]]
        return rows, np.repeat(features, is_present.sum(axis=1)), values[is_present]

    def _iterate_levels(
        self, rows: _Indices, features: _Indices, values: NDArray[np.floating]
    ) -> Iterator[_Level]:
        """Yield the non-empty levels of the sorted pairs of `rows` and `features`, with `values`.

        A level omits a node's own feature, and the rows in which that feature is missing.
        """
        tree = self._tree
        nodes = np.zeros(0 if tree.is_leaf[0] else len(rows), np.intp)
        while len(nodes):
            right_children, split_features = tree.children_right[nodes], tree.feature[nodes]
            goes_left = self._leaves[rows] < right_children  # by the depth-first numbering
            is_counted = features != split_features
            if len(incomplete := np.flatnonzero(tree.saw_missing[nodes])):
                split_values = self._X[rows[incomplete], split_features[incomplete]]
                is_counted[incomplete] &= ~np.isnan(split_values)
            signed_weight = 2 * goes_left.astype(np.int64) - 1
            if self._weight is not None:
                with np.errstate(under="ignore"):
                    scaled = np.ldexp(self._weight[rows], self._weight_exponent[nodes])
                signed_weight *= np.rint(scaled).astype(np.int64)
            if is_counted.any():
                arrays = nodes, features, values, signed_weight
                yield _Level._make(arrays if is_counted.all() else (x[is_counted] for x in arrays))
            nodes = np.where(goes_left, nodes + 1, right_children)
            is_active = ~tree.is_leaf[nodes]
            order = np.concatenate(
                [np.flatnonzero(is_active & side) for side in (goes_left, ~goes_left)]
            )
            nodes, rows, features, values = (
                nodes[order],
                rows[order],
                features[order],
                values[order],
            )

    def _search_thresholds(self, groups: _Groups) -> Surrogates:
        """Return the lowest best threshold of each segment of `groups` that has a surrogate."""
        segment = groups.segment
        # The agreement, less the disagreement, of sending the values up to each group's left.
        balance = 2 * groups.accumulate_segments(groups.excess)
        balance -= groups.sum_segments(groups.excess)[segment]
        n_low = groups.accumulate_segments(groups.row_count)
        n_high = groups.sum_segments(groups.row_count)[segment] - n_low
        agreement = (groups.weight[segment] + np.abs(balance)) // 2
        agreement *= np.minimum(n_low, n_high) >= self._min_rows
        best = np.maximum.reduceat(agreement, groups.starts)
        found = np.flatnonzero(self._exceeds_majority(groups.node, best))
        min_tied = best - self._margin[groups.node]
        tied = np.flatnonzero(agreement >= min_tied[segment])
        selected = tied[tied.searchsorted(groups.starts[found])]
        low, high = (groups.value[index].astype(np.float64) for index in (selected, selected + 1))
        return Surrogates(
            groups.node[found],
            groups.feature[found],
            compute_threshold(low, high),
            balance[selected] < 0,
            *self._normalize_agreement(groups.node[found], agreement[selected]),
            neighbours=np.column_stack([low, high]),
            category_offsets=np.zeros(len(found) + 1, np.intp),
            category_codes=np.zeros(0, np.int32),
            category_left=np.zeros(0, bool),
        )

    def _search_subsets(self, groups: _Groups) -> Surrogates:
        """Return the best subset of each segment of `groups` that has a surrogate.

        A category goes where most of its weight does. If that ties, it goes with the majority.
        """
        nodes = groups.node[groups.segment]
        margin = self._margin[nodes]
        is_tied = np.abs(groups.excess) <= margin
        goes_left = np.where(is_tied, self._excess[nodes] > margin, groups.excess > 0)
        balance = groups.sum_segments(np.where(goes_left, groups.excess, -groups.excess))
        agreement = (groups.weight + balance) // 2
        n_left, n_right = (
            groups.sum_segments(groups.row_count * side) for side in (goes_left, ~goes_left)
        )
        is_found = self._exceeds_majority(groups.node, agreement)
        is_found &= np.minimum(n_left, n_right) >= self._min_rows
        n_found, is_listed = np.count_nonzero(is_found), is_found[groups.segment]
        category_counts = np.diff(groups.starts, append=len(nodes))[is_found]
        return Surrogates(
            groups.node[is_found],
            groups.feature[is_found],
            np.full(n_found, np.nan),
            np.zeros(n_found, bool),
            *self._normalize_agreement(groups.node[is_found], agreement[is_found]),
            neighbours=np.full((n_found, 2), np.nan),
            category_offsets=np.append(0, category_counts.cumsum()),
            category_codes=groups.value[is_listed].astype(np.int32),
            category_left=goes_left[is_listed],
        )

    def _exceeds_majority(self, nodes: _Indices, agreement: _Weights) -> _Mask:
        """Return whether each `agreement` is better than the majority rule in `nodes`."""
        return agreement > self._majority[nodes] + self._margin[nodes]

    def _normalize_agreement(self, nodes: _Indices, agreement: _Weights) -> tuple[_Floats, _Floats]:
        """Return each `agreement` as a fraction of its one of `nodes`, plain and adjusted."""
        total, majority = self._total[nodes], self._majority[nodes]
        return agreement / total, (agreement - majority) / (total - majority)


def _select_best(tables: list[Surrogates], max_surrogates: int) -> list[Surrogates]:
    """Return each node's best `max_surrogates` in `tables` as one table, or no table if none.

    Of agreements that tie within the tolerance, the lowest feature index comes first.
    """
    if not any(tables):
        return []
    table = concatenate_surrogates(tables)
    order = np.lexsort((-table.agreement, table.node))
    nodes = table.node[order]
    ends_tie = (np.diff(nodes) > 0) | (np.diff(table.agreement[order]) < -TOLERANCE)
    order = order[np.lexsort((table.feature[order], np.append(0, ends_tie.cumsum())))]
    ranks = np.arange(len(nodes)) - nodes.searchsorted(nodes)
    return [table.take(order[ranks < min(max_surrogates, len(nodes))])]
