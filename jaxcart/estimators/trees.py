"""The base class of the classification tree and the regression tree."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import MultiOutputMixin
from sklearn.utils import Bunch, metadata_routing
from tqdm import tqdm

from jaxcart.estimators.base import BaseCartEstimator, create_grower
from jaxcart.estimators.importances import (
    compute_feature_importances,
    compute_surrogate_importances,
    is_variance_out_of_range,
)
from jaxcart.estimators.parameters import (
    MonotonicConstraints,
    draw_seed,
    resolve_hyperparameters,
    resolve_max_features,
)
from jaxcart.estimators.placement import handle_placement
from jaxcart.export.tree_sum import TreeSum
from jaxcart.growth.grower import TreeGrower, TreeSpec
from jaxcart.growth.surrogate_search import SurrogateSearch
from jaxcart.inputs.constraints import allow_integer
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import Matrix, MatrixLike
from jaxcart.kernels.criteria import Criterion
from jaxcart.protocols import (
    MEMBER_ATTRIBUTES,
    ModelKind,
    check_fitted,
    copy_with,
    encode_features,
    get_leaf_targets,
)
from jaxcart.pruning.cost_complexity import (
    compute_pruning_path,
    find_alpha_for_leaf_count,
    prune_cost_complexity,
)
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import resolve_devices
from jaxcart.runtime.matrices import to_host_matrix
from jaxcart.runtime.threads import resolve_thread_count
from jaxcart.tree import predict
from jaxcart.tree.structure import Tree

MIN_THREADED_ELEMENTS = 2**14  # one tree traverses a smaller matrix on one thread
# Tells scikit-learn's metadata routing that `check_input` is not per-row metadata.
NOT_METADATA = {"check_input": metadata_routing.UNUSED}


class BaseDecisionTree(MultiOutputMixin, BaseCartEstimator):
    """The base class of a single tree.

    Parameters
    ----------
    splitter : "best" or "random"
        Try every threshold of a feature, or one drawn at random.
    max_depth : int or None
        The maximum number of splits between the root and a leaf.
    min_samples_split, min_samples_leaf : int or float
        The minimum number of rows in a node that is split, and in a leaf. A float is a fraction of
        the rows with nonzero weight.
    min_weight_fraction_leaf : float
        The minimum fraction of the total weight in a leaf.
    max_features : int, float, "sqrt", "log2" or None
        The number of features that are sampled at each node. None is all of them.
    random_state : int, RandomState or None
        Seeds `max_features` and the random splitter. It has no other effect.
    max_leaf_nodes : int or None
        Grow best first, up to this many leaves.
    min_impurity_decrease : float
        The minimum decrease in the tree's weighted mean impurity that a split must achieve.
    ccp_alpha : float
        The cost of a leaf in cost-complexity pruning. 0 prunes nothing.
    max_surrogates : int
        The most surrogate splits to keep at each node. They route the rows that lack the feature of
        a split which saw no missing values in training. They do not change the splits.
    verbose : int
        Show a progress bar if positive.

    Attributes
    ----------
    tree_ : Tree
        The nodes as flat arrays, in depth-first order.
    max_features_ : int
        `max_features` as a count.
    """

    _model_kind: ClassVar[ModelKind] = "tree"
    __metadata_request__fit = NOT_METADATA
    __metadata_request__predict = NOT_METADATA

    ccp_alpha: float
    max_depth: int | None
    max_leaf_nodes: int | None
    max_surrogates: int
    min_impurity_decrease: float
    min_samples_leaf: int | float
    min_samples_split: int | float
    min_weight_fraction_leaf: float
    monotonic_cst: MonotonicConstraints
    splitter: str
    criterion: str | Criterion
    max_features: int | float | str | None
    random_state: int | np.random.RandomState | None
    verbose: int
    tree_: Tree
    max_features_: int

    @handle_placement
    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        check_input: bool = True,
    ) -> Self:
        """Grow the tree on `X` and `y`, prune it as the parameters specify, and return `self`."""
        data = self._validate_fit_inputs(X, y, sample_weight)
        return self._fit_dataset(data, create_grower(self, data))

    @handle_placement
    def predict(self, X: MatrixLike, check_input: bool = True) -> AnyArray:
        """Return the predicted class or value of each row of `X`.

        The shape is (n_rows,), or (n_rows, n_outputs) for several outputs.
        """
        return self._predict_leaves(self._find_leaves(encode_features(self, X)))

    @handle_placement
    def apply(self, X: MatrixLike, check_input: bool = True) -> AnyArray:
        """Return the node index of the leaf that each row of `X` reaches."""
        return self._find_leaves(encode_features(self, X))

    @handle_placement
    def decision_path(self, X: MatrixLike, check_input: bool = True) -> sparse.csr_matrix:
        """Return a sparse (n_rows, n_nodes) matrix with a 1 at each node that a row visits."""
        leaves = np.asarray(self._find_leaves(encode_features(self, X)))
        return predict.build_decision_path([self.tree_], leaves[:, None])

    @handle_placement
    def cost_complexity_pruning_path(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Bunch:
        """Grow a tree on `X` and `y` without cost-complexity pruning, and return its pruning path.

        The result has `ccp_alphas`, strictly increasing from 0, and `impurities`, the weighted mean
        impurity of the leaves that each alpha keeps. This estimator is not modified.
        """
        unpruned = copy_with(self, ccp_alpha=0.0, random_state=copy.deepcopy(self.random_state))
        alphas, impurities = unpruned.fit(X, y, sample_weight)._compute_pruning_path()
        return Bunch(ccp_alphas=alphas, impurities=impurities)

    def prune(self, *, ccp_alpha: float | None = None, max_leaf_nodes: int | None = None) -> Self:
        """Return a fitted copy with cost-complexity pruning applied, without refitting.

        Earlier pruning is not undone, so the result's `ccp_alpha` is the largest of this
        estimator's and those that the arguments imply.

        Parameters
        ----------
        ccp_alpha : float or None
            The cost of a leaf.
        max_leaf_nodes : int or None
            Select the largest subtree on the pruning path that has at most this many leaves.

        Examples
        --------
        >>> from jaxcart import DecisionTreeRegressor
        >>> model = DecisionTreeRegressor().fit([[0], [1], [2], [3]], [0, 1, 10, 13])
        >>> model.prune(max_leaf_nodes=3).predict([[0], [1], [2], [3]]).tolist()
        [0.5, 0.5, 10.0, 13.0]
        """
        if ccp_alpha is None and max_leaf_nodes is None:
            raise TypeError("prune requires ccp_alpha or max_leaf_nodes; got neither.")
        alpha = 0.0 if ccp_alpha is None else ccp_alpha
        self._check_pruning_argument("ccp_alpha", alpha)
        if max_leaf_nodes is not None:
            allow_integer(1).check("max_leaf_nodes", max_leaf_nodes, "prune")
            self._check_alphas_representable()
            alpha = max(alpha, find_alpha_for_leaf_count(self.tree_, max_leaf_nodes))
        tree = prune_cost_complexity(self.tree_, alpha)
        state: dict[str, object] = {"ccp_alpha": max(alpha, self.ccp_alpha), "tree_": tree}
        if outputs := get_leaf_targets(self):
            state["leaf_targets_"] = tuple(
                targets.merge_leaves(self.tree_, tree) for targets in outputs
            )
        return copy_with(self, **state)

    def get_depth(self) -> int:
        """Return the number of splits between the root and the deepest leaf."""
        check_fitted(self)
        return self.tree_.max_depth

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        check_fitted(self)
        return self.tree_.n_leaves

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """The fraction of the total impurity decrease that is due to each feature."""
        check_fitted(self)
        return compute_feature_importances([self.tree_], self.criterion)

    @property
    def surrogate_importances_(self) -> NDArray[np.float64]:
        """Like `feature_importances_`, plus each surrogate's adjusted share of its split's gain."""
        check_fitted(self)
        return compute_surrogate_importances(self.tree_, self.criterion)

    @property
    def n_outputs_(self) -> int:
        """The number of columns of y in fit."""
        check_fitted(self)
        return self.tree_.n_outputs

    def _fit_dataset(self, data: Dataset, grower: TreeGrower) -> Self:
        """Fit on `data` with `grower`, and return `self`. The parameters must be checked already.

        `grower` must hold the features of `data`. It may be shared with other fits, which have
        other weights or targets.
        """
        y, weight, params, seed = self._create_tree_spec(data)
        with show_growth_progress(self.verbose) as progress:
            tree = grower.grow_tree(
                y, weight, params, n_classes=data.n_classes, seed=seed, progress=progress
            )
        return self._set_fitted_state(data, tree)

    def _create_tree_spec(self, data: Dataset) -> TreeSpec:
        """Return the targets, weights, hyperparameters and seed of this estimator's tree."""
        data = self._apply_growth_weights(data)
        params = resolve_hyperparameters(self, data)
        return TreeSpec(data.y, data.weight, params, draw_seed(self.random_state, params))

    def _set_fitted_state(self, data: Dataset, tree: Tree) -> Self:
        """Finish `tree`, which was grown on `data`, store it, and return `self`.

        The state is replaced in one assignment, so that a failed or interrupted fit changes
        nothing. The attributes that an ensemble set on this tree no longer apply, and are removed.
        """
        kept = {name: value for name, value in vars(self).items() if name not in MEMBER_ATTRIBUTES}
        self.__dict__ = kept | self._create_fitted_state(data, self._finish_tree(data, tree))
        return self

    def _apply_class_weight(self, data: Dataset) -> Dataset:
        """Return `data` with the class weights applied. A regressor has none."""
        return data

    def _apply_growth_weights(self, data: Dataset) -> Dataset:
        """Return `data` with the weights to grow on."""
        return data

    def _finish_tree(self, data: Dataset, tree: Tree) -> Tree:
        """Return the `tree_` to store for `tree`, which was grown on `data`."""
        tree = self._prune_tree(tree)
        return self._add_surrogates(data, tree) if self.max_surrogates else tree

    def _add_surrogates(self, data: Dataset, tree: Tree) -> Tree:
        """Return `tree`, which was grown on `data`, with its surrogate splits."""
        leaves = np.asarray(self._traverse_tree(tree, data.X), np.intp)
        # rpart requires two rows on each side. At min_samples_leaf=1 a weight must equal copies.
        min_rows = min(2, resolve_hyperparameters(self, data).min_samples_leaf)
        weight = self._apply_class_weight(data).weight
        search = SurrogateSearch(tree, to_host_matrix(data.X), weight, leaves, min_rows)
        is_categorical = data.schema.categorical_mask
        if is_categorical is None:
            is_categorical = np.zeros(tree.n_features, bool)
        n_threads = resolve_thread_count(self.n_jobs)
        surrogates = search.find_surrogates(is_categorical, int(self.max_surrogates), n_threads)
        return replace(tree, surrogates=surrogates)

    def _prune_tree(self, tree: Tree) -> Tree:
        """Return `tree` pruned as the parameters specify."""
        return prune_cost_complexity(tree, self.ccp_alpha) if self.ccp_alpha else tree

    def _compute_pruning_path(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the alphas of the fitted tree's pruning path, and the impurity at each."""
        self._check_alphas_representable()
        return compute_pruning_path(self.tree_)

    def _check_alphas_representable(self) -> None:
        """Raise ValueError if the fitted tree's impurities overflow or underflow float64."""
        if is_variance_out_of_range([self.tree_], self.criterion):
            raise ValueError(
                "The variance of y is at or beyond the limits of float64, and so are the alphas "
                "of its pruning path. Rescale y."
            )

    def _create_fitted_state(self, data: Dataset, tree: Tree) -> dict[str, object]:
        """Return the fitted attributes, by name, for a `tree` that was grown on `data`."""
        max_features = resolve_max_features(self.max_features, data.schema.n_features)
        return {"schema_": data.schema, "tree_": tree, "max_features_": max_features}

    def _get_tree_sum(self) -> TreeSum:
        """Return the fitted tree as a sum with one term."""
        return TreeSum((self.tree_,), np.zeros(1), 1, 1.0, self._link, "tree")

    def _find_leaves(self, matrix: Matrix) -> AnyArray:
        """Return the index of the leaf that each row of the encoded `matrix` reaches."""
        return self._traverse_tree(self.tree_, matrix)

    def _traverse_tree(self, tree: Tree, matrix: Matrix) -> AnyArray:
        """Return the leaves of `matrix` in `tree`, found on this estimator's device and threads."""
        device = resolve_devices(self.device, matrix)[0]
        # Counting the cores would take a tenth of the time of a one-row call.
        is_small = isinstance(matrix, np.ndarray) and matrix.size < MIN_THREADED_ELEMENTS
        n_threads = 1 if is_small else resolve_thread_count(self.n_jobs)
        return predict.find_leaves(tree, matrix, device=device, n_threads=n_threads)

    def _predict_leaves(self, leaves: AnyArray) -> AnyArray:
        """Return what `predict` gives for rows that end in the nodes `leaves`."""
        raise NotImplementedError

    def _check_pruning_argument(self, name: str, value: object) -> None:
        """Check that the tree is fitted, and that `value` is valid for `prune`'s `name`."""
        check_fitted(self)
        self._constraints[name].check(name, value, "prune")


@contextmanager
def show_growth_progress(verbose: int) -> Iterator[Callable[[int, float], None] | None]:
    """Yield a `progress` callback for the grower, or None if `verbose` is 0.

    The callback updates a progress bar with the depth and the fraction of rows in finished leaves.
    """
    if not verbose:
        yield None
        return
    bar_format = "{l_bar}{bar}| {elapsed}{postfix}"
    with tqdm(desc="Growing", total=100, bar_format=bar_format, miniters=0) as bar:

        def update_bar(depth: int, fraction_finished: float) -> None:
            bar.set_postfix_str(f"depth {depth}", refresh=False)
            bar.update(int(100 * fraction_finished) - bar.n)

        yield update_bar
        bar.update(100 - bar.n)


def apply_pruning(model: BaseDecisionTree, tree: Tree) -> Tree:
    """Return `tree` pruned as the parameters of `model` specify."""
    return model._prune_tree(tree)


def create_fitted_tree[T: BaseDecisionTree](
    template: T, data: Dataset, tree: Tree, **attributes: object
) -> T:
    """Return a fitted copy of `template` that holds `tree`, which was grown on `data`.

    `attributes` are further parameters or fitted attributes to set on the copy.
    """
    return copy_with(template, **attributes, **template._create_fitted_state(data, tree))
