"""The base class of all estimators: parameter checks, the training schema, export and pickling."""

import copy
from typing import Any, ClassVar, Self

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags

from jaxcart.estimators.placement import handle_placement
from jaxcart.estimators.sklearn_drawing import check_drawable, is_called_by_export_graphviz
from jaxcart.export.jax_model import JaxModel
from jaxcart.export.to_jax import to_jax
from jaxcart.export.to_sklearn import to_sklearn
from jaxcart.export.tree_sum import Link, TreeSum
from jaxcart.growth.grower import TreeGrower
from jaxcart.inputs.constraints import Constraint
from jaxcart.inputs.dataset import Dataset, read_dataset
from jaxcart.inputs.features import CategoricalFeatures
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.migration import FORMAT_VERSION, UNMARKED_FORMAT_VERSION, migrate_estimator_state
from jaxcart.protocols import Model, ModelKind, check_fitted, check_parameters
from jaxcart.runtime.devices import DeviceSpec, resolve_devices
from jaxcart.runtime.threads import resolve_thread_count

METHOD_ARGUMENTS_DOC = """Parameters that the estimators' methods share.

Parameters
----------
X : array, sparse matrix or data frame of shape (n_rows, n_features)
    Columns of numbers, times, strings or categories, which may have missing values.
y : array or data frame of shape (n_rows,) or (n_rows, n_outputs)
    Labels for a classifier, numbers for a regressor. Boosting has one output.
sample_weight : array of shape (n_rows,), or None
    A row of weight k counts as k copies of it, and a row of weight 0 is ignored.
check_input : bool
    Accepted as in scikit-learn, and ignored: the checks are cheap.
"""


