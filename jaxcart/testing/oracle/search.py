"""The search for a node's best split.

Every candidate has an upper bound on its gain. Only the candidates whose bounds could change the
answer are evaluated in exact arithmetic.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache, partial

import numpy as np

from jaxcart.testing.audit_case import Floats, Indices, Mask
from jaxcart.testing.oracle import exact
from jaxcart.testing.oracle.candidates import CandidateSet, SubsetCandidates, ThresholdCandidates
from jaxcart.testing.oracle.nodes import Bound, ExactNode, ExactSplit
from jaxcart.testing.oracle.upper_bounds import GainUpperBounds, centre_targets

MAX_CHUNK_ELEMENTS = 2**15  # rows × features, so that temporary arrays stay in the CPU's cache
MAX_CACHED_SETS = 2**7  # so that a node's sorted columns need no memory for rows × features
# Categories whose means differ by less than this fraction of the targets' range are not separated.
EQUAL_MEANS_TOLERANCE = 1e-9
# Breiman's theorem: for these costs, the best subset is a prefix of the categories sorted by mean.
_ORDERABLE_COSTS = (
    exact.compute_squared_error_cost,
    exact.compute_gini_cost,
    exact.compute_entropy_cost,
)


class ExhaustiveSearch:
    """All split candidates of the impure `node`.

    `feature`, `max_left_value` and `missing_go_to_left` are those of `CandidateSet`, concatenated.
    `upper_bound` is the bound on each candidate's gain, in multiples of the node's margin.
    """

    def __init__(self, node: ExactNode) -> None:
        self.node, self.dataset = node, node.dataset
        self.is_varying = np.zeros(len(self.dataset.case.columns), bool)  # by feature
        self.is_incomplete = False  # whether a subset that is not enumerated could be the best
        factories: list[Callable[[], CandidateSet]] = []
        summaries = []
        self._get_set = lru_cache(MAX_CACHED_SETS)(lambda index: factories[index]())
        for create_set in self._enumerate_candidates():
            factories.append(create_set)
            summaries.append(self._summarize_set(self._get_set(len(factories) - 1)))
        self._set_offsets = np.cumsum([0, *(len(features) for features, *_ in summaries)])
        empty = np.zeros(0, np.intp), np.zeros(0), np.zeros(0, bool), np.zeros(0)
        self.feature, self.max_left_value, self.missing_go_to_left, self.upper_bound = map(
            np.concatenate, zip(empty, *summaries)
        )
        self.is_varying[self.feature] = True

    def _summarize_set(self, candidates: CandidateSet) -> tuple[Indices, Floats, Mask, Floats]:
        """Return the attributes of `candidates`, and the upper bounds on their gains."""
        bounds = np.zeros(0)
        if len(candidates.feature):
            bounds = GainUpperBounds(self.node, candidates).compute_bounds()
        return candidates.feature, candidates.max_left_value, candidates.missing_go_to_left, bounds

    def _enumerate_candidates(self) -> Iterator[Callable[[], CandidateSet]]:
        """Yield a factory of the candidates of each numeric chunk and each categorical feature."""
        dataset, case, rows = self.dataset, self.dataset.case, self.node.rows

        def list_thresholds(features: Indices) -> CandidateSet:
            return ThresholdCandidates(features, case.columns[features[:, None], rows])

        candidate_features = case.list_candidate_features(rows)
        is_categorical = case.is_categorical[candidate_features]
        numeric_features = candidate_features[~is_categorical]
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // len(rows))
        for start in range(0, len(numeric_features), chunk_size):
            yield partial(list_thresholds, numeric_features[start : start + chunk_size])
        for feature in candidate_features[is_categorical].tolist():
            codes, category = np.unique(case.columns[feature, rows], return_inverse=True)
            self.is_varying[feature] = len(codes) > 1
            if len(codes) <= max(2, case.conventions.max_exhaustive_categories):
                yield partial(SubsetCandidates, feature, category)
            elif case.y.shape[1] == 1 and max(case.n_classes or [2]) <= 2:
                ranks = self._rank_categories_by_mean(category)
                yield partial(
                    ThresholdCandidates, np.array([feature]), ranks[None], is_categorical=True
                )
                is_orderable = dataset.cost_function in _ORDERABLE_COSTS
                if not (is_orderable and dataset.allows_every_split and ranks.any()):
                    self.is_incomplete = True
            else:
                self.is_incomplete = True

    def _rank_categories_by_mean(self, category: Indices) -> Floats:
        """Return, for each row, the rank of the mean target of its `category`."""
        deviation = next(centre_targets(self.node, 0)).deviation
        fractions = self.node.weight_fractions
        means = np.bincount(category, fractions * deviation) / np.bincount(category, fractions)
        order, ranks = means.argsort(), np.zeros(len(means))
        is_distinct = np.diff(means[order]) > EQUAL_MEANS_TOLERANCE * np.ptp(deviation)
        ranks[order[1:]] = np.cumsum(is_distinct)
        return ranks[category]

    def create_split(self, index: int) -> ExactSplit:
        """Return the candidate at `index`, for evaluation in exact arithmetic."""
        set_index = self._set_offsets.searchsorted(index, side="right") - 1
        candidates = self._get_set(int(set_index))
        goes_left = candidates.compute_left_mask(index - self._set_offsets[set_index])
        return ExactSplit(self.node, int(self.feature[index]), goes_left)

    def can_reach_gain(self, min_gain: Bound) -> Mask:
        """Return whether each candidate may be allowed, and has a bound of `min_gain` or more."""
        min_bound = exact.to_float(min_gain / self.node.margin)
        return (self.upper_bound >= min_bound) & (self.upper_bound > -np.inf)

    def iterate_splits(self, min_gain: Fraction, mask: Mask | bool = True) -> Iterator[ExactSplit]:
        """Yield the allowed splits in `mask` that gain `min_gain` or more, in tie-break order."""
        indices = np.flatnonzero(self.can_reach_gain(min_gain) & mask)
        sort_keys = self.missing_go_to_left, self.max_left_value, self.feature
        for index in indices[np.lexsort([key[indices] for key in sort_keys])]:
            split = self.create_split(index)
            if not split.find_violated_limit(self.dataset.min_slack) and split.gain >= min_gain:
                yield split

    def find_best_split(self, min_gain: Bound, mask: Mask | bool = True) -> ExactSplit | None:
        """Return an allowed split in `mask` whose gain is within a quarter margin of the best.

        Returns None if no allowed split gains `min_gain` or more.
        """
        best, indices = None, np.flatnonzero(self.can_reach_gain(min_gain) & mask)
        for index in indices[np.argsort(-self.upper_bound[indices])]:
            bound = self.upper_bound[index]
            if best and bound <= exact.to_float(best.gain / self.node.margin) + 0.25:
                break
            split = self.create_split(index)
            if not split.find_violated_limit(self.dataset.min_slack) and split.gain >= min_gain:
                best, min_gain = split, split.gain
        return best

    def find_earlier_thresholds(self, split: ExactSplit) -> Mask:
        """Return which candidates have the feature of `split`, and would win a tie with it."""
        case = self.dataset.case
        if case.is_categorical[split.feature]:
            return np.zeros(len(self.feature), bool)
        x = case.columns[split.feature, split.left.rows]
        max_left_value, missing_go_to_left = np.fmax.reduce(x), np.isnan(x).any()
        is_earlier = (self.max_left_value < max_left_value) | (
            (self.max_left_value == max_left_value) & (self.missing_go_to_left < missing_go_to_left)
        )
        return is_earlier & (self.feature == split.feature)

    def can_sample_miss_gain(self, gain: Bound, max_features: int) -> bool:
        """Return whether some sample of `max_features` features has no allowed split with `gain`.

        A sample may include constant features, but must include one that varies in the node.
        """
        undecided_features = np.unique(self.feature[self.can_reach_gain(gain)])
        is_below = np.ones(len(self.is_varying), bool)
        is_below[undecided_features] = False

        def has_valid_sample() -> bool:
            return bool(is_below.sum() >= max_features and (is_below & self.is_varying).any())

        for feature in undecided_features:
            if has_valid_sample():
                return True
            is_below[feature] = self.find_best_split(gain, self.feature == feature) is None
        return has_valid_sample()

    def find_required_split(self, best: ExactSplit) -> ExactSplit | None:
        """Return the partition that the model must choose, given the `best` split.

        Returns None if several partitions tie, and no rule decides between them.
        """
        dataset, margin = self.dataset, self.node.margin
        tied_splits = self.iterate_splits(best.gain - 2 * margin)
        first = next(tied_splits, None)
        if first is None or self.is_incomplete:
            return None
        has_fixed_order = dataset.has_tie_rule and not dataset.params.shuffle_ties
        if has_fixed_order and first.gain >= best.gain - margin / 2:
            if not dataset.case.is_categorical[first.feature]:
                return first
            tied_splits = self.iterate_splits(best.gain - 2 * margin, self.feature == first.feature)
        if dataset.monotonic_cst and not has_fixed_order:  # the children's bounds are unknown
            return None
        differences = (split.goes_left ^ first.goes_left for split in tied_splits)
        return first if all(mask.all() or not mask.any() for mask in differences) else None
