"""The classification tree."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import Tags

from jaxcart.docstrings import inherit_docstring
from jaxcart.estimators.accuracy import AccuracyMixin
from jaxcart.estimators.altered_priors import alter_priors, restore_priors
from jaxcart.estimators.base import METHOD_ARGUMENTS_DOC
from jaxcart.estimators.parameters import CLASSIFIER_CRITERION, MonotonicConstraints
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.trees import NOT_METADATA, BaseDecisionTree
from jaxcart.inputs.constraints import (
    BOOLEAN,
    CLASS_WEIGHT,
    NONE,
    TREE_CONSTRAINTS,
    Constraint,
    allow_integer,
    allow_number,
)
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.features import CategoricalFeatures
from jaxcart.inputs.loss_matrix import read_loss_matrix
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.weights import ClassWeight
from jaxcart.kernels.criteria import Criterion
from jaxcart.outputs import (
    compute_log_proba,
    decode_labels,
    gather_node_labels,
    gather_node_values,
    get_classes_per_output,
    get_predicted_classes,
    split_by_output,
)
from jaxcart.protocols import check_fitted, copy_with, encode_features
from jaxcart.pruning.chi_square import compute_chi_square_tests, prune_chi_square
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import DeviceSpec
from jaxcart.tree.structure import Tree


@inherit_docstring(METHOD_ARGUMENTS_DOC)
class DecisionTreeClassifier(AccuracyMixin, BaseDecisionTree):
    """An exact CART classification tree.

    Parameters
    ----------
    criterion : "gini", "entropy", "log_loss" or Criterion
        The impurity that splits minimise. "log_loss" is another name for "entropy".
    class_weight : dict, one dict per output, "balanced" or None
        A factor on the weight of each class's rows. "balanced" gives every class the same total
        weight, `sample_weight` included.
    loss_matrix : array of shape (n_classes, n_classes), or None
        The loss of each [true class, predicted class], in the order of `classes_`, with 0 on the
        diagonal. Splits weight each class by the sum of its row, and a leaf predicts the class of
        least expected loss. `predict_proba` stays the class fractions.
    chi2_alpha : float or None
        Collapse, bottom up, the splits whose chi-square test of independence between child and
        class has a p-value above this. It is applied before `ccp_alpha`. None prunes nothing.
    chi2_bonferroni : bool
        Correct each p-value for the number of splits that were searched.
    monotonic_cst : sequence or dict by column name, of -1, 0 or 1
        Make the probability of the second of two classes decrease or increase with a feature.

    Attributes
    ----------
    classes_ : ndarray, or a list with one per output
        The sorted labels.

    Examples
    --------
    >>> from jaxcart import DecisionTreeClassifier
    >>> X, y = [[0], [1], [2], [3]], ["no", "no", "yes", "yes"]
    >>> model = DecisionTreeClassifier().fit(X, y)
    >>> model.predict([[2.5]]).tolist(), model.predict_proba([[2.5]])
    (['yes'], array([[0., 1.]]))
    """

    __metadata_request__predict_proba = NOT_METADATA

    _constraints: ClassVar[dict[str, Constraint]] = {
        **TREE_CONSTRAINTS,
        "max_surrogates": allow_integer(0),
        "criterion": CLASSIFIER_CRITERION,
        "class_weight": CLASS_WEIGHT,
        "chi2_alpha": NONE | allow_number(0, 1),
        "chi2_bonferroni": BOOLEAN,
    }
    classes_: NDArray[Any] | list[NDArray[Any]]

    def __init__(
        self,
        *,
        criterion: str | Criterion = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        class_weight: ClassWeight = None,
        loss_matrix: ArrayLike | None = None,
        ccp_alpha: float = 0.0,
        chi2_alpha: float | None = None,
        chi2_bonferroni: bool = False,
        monotonic_cst: MonotonicConstraints = None,
        max_surrogates: int = 0,
        categorical_features: CategoricalFeatures = "from_dtype",
        device: DeviceSpec = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.criterion = criterion
        self.splitter = splitter
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.random_state = random_state
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.class_weight = class_weight
        self.loss_matrix = loss_matrix
        self.ccp_alpha = ccp_alpha
        self.chi2_alpha = chi2_alpha
        self.chi2_bonferroni = chi2_bonferroni
        self.monotonic_cst = monotonic_cst
        self.max_surrogates = max_surrogates
        self.categorical_features = categorical_features
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    @handle_placement
    def predict_proba(self, X: MatrixLike, check_input: bool = True) -> AnyArray | list[AnyArray]:
        """Return the class probabilities of each row of `X`: the class fractions in its leaf.

        The shape is (n_rows, n_classes). Several outputs give a list of such arrays.
        """
        leaves = self._find_leaves(encode_features(self, X))
        return split_by_output(gather_node_values(self.tree_.value, leaves), self.tree_.n_classes)

    @handle_placement
    def predict_log_proba(self, X: MatrixLike) -> AnyArray | list[AnyArray]:
        """Return the logarithm of `predict_proba`, with -inf for a class that the leaf lacks."""
        leaves = self._find_leaves(encode_features(self, X))
        return split_by_output(
            compute_log_proba(gather_node_values(self.tree_.value, leaves)), self.tree_.n_classes
        )

    @inherit_docstring(BaseDecisionTree.prune)
    def prune(
        self,
        *,
        ccp_alpha: float | None = None,
        max_leaf_nodes: int | None = None,
        chi2_alpha: float | None = None,
    ) -> Self:
        """Return a fitted copy, pruned by chi-square tests and then by cost, without refitting.

        Earlier pruning is not undone, so each of the result's alphas is the stricter of this
        estimator's and the given one.

        Parameters
        ----------
        chi2_alpha : float or None
            Collapse, bottom up, the splits whose p-value is above this.

        Examples
        --------
        >>> from jaxcart import DecisionTreeClassifier
        >>> model = DecisionTreeClassifier().fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.get_n_leaves(), model.prune(chi2_alpha=0.01).get_n_leaves()
        (2, 1)
        """
        prunes_by_cost = ccp_alpha is not None or max_leaf_nodes is not None
        if chi2_alpha is None:
            if not prunes_by_cost:
                raise TypeError("prune requires ccp_alpha, max_leaf_nodes or chi2_alpha; got none.")
            return super().prune(ccp_alpha=ccp_alpha, max_leaf_nodes=max_leaf_nodes)
        self._check_pruning_argument("chi2_alpha", chi2_alpha)
        pruned = copy_with(
            self,
            chi2_alpha=chi2_alpha if self.chi2_alpha is None else min(chi2_alpha, self.chi2_alpha),
            tree_=prune_chi_square(self.tree_, chi2_alpha, self.chi2_bonferroni),
        )
        if not prunes_by_cost:
            return pruned
        return pruned.prune(ccp_alpha=ccp_alpha, max_leaf_nodes=max_leaf_nodes)

    @property
    def n_classes_(self) -> int | NDArray[np.intp]:
        """The number of classes: an int, or an array with one entry per output."""
        return int(self.tree_.n_classes[0]) if self.n_outputs_ == 1 else self.tree_.n_classes

    @property
    def chi2_statistics_(self) -> NDArray[np.float64]:
        """Pearson's statistic of each split's child-by-class table; NaN at leaves."""
        check_fitted(self)
        return compute_chi_square_tests(self.tree_, self.chi2_bonferroni).statistic

    @property
    def chi2_pvalues_(self) -> NDArray[np.float64]:
        """The p-value of each node's split, corrected if `chi2_bonferroni` is set."""
        check_fitted(self)
        return compute_chi_square_tests(self.tree_, self.chi2_bonferroni).p_value

    def _apply_class_weight(self, data: Dataset) -> Dataset:
        """Return `data` with its weights multiplied by `class_weight`."""
        return data.apply_class_weight(self.class_weight)

    def _read_loss_matrix(self, data: Dataset) -> NDArray[np.float64] | None:
        """Return `loss_matrix`, checked against the classes of `data`, or None if it is None."""
        if self.loss_matrix is None:
            return None
        assert data.classes is not None
        return read_loss_matrix(self.loss_matrix, data.classes)

    def _apply_growth_weights(self, data: Dataset) -> Dataset:
        """Return `data` weighted by `class_weight`, and by the priors that `loss_matrix` alters."""
        data, loss_matrix = self._apply_class_weight(data), self._read_loss_matrix(data)
        return data if loss_matrix is None else alter_priors(data, loss_matrix)

    def _finish_tree(self, data: Dataset, tree: Tree) -> Tree:
        """Return what the base class does, for `tree` with the class fractions of `data`."""
        if (loss_matrix := self._read_loss_matrix(data)) is not None:
            leaves = np.asarray(self._traverse_tree(tree, data.X), np.intp)
            weighted, may_be_clipped = (
                self._apply_class_weight(data),
                self.monotonic_cst is not None,
            )
            tree = restore_priors(tree, weighted, leaves, loss_matrix, may_be_clipped)
        return super()._finish_tree(data, tree)

    def _prune_tree(self, tree: Tree) -> Tree:
        """Return `tree` pruned by `chi2_alpha`, and then by `ccp_alpha`."""
        if self.chi2_alpha is not None:
            tree = prune_chi_square(tree, self.chi2_alpha, self.chi2_bonferroni)
        return super()._prune_tree(tree)

    def _create_fitted_state(self, data: Dataset, tree: Tree) -> dict[str, object]:
        """Return the fitted attributes for `tree`, including the classes of `data`."""
        assert data.classes is not None
        classes = data.classes[0] if len(data.classes) == 1 else list(data.classes)
        return {**super()._create_fitted_state(data, tree), "classes_": classes}

    def _predict_leaves(self, leaves: AnyArray) -> AnyArray:
        """Return the label that each of the nodes `leaves` predicts."""
        class_indices, classes = get_predicted_classes(self.tree_), get_classes_per_output(self)
        # Decode the labels of the rows or of the nodes, whichever are fewer.
        if isinstance(leaves, np.ndarray) and len(leaves) < len(class_indices):
            return decode_labels(class_indices.take(leaves, axis=0), classes)
        return gather_node_labels(decode_labels(class_indices, classes), leaves)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
