"""The random forest for regression."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from jaxcart.docstrings import inherit_docstring
from jaxcart.ensembles.base import FittedState, Floats
from jaxcart.ensembles.forest.base import BaseForest, OutOfBagMetric, create_forest_constraints
from jaxcart.ensembles.forest.quantiles import (
    add_leaf_targets,
    get_quantile_predictor,
    read_quantiles,
    remove_leaf_targets,
)
from jaxcart.estimators.base import METHOD_ARGUMENTS_DOC
from jaxcart.estimators.parameters import resolve_hyperparameters
from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.inputs.constraints import BOOLEAN, Constraint
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.kernels.criteria import Criterion
from jaxcart.metrics import r2_score
from jaxcart.outputs import convert_output
from jaxcart.protocols import ForestMember, check_fitted, encode_features, get_leaf_targets
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.devices import DeviceSpec


@inherit_docstring(METHOD_ARGUMENTS_DOC, DecisionTreeRegressor)
class RandomForestRegressor(RegressorMixin, BaseForest):
    """The mean of exact regression trees, each grown on a bootstrap sample of the rows.

    Parameters
    ----------
    oob_score : bool or callable
        Score each training row's prediction by the trees that were grown without it. The score is
        R², or `oob_score(y_true, y_pred)`.
    store_targets : bool
        Keep the training targets of each leaf, which `predict_quantiles` needs. They are in the
        members' `leaf_targets_`, and so in every saved or pickled copy of the model.

    Attributes
    ----------
    oob_prediction_ : ndarray shaped like y
        The out-of-bag predictions, if `oob_score` is set. NaN for a row that is in every sample.

    Examples
    --------
    >>> from jaxcart import RandomForestRegressor
    >>> forest = RandomForestRegressor(10, random_state=0).fit([[0], [1]] * 10, [2, 6] * 10)
    >>> forest.predict([[0], [1]]), len(forest.estimators_)
    (array([2., 6.]), 10)
    """

    _member_type = DecisionTreeRegressor
    _constraints: ClassVar[dict[str, Constraint]] = {
        **create_forest_constraints(DecisionTreeRegressor),
        "store_targets": BOOLEAN,
    }

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str | Criterion = "squared_error",
        max_depth: int | None = None,
        min_samples_split: int | float = 2,
        min_samples_leaf: int | float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = 1.0,
        max_leaf_nodes: int | None = None,
        min_impurity_decrease: float = 0.0,
        bootstrap: bool = True,
        oob_score: bool | OutOfBagMetric = False,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        warm_start: bool = False,
        ccp_alpha: float = 0.0,
        max_samples: int | float | None = None,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
        store_targets: bool = False,
        device: DeviceSpec = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_leaf_nodes = max_leaf_nodes
        self.min_impurity_decrease = min_impurity_decrease
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start
        self.ccp_alpha = ccp_alpha
        self.max_samples = max_samples
        self.monotonic_cst = monotonic_cst
        self.categorical_features = categorical_features
        self.store_targets = store_targets
        self.device = device

    @handle_placement
    def predict(self, X: MatrixLike) -> AnyArray:
        """Return the trees' mean prediction for `X`, shape (rows,) or (rows, outputs)."""
        return convert_output(X, _to_target_shape(self._predict_means(X)))

    @handle_placement
    def predict_quantiles(self, X: MatrixLike, quantiles: ArrayLike) -> AnyArray:
        """Return quantiles of the target for each row of `X`, shape (rows, quantiles).

        This is Meinshausen's quantile regression forest. A row's distribution is the mean, over
        the trees, of the distribution of the training targets in its leaf. Quantile q is the
        lowest target at which that distribution's cumulative probability reaches q.

        Several outputs give their marginal quantiles, shape (rows, outputs, quantiles). Raises
        ValueError unless the forest was fitted with `store_targets=True`.

        Parameters
        ----------
        quantiles : float or sequence of float
            Probabilities in [0, 1], in any order. A float gives a result without the last axis.

        Examples
        --------
        >>> from jaxcart import RandomForestRegressor
        >>> forest = RandomForestRegressor(10, bootstrap=False, store_targets=True)
        >>> forest = forest.fit([[0]] * 3 + [[1]] * 3, [1, 2, 3, 10, 20, 90])
        >>> forest.predict_quantiles([[0], [1]], [0.1, 0.5, 0.9]).tolist()
        [[1.0, 2.0, 3.0], [10.0, 20.0, 90.0]]
        """
        check_fitted(self)
        probabilities = read_quantiles(quantiles)
        matrix, predictor = encode_features(self, X), self._get_predictor()
        result = get_quantile_predictor(predictor, self.estimators_).predict_quantiles(
            predictor, matrix, probabilities.ravel(), **self._resolve_execution_options(matrix)
        )
        output_shape = result.shape[1:2] if result.shape[1] > 1 else ()
        return convert_output(X, result.reshape(len(result), *output_shape, *probabilities.shape))

    @handle_placement
    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R² of the predictions for `X`, computed in float64 and averaged over outputs."""
        predictions = _to_target_shape(self._predict_means(X))
        return float(r2_score(y, predictions, sample_weight=sample_weight))

    def _validate_fit_inputs(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> Dataset:
        """Return the checked arguments of `fit`. Rejects `store_targets` with `monotonic_cst`."""
        data = super()._validate_fit_inputs(X, y, sample_weight)
        if self.store_targets:
            params = resolve_hyperparameters(self._create_member_template(), data)
            if params.monotonic_cst is not None:
                raise ValueError(
                    "store_targets=True needs monotonic_cst=None, since quantiles of the training "
                    f"targets would not follow the constraint; got {self.monotonic_cst!r}."
                )
        return data

    def _get_retained_members(self, data: Dataset) -> list[ForestMember]:
        """Return the members that a warm start keeps, with targets only if `store_targets`."""
        members = super()._get_retained_members(data)
        if not self.store_targets:
            return list(map(remove_leaf_targets, members))
        if n_missing := sum(get_leaf_targets(member) is None for member in members):
            raise ValueError(
                f"store_targets=True needs the targets of every tree, and {n_missing} of those "
                "that warm_start keeps were fitted without them. Fit with warm_start=False."
            )
        return members

    def _finish_members(self, members: list[ForestMember], data: Dataset) -> list[ForestMember]:
        """Return `members`, with the targets of `data` in their leaves if `store_targets`."""
        if not self.store_targets:
            return members
        return add_leaf_targets(members, data, self._resolve_execution_options(data.X))

    def _score_out_of_bag(self, y: NumpyArray, means: Floats) -> float:
        """Return R², or the user's `oob_score` metric, of the predictions `means` for `y`."""
        metric = self.oob_score if callable(self.oob_score) else r2_score
        return float(metric(_to_target_shape(y[:, :, None]), _to_target_shape(means)))

    def _convert_out_of_bag_means(self, means: Floats) -> FittedState:
        """Return `means` as `oob_prediction_`."""
        return {"oob_prediction_": _to_target_shape(means)}


def _to_target_shape(values: Floats) -> Floats:
    """Reshape (n_rows, n_outputs, 1) `values` to (n_rows,) for one output, or else to 2D."""
    return values[:, 0, 0] if values.shape[1] == 1 else values[:, :, 0]
