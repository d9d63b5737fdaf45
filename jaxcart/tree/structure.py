"""The fitted tree: flat arrays over nodes, in depth-first order."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from jaxcart.docstrings import inherit_docstring
from jaxcart.runtime.arrays import NumpyArray, make_attributes_read_only, make_read_only
from jaxcart.runtime.devices import resolve_devices
from jaxcart.runtime.matrices import to_canonical_csr
from jaxcart.tree.predict import SparseMatrix, build_decision_path, find_leaves
from jaxcart.tree.surrogates import Surrogates

LEAF = -1  # the children of a leaf
UNDEFINED = -2  # the feature and threshold of a leaf
SPLIT_LEAF, SPLIT_NUMERIC, SPLIT_CATEGORICAL = -1, 0, 1  # scikit-learn's values of `split_kind`

type _NumericMatrix = ArrayLike | sparse.sparray | sparse.spmatrix


@dataclass(frozen=True, eq=False)
class Tree:
    """The type of ``tree_``: a binary tree with scikit-learn's arrays, and a few more.

    The arrays are read-only, and have an entry for each node unless another shape is given. Node 0
    is the root. A node's left child follows it directly, and its subtree is the range
    ``node:subtree_end[node]``.

    Attributes
    ----------
    n_features : int
        The number of features in fit.
    n_classes : ndarray of shape (outputs,)
        The number of classes of each output; 1 in a regressor.
    children_left, children_right : ndarray
        The children's node indices; -1 at a leaf.
    feature, threshold : ndarray
        A numeric split sends ``x[feature] <= threshold`` left. A categorical split's threshold is
        NaN. Both are -2 at a leaf.
    missing_go_to_left : ndarray
        Whether NaN, and any category that the split does not list, goes left.
    impurity : ndarray
        The impurity of the node's training rows.
    impurity_decrease : ndarray
        The amount by which the split reduces R(T), the weighted mean impurity of the leaves. It is
        computed without cancellation, and is exactly 0 for leaves and for splits with no gain.
    n_node_samples, weighted_n_node_samples : ndarray
        The number of training rows, and their weight.
    value : ndarray of shape (nodes, outputs, classes)
        Class fractions, or one prediction for a regressor.
    category_offsets, category_codes, category_left : ndarray
        A categorical split lists the categories of its training rows, as the entries
        ``category_offsets[node]:category_offsets[node + 1]`` of the other two: their codes,
        ascending, and whether each goes left.
    neighbours : ndarray of shape (nodes, 2)
        At a numeric split, the largest training value that went left and the smallest that went
        right. NaN where there is none or it is unknown, which is the default.
    saw_missing : ndarray
        Whether the split's rows had missing values in the feature. In an ensemble's member that
        grew on a sample, whether the feature had any. The default is True at every split.
    loss_matrix : ndarray of shape (classes, classes), or None
        The loss of each [true class, predicted class]. With one, a node predicts the class of
        least expected loss, and its impurity is that of the altered priors.
    surrogates : Surrogates or None
        The surrogate splits, if there are any. At a split without ``saw_missing``, the first that
        applies to a row takes precedence over ``missing_go_to_left``.
    float32_sides : ndarray or None
        In an ensemble's member that grew on a sample, the sides of a numeric split on which a
        training row may have a value that equals the threshold in float32: 0 for neither, 1 for
        left, 2 for right and 3 for both. None if the tree grew on all the rows.

    Examples
    --------
    >>> from jaxcart import DecisionTreeRegressor
    >>> tree = DecisionTreeRegressor().fit([[0], [1]], [2, 6]).tree_
    >>> tree.threshold.tolist(), tree.value[:, 0, 0].tolist(), tree.apply([[0.9]]).tolist()
    ([0.5, -2.0, -2.0], [4.0, 2.0, 6.0], [2])
    """

    n_features: int
    n_classes: NDArray[np.intp]
    children_left: NDArray[np.intp]
    children_right: NDArray[np.intp]
    feature: NDArray[np.intp]
    threshold: NDArray[np.float64]
    missing_go_to_left: NDArray[np.uint8]
    impurity: NDArray[np.float64]
    impurity_decrease: NDArray[np.float64]
    n_node_samples: NDArray[np.intp]
    weighted_n_node_samples: NDArray[np.float64]
    value: NDArray[np.float64]
    category_offsets: NDArray[np.intp]
    category_codes: NDArray[np.int32]
    category_left: NDArray[np.bool_]
    neighbours: NDArray[np.float64] = None  # type: ignore[assignment]
    saw_missing: NDArray[np.bool_] = None  # type: ignore[assignment]
    loss_matrix: NDArray[np.float64] | None = None
    surrogates: Surrogates | None = None
    float32_sides: NDArray[np.int8] | None = None

    def __post_init__(self) -> None:
        state = vars(self)
        if self.neighbours is None:
            state["neighbours"] = np.full((np.size(self.feature), 2), np.nan)
        if self.saw_missing is None:
            state["saw_missing"] = self.children_left != LEAF
        make_attributes_read_only(self)

    def __getstate__(self) -> dict[str, object]:
        # Only the fields: cached properties are recomputed.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Tree.__init__(self, **state)  # applies the defaults, and makes the arrays read-only

    @property
    def node_count(self) -> int:
        """The number of nodes."""
        return len(self.feature)

    @property
    def n_leaves(self) -> int:
        """The number of leaves."""
        return (self.node_count + 1) // 2

    @property
    def n_outputs(self) -> int:
        """The number of columns of y in fit."""
        return self.value.shape[1]

    @property
    def max_n_classes(self) -> int:
        """The largest number of classes of any output; 1 in a regressor."""
        return self.value.shape[2]

    @cached_property
    def max_depth(self) -> int:
        """The number of splits between the root and the deepest leaf."""
        return int(self.depth.max())

    @cached_property
    def is_leaf(self) -> NDArray[np.bool_]:
        """Whether each node is a leaf."""
        return make_read_only(self.children_left == LEAF)

    @cached_property
    def split_kind(self) -> NDArray[np.int8]:
        """-1 for a leaf, 0 for a numeric split and 1 for a categorical one."""
        kind = np.where(np.isnan(self.threshold), SPLIT_CATEGORICAL, SPLIT_NUMERIC)
        return make_read_only(np.where(self.is_leaf, SPLIT_LEAF, kind).astype(np.int8))

    @cached_property
    def parent(self) -> NDArray[np.intp]:
        """Each node's parent; -1 for the root."""
        parent = np.full(self.node_count, -1)
        splits = np.flatnonzero(~self.is_leaf)
        parent[self.children_left[splits]] = parent[self.children_right[splits]] = splits
        return make_read_only(parent)

    @cached_property
    def subtree_end(self) -> NDArray[np.intp]:
        """One past each node's last descendant."""
        # The last descendant is the leaf at the end of the chain of right children.
        last = np.where(self.is_leaf, np.arange(self.node_count), self.children_right)
        while not self.is_leaf[last].all():
            last = last[last]  # each iteration doubles the distance covered
        return make_read_only(last + 1)

    @cached_property
    def depth(self) -> NDArray[np.intp]:
        """Each node's depth; 0 for the root."""
        return make_read_only(self._count_ancestors(~self.is_leaf))

    @cached_property
    def routing_surrogates(self) -> Surrogates | None:
        """The surrogates that prediction follows: those of the splits without `saw_missing`."""
        if not (surrogates := self.surrogates):
            return None
        return surrogates.take(np.flatnonzero(~self.saw_missing[surrogates.node])) or None

    def _count_ancestors(self, mask: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return, for each node, how many of its proper ancestors are selected by `mask`."""
        n_ended = np.bincount(self.subtree_end[mask], minlength=self.node_count + 1)[:-1]
        return np.cumsum(mask - n_ended) - mask

    def apply(self, X: _NumericMatrix) -> NDArray[np.intp]:
        """Return the node index of the leaf that each row of ``X`` reaches.

        Parameters
        ----------
        X : array or sparse matrix of shape (rows, features)
            Numeric features, such as the estimator's ``schema_.encode`` returns.
        """
        rows = X if isinstance(X, sparse.sparray | sparse.spmatrix) else np.asarray(X)
        if hasattr(X, "columns") or rows.dtype.kind not in "biuf":
            raise ValueError(
                f"X must be a matrix of numbers; got {type(X).__name__} of dtype {rows.dtype}. "
                "Pass model.schema_.encode(X)."
            )
        if rows.ndim != 2 or rows.shape[1] != self.n_features:
            raise ValueError(f"X must have shape (rows, {self.n_features}); got {rows.shape}.")
        (device,) = resolve_devices("cpu")
        matrix = rows if isinstance(rows, np.ndarray) else to_canonical_csr(rows)
        return np.asarray(find_leaves(self, matrix.astype(float, copy=False), device=device))

    @inherit_docstring(apply)
    def predict(self, X: _NumericMatrix) -> NDArray[np.float64]:
        """Return the ``value`` of the leaf that each row of ``X`` reaches.

        The shape is (rows, classes), or (rows, outputs, classes) for several outputs.
        """
        return (self.value[:, 0] if self.n_outputs == 1 else self.value)[self.apply(X)]

    @inherit_docstring(apply)
    def decision_path(self, X: _NumericMatrix) -> SparseMatrix:
        """Return a sparse (rows, nodes) matrix with a 1 at each node that a row of ``X`` visits."""
        return build_decision_path([self], self.apply(X)[:, None])

    def compute_node_depths(self) -> NDArray[np.intp]:
        """Return each node's depth, counted from 1 as in scikit-learn."""
        return self.depth + 1

    def compute_feature_importances(self, normalize: bool = True) -> NDArray[np.float64]:
        """Return the total impurity decrease of each feature's splits.

        Parameters
        ----------
        normalize : bool
            Whether to scale the importances to sum to 1.
        """
        bins = self.feature + 2  # leaves, whose feature is -2, get bin 0
        importances = np.bincount(bins, self.impurity_decrease, self.n_features + 2)[2:]
        return importances / importances.sum() if normalize and importances.any() else importances

    def collapse(self, collapsed: NDArray[np.bool_]) -> "Tree":
        """Return a tree in which the ``collapsed`` nodes are leaves, without their descendants.

        Parameters
        ----------
        collapsed : bool array of shape (nodes,)
            Whether each node becomes a leaf.
        """
        is_kept = self._count_ancestors(collapsed) == 0
        is_split = ~(collapsed | self.is_leaf) & is_kept
        new_index = np.cumsum(is_kept) - 1
        n_categories = np.diff(self.category_offsets)
        is_kept_entry = np.repeat(is_split, n_categories)

        if surrogates := self.surrogates:
            surrogates = surrogates.take(np.flatnonzero(is_split[surrogates.node]))
            surrogates = replace(surrogates, node=new_index[surrogates.node])

        def select_splits(values: NumpyArray, leaf_value: int) -> NumpyArray:
            return np.where(is_split[is_kept], values[is_kept], leaf_value)

        return Tree(
            n_features=self.n_features,
            n_classes=self.n_classes,
            children_left=select_splits(new_index[self.children_left], LEAF),
            children_right=select_splits(new_index[self.children_right], LEAF),
            feature=select_splits(self.feature, UNDEFINED),
            threshold=select_splits(self.threshold, UNDEFINED),
            missing_go_to_left=select_splits(self.missing_go_to_left, 0),
            impurity=self.impurity[is_kept],
            impurity_decrease=select_splits(self.impurity_decrease, 0),
            n_node_samples=self.n_node_samples[is_kept],
            weighted_n_node_samples=self.weighted_n_node_samples[is_kept],
            value=self.value[is_kept],
            category_offsets=np.append(0, np.cumsum(select_splits(n_categories, 0))),
            category_codes=self.category_codes[is_kept_entry],
            category_left=self.category_left[is_kept_entry],
            neighbours=np.where(is_split[is_kept, None], self.neighbours[is_kept], np.nan),
            saw_missing=(is_split & self.saw_missing)[is_kept],
            loss_matrix=self.loss_matrix,
            surrogates=surrogates or None,
            float32_sides=None if self.float32_sides is None else self.float32_sides[is_kept],
        )