class BaseCartEstimator(BaseEstimator):
    """The base class of jaxcart's estimators. An estimator is fitted once it has `schema_`.

    Parameters
    ----------
    categorical_features : "from_dtype", None, or column names, indices or a mask
        The features that are split by subsets of their values. "from_dtype" selects categorical
        and string columns, except ordered categories, which are split by their order.
    device : str, jax.Device, a sequence of them, or None
        The devices to compute on. None is the device of a JAX input, or else JAX's default.
    n_jobs : int or None
        The number of CPU threads. None is the value that `joblib.parallel_config` sets, or else
        every core. Inside a joblib worker, it is that worker's fraction of the cores.

    Attributes
    ----------
    schema_ : Schema
        The names, kinds and categories of the training columns.
    """

    _model_kind: ClassVar[ModelKind]
    _constraints: ClassVar[dict[str, Constraint]]
    categorical_features: CategoricalFeatures
    device: DeviceSpec
    n_jobs: int | None
    schema_: Schema

    @property
    def n_features_in_(self) -> int:
        """The number of features seen in fit."""
        check_fitted(self)
        return self.schema_.n_features

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """The column names seen in fit. Present only if there were any."""
        check_fitted(self)
        if self.schema_.names is None:
            raise AttributeError("feature_names_in_ is absent: X had no column names in fit.")
        return np.array(self.schema_.names, dtype=object)

    @property
    def is_categorical_(self) -> NDArray[np.bool_] | None:
        """The mask of the features that are split by subsets, or None if there are none."""
        check_fitted(self)
        return self.schema_.categorical_mask

    @handle_placement
    def to_jax(self, X: MatrixLike = None, *, allow_lossy: bool = False) -> JaxModel:
        """Return the fitted model as a `JaxModel`: a callable pytree, for `jit` and `vmap`.

        With x64 off, JAX arrays are float32. The result raises ValueError on those if rounding
        sends training rows to other leaves. NumPy rows and data frames are always exact.

        Parameters
        ----------
        X : array, data frame or None
            Further rows that must reach the same leaves in float32, or the training rows.
        allow_lossy : bool
            Accept float32 rows even if rounding sends some to other leaves.

        Examples
        --------
        >>> import numpy as np
        >>> from jaxcart import DecisionTreeRegressor
        >>> model = DecisionTreeRegressor().fit([[0], [1]], [2, 6])
        >>> model.to_jax()(np.array([[0.9]])).tolist()
        [6.0]
        """
        return to_jax(self, X, allow_lossy)

    @handle_placement
    def to_sklearn(self, X: MatrixLike = None, *, allow_lossy: bool = False) -> Any:
        """Return the fitted model as scikit-learn's own estimator.

        Raises ValueError, naming the feature, if the copy would not keep every training row in its
        leaf. scikit-learn rounds features to float32, and reads fewer kinds of column.

        Parameters
        ----------
        X : array, data frame or None
            Further rows that must reach the same leaves in the copy, or the training rows.
        allow_lossy : bool
            Convert even if the copy sends some rows to other leaves, or rejects them.

        Examples
        --------
        >>> from jaxcart import DecisionTreeRegressor
        >>> model = DecisionTreeRegressor().fit([[0], [1]], [2, 6])
        >>> model.to_sklearn().predict([[0.9]])
        array([6.])
        """
        return to_sklearn(self, X, allow_lossy)

    def _get_tree_sum(self) -> TreeSum:
        """Return the fitted model as a sum of trees, from which exports and SHAP values derive."""
        raise NotImplementedError

    @property
    def _link(self) -> Link:
        """The function that maps the sum of the trees to a prediction."""
        return "shares" if isinstance(self, ClassifierMixin) else "value"

    def _validate_fit_inputs(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> Dataset:
        """Check the estimator's parameters, and return the arguments of `fit` as a `Dataset`."""
        check_parameters(self)
        if any(isinstance(argument, jax.core.Tracer) for argument in (X, y, sample_weight)):
            raise TypeError(
                f"{type(self).__name__}.fit was given a JAX tracer, and cannot run under jit, vmap "
                "or grad. Use jaxcart.fit_trees there."
            )
        return read_dataset(
            X,
            y,
            sample_weight,
            classify=isinstance(self, ClassifierMixin),
            categorical_features=self.categorical_features,
        )

    def __sklearn_is_fitted__(self) -> bool:
        is_fitted = "schema_" in vars(self)
        if is_fitted and is_called_by_export_graphviz() and hasattr(self, "tree_"):
            check_drawable(self.tree_, self.schema_)
        return is_fitted

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    # A `jax.Device` can be neither pickled nor copied. A pickle stores the device's name, and a
    # clone references the same object.

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "device": get_device_names(self.device)}
        return state | {"_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        migrate_estimator_state(state, state.pop("_format_version", UNMARKED_FORMAT_VERSION))
        super().__setstate__(state)

    def __sklearn_clone__(self) -> Self:
        cloned = BaseEstimator.__sklearn_clone__(copy.copy(self))
        cloned.device = self.device
        return cloned


def get_device_names(device: DeviceSpec) -> DeviceSpec:
    """Return the parameter `device` with each `jax.Device` replaced by a name such as "gpu:1"."""
    if isinstance(device, list | tuple):
        return type(device)(map(get_device_names, device))  # type: ignore[arg-type]
    if isinstance(device, jax.Device):
        local_devices = jax.local_devices(device.process_index, device.platform)
        return f"{device.platform}:{local_devices.index(device)}"
    return device


def create_grower(
    model: Model, data: Dataset, n_threads: int | None = None, *, is_reused: bool = False
) -> TreeGrower:
    """Return a grower for the features of `data`, on the devices that `model` specifies.

    `n_threads` defaults to what `model.n_jobs` resolves to. `is_reused` tells the grower that it
    will grow many trees, so that more preprocessing pays off.
    """
    return TreeGrower(
        data.X,
        data.schema.categorical_mask,
        devices=resolve_devices(model.device, data.X),
        n_threads=n_threads or resolve_thread_count(model.n_jobs),
        is_reused=is_reused,
    )
