"""The input of the checks: a tree's arrays, its training data and the parameters that grew it.

The modules in `readers` convert each kind of model to one `AuditCase` per tree. The modules in
`checks` and `oracle` know nothing else about models.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.testing.sparse_columns import SparseColumns
from jaxcart.tree.surrogates import Surrogates

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

OTHER_DATA_NOTE = "members that an earlier fit grew on other rows or targets (warm_start=True)"


class CategoryPartition(NamedTuple):
    """The categories that a categorical split lists, and whether each goes left."""

    codes: NDArray[np.number]
    goes_left: Mask


@dataclass(frozen=True, eq=False)
class NodeArrays:
    """A tree's arrays, named as in `jaxcart.Tree`. An array that the model lacks is None."""

    children_left: Indices  # negative at leaves
    children_right: Indices
    feature: Indices
    threshold: Floats
    missing_go_to_left: NDArray[np.integer] | Mask | None
    value: NDArray[np.floating] | None  # (node, output, class), in the model's own float dtype
    category_subsets: Mapping[int, CategoryPartition] = field(default_factory=dict)  # by node index
    n_node_samples: Indices | None = None
    weighted_n_node_samples: Floats | None = None
    impurity: Floats | None = None
    impurity_decrease: Floats | None = None
    neighbours: Floats | None = None
    saw_missing: Mask | None = None
    float32_threshold: NDArray[np.float32] | None = None  # what a JaxModel applies to float32 rows
    # The remaining fields differ from their defaults only in other implementations' trees.
    root: int = 0
    label: NDArray[np.object_] | None = None  # (node, output) predicted classes, if `value` is None
    has_split_values: bool = True  # if False, only the leaves' `value` or `label` is meaningful
    left_includes_threshold: bool = True  # if False, a row goes left only if x < threshold

    def get_children(self, node_index: int) -> tuple[int, int]:
        """Return the indices of the left and the right child of `node_index`."""
        return int(self.children_left[node_index]), int(self.children_right[node_index])

    def is_leaf(self, node_index: int) -> bool:
        """Return whether `node_index` has no children."""
        return max(self.get_children(node_index)) < 0

    def compute_left_mask(self, node_index: int, x: Floats) -> Mask:
        """Return which of the feature values `x` the split at `node_index` sends left.

        NaN, and any category that the split does not list, follows `missing_go_to_left`.
        """
        missing_go_to_left = self.missing_go_to_left
        default_left = missing_go_to_left is not None and bool(missing_go_to_left[node_index])
        if node_index in self.category_subsets:
            codes, goes_left = self.category_subsets[node_index]
            return np.isin(x, codes[goes_left != default_left]) != default_left
        compare = np.less_equal if self.left_includes_threshold else np.less
        return np.where(np.isnan(x), default_left, compare(x, self.threshold[node_index]))


@dataclass(frozen=True)
class Conventions:
    """The choices in which correct CART implementations differ. The defaults are jaxcart's."""

    tolerance: Fraction = Fraction(TOLERANCE)
    # If True, jaxcart's rules decide ties and limits that are met exactly, and `tolerance` is
    # relative to each node's impurity. If False, either outcome is accepted in those cases, and
    # `tolerance` is relative to the root's impurity.
    has_exact_rules: bool = True
    feature_dtype: type[np.floating] = np.float64  # X is rounded to it before each comparison
    max_exhaustive_categories: int = 12  # all subsets of up to this many categories are searched
    # If True, monotonic bounds restrict only the splits on constrained features, and the values of
    # other nodes are clipped to their bounds.
    clips_values: bool = False
    has_midpoint_thresholds: bool = True  # if False, any that separates the same rows is correct
    allows_class_totals: bool = False  # whether `value` may hold class weights, not fractions
    failure_hint: str = ""  # appended to the message of a failed audit


class CheckResult(NamedTuple):
    """The outcome of a check that a reader makes of the model, and not of one node."""

    invariant: str
    is_satisfied: bool | np.bool_
    failure_message: str


class ModelChecks(NamedTuple):
    """The checks of an ensemble as a whole, which a reader yields before its members' cases."""

    results: Sequence[CheckResult]
    unchecked: Sequence[str]  # notes for `Report.unchecked`
    failure_hint: str


class SurrogateCase(NamedTuple):
    """A tree's surrogate splits, and what they were searched with."""

    table: Surrogates | None
    max_surrogates: int
    weight: Floats  # (row,), without the factors of a loss matrix


@dataclass(frozen=True, eq=False)
class AuditCase:
    """One tree to audit: `nodes` must be what `params` and the alphas give on this data."""

    nodes: NodeArrays
    # X transposed, (feature, row); categories as codes, missing values as NaN
    columns: Floats | SparseColumns
    is_categorical: Mask  # (feature,)
    y: np.ndarray  # (row, output): float64 targets, or integer class codes
    n_classes: Sequence[int] | None  # by output; None in regression
    weight: Floats  # (row,)
    params: Hyperparameters
    ccp_alpha: float = 0.0
    chi2_alpha: float | None = None
    chi2_bonferroni: bool = False
    class_factors: Floats | None = None  # by class: the part of `weight` that a loss matrix gives
    surrogates: SurrogateCase | None = None
    conventions: Conventions = Conventions()
    tree_name: str = ""  # identifies the tree in messages, if the model has several
    # In boosting, a leaf holds a step of the loss, and not the mean of its targets. This maps a
    # leaf's node index to that value and to a bound on its rounding error.
    get_leaf_value: Callable[[int], tuple[float, float]] | None = None
    model_checks: Sequence[CheckResult] = ()
    unchecked: Sequence[str] = ()  # notes for `Report.unchecked`
    class_labels: Sequence[np.ndarray] | None = None  # by output; needed with `nodes.label`
    # True if a warm start may have followed the fit that grew the tree, with other data.
    may_have_other_data: bool = False

    def read_feature(self, feature: int, rows: Indices) -> Floats:
        """Return the values of `feature` in `rows`, rounded as the model rounds them."""
        return self.columns[feature, rows].astype(self.conventions.feature_dtype).astype(np.float64)

    def list_candidate_features(self, rows: Indices) -> Indices:
        """Return the features that may vary in `rows`: all but those without a stored entry."""
        if isinstance(self.columns, SparseColumns):
            return self.columns.find_stored_features(rows)
        return np.arange(len(self.columns))

    def compute_leaf_indices(self) -> Indices:
        """Return the index of the leaf that each row reaches, zero-weight rows included."""
        nodes, row_count = self.nodes, len(self.y)
        leaf_indices, stack = np.zeros(row_count, np.intp), [(nodes.root, np.arange(row_count))]
        while stack:
            node_index, rows = stack.pop()
            if nodes.is_leaf(node_index):
                leaf_indices[rows] = node_index
                continue
            x = self.read_feature(nodes.feature[node_index], rows)
            goes_left = nodes.compute_left_mask(node_index, x)
            stack += zip(nodes.get_children(node_index), (rows[goes_left], rows[~goes_left]))
        return leaf_indices
