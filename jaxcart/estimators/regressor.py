"""The regression tree."""

from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from jaxcart.docstrings import inherit_docstring
from jaxcart.estimators.base import METHOD_ARGUMENTS_DOC
from jaxcart.estimators.parameters import REGRESSOR_CRITERION, MonotonicConstraints
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.trees import BaseDecisionTree
from jaxcart.inputs.constraints import TREE_CONSTRAINTS, Constraint, allow_integer
from jaxcart.inputs.features import CategoricalFeatures
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.kernels.criteria import Criterion
from jaxcart.metrics import r2_score
from jaxcart.outputs import gather_node_values
from jaxcart.protocols import encode_features
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import DeviceSpec


@inherit_docstring(METHOD_ARGUMENTS_DOC)
class DecisionTreeRegressor(RegressorMixin, BaseDecisionTree):
    """An exact CART regression tree.

    Parameters
    ----------
    criterion : "squared_error", "absolute_error", "poisson" or Criterion
        The impurity that splits minimise. Leaves predict the median under "absolute_error", and
        the mean otherwise.
    monotonic_cst : sequence or dict by column name, of -1, 0 or 1
        Make the prediction decrease or increase with a feature.

    Examples
    --------
    >>> from jaxcart import DecisionTreeRegressor
    >>> X, y = [[0], [1], [2], [3]], [1, 1, 5, 7]
    >>> model = DecisionTreeRegressor(max_depth=1).fit(X, y)
    >>> model.predict([[0.5], [2.5]]), model.apply([[0.5], [2.5]]).tolist()
    (array([1., 6.]), [1, 2])
    >>> model.get_n_leaves(), round(model.score(X, y), 3)
    (2, 0.926)
    >>> model.cost_complexity_pruning_path(X, y).ccp_alphas.round(9)
    array([0.  , 6.25])
    """

    _constraints: ClassVar[dict[str, Constraint]] = {
        **TREE_CONSTRAINTS,
        "max_surrogates": allow_integer(0),
        "criterion": REGRESSOR_CRITERION,
    }

    def __init__(
        self,
        *,
        criterion: str | Criterion = "squared_error",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = None,
        random_state: int | np.random.RandomState | None = None,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        ccp_alpha: float = 0.0,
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
        self.ccp_alpha = ccp_alpha
        self.monotonic_cst = monotonic_cst
        self.max_surrogates = max_surrogates
        self.categorical_features = categorical_features
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    @handle_placement
    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predictions for `X`, computed in float64, averaged over outputs."""
        predictions = self._predict_leaves(np.asarray(self._find_leaves(encode_features(self, X))))
        return float(r2_score(y, predictions, sample_weight=sample_weight))

    def _predict_leaves(self, leaves: AnyArray) -> AnyArray:
        """Return the value of each of the nodes `leaves`, without an output axis for one output."""
        value = self.tree_.value
        return gather_node_values(value[:, 0, 0] if value.shape[1] == 1 else value[:, :, 0], leaves)
