"""Conversion of a fitted estimator to the corresponding scikit-learn estimator.

scikit-learn's private state changes from release to release, so it is not written here from
scratch. The scikit-learn estimator is first fitted on a few placeholder rows, which creates all of
that state. Its trees are then replaced by jaxcart's, in the node layout that it turned out to use.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy
import sklearn
from sklearn.base import BaseEstimator

from jaxcart.export.float32_errors import convert_to_float32
from jaxcart.export.ordered_splits import convert_ordered_splits, get_export_tree_sum
from jaxcart.export.sklearn_histogram import to_histogram_boosting
from jaxcart.export.sklearn_limits import check_lossless, check_representable, check_rows
from jaxcart.export.sklearn_trees import break_class_ties, convert_tree
from jaxcart.export.tree_sum import TreeSum, get_log_odds_factor, has_raw_scores
from jaxcart.inputs.constraints import BOOLEAN
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.outputs import decode_labels, get_classes_per_output
from jaxcart.protocols import (
    BoostingModel,
    ForestModel,
    Model,
    TreeModel,
    is_boosting_model,
    is_classifier_model,
    is_forest_member,
    is_forest_model,
    is_tree_cv_model,
)
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.tree.structure import Tree

# The fitted attributes that mean the same in both libraries. Each estimator has some of them.
_SHARED_ATTRIBUTES = (
    *("classes_", "n_classes_", "n_outputs_", "max_features_", "n_estimators_", "train_score_"),
    *("oob_score_", "oob_scores_", "oob_improvement_", "oob_prediction_", "oob_decision_function_"),
)


def to_sklearn(model: Model, X: MatrixLike, allow_lossy: bool) -> BaseEstimator:
    """Return `model` as a scikit-learn estimator.

    The estimators' `to_sklearn` method documents `X` and `allow_lossy`.
    """
    BOOLEAN.check("allow_lossy", allow_lossy, "to_sklearn")
    tree_sum = get_export_tree_sum(model)
    if is_boosting_model(model) and tree_sum.link == "log":
        converted = to_histogram_boosting(model, tree_sum)
        if X is not None and not allow_lossy:
            check_rows(model, converted, X)
        return converted
    if is_forest_model(model):  # the unscaled trees, since scikit-learn takes a plain mean
        trees = break_class_ties(
            [convert_ordered_splits(member.tree_, model.schema_) for member in model.estimators_]
        )
        tree_sum = tree_sum._replace(trees=trees)
    if is_tree_cv_model(model):
        model = model.best_estimator_
    converted = _create_sklearn_estimator(model, tree_sum)
    check_representable(tree_sum, model.schema_, converted)
    float32_trees, float32_errors = convert_to_float32(model, tree_sum, X)
    if not allow_lossy:
        check_lossless(tree_sum, model.schema_, converted, float32_errors, has_rows=X is not None)

    _fit_placeholder(model, converted)
    _copy_state(model, converted)
    if is_forest_model(model):
        _copy_forest(model, float32_trees, converted)
    elif is_boosting_model(model):
        _copy_boosting(model, tree_sum, float32_trees, converted)
    else:
        is_classifier = is_classifier_model(model)
        converted.tree_ = convert_tree(float32_trees[0], converted.tree_, is_classifier)
    if (names := model.schema_.names) is not None:
        converted.feature_names_in_ = np.array(names, object)
    if X is not None and not allow_lossy:
        check_rows(model, converted, X)
    return converted


def _create_sklearn_estimator(model: Model, tree_sum: TreeSum) -> BaseEstimator:
    """Return an unfitted scikit-learn estimator named like the class of `model` or a base of it."""
    # The attribute access imports the module on first use.
    module = sklearn.tree if tree_sum.kind == "tree" else sklearn.ensemble
    name = next(base.__name__ for base in type(model).__mro__ if base.__name__ in module.__all__)
    return getattr(module, name)()


def _fit_placeholder(model: Model, converted: BaseEstimator) -> None:
    """Fit `converted` on rows that hold every category of `model` and, in boosting, every class."""
    schema, y = replace(model.schema_, ordered=()), np.zeros(1, int)
    if is_boosting_model(model):
        converted.set_params(loss=model.loss_)
        if classes := get_classes_per_output(model):
            y = classes[0]
        else:  # the quantile is stored in the private loss object
            converted.set_params(alpha=model.get_params(deep=False)["alpha"])
    n_rows = max(2 * len(y) + 20, *(len(categories or ()) for categories in schema.levels))
    X = np.zeros((n_rows, schema.n_features), object if "text" in schema.kinds else np.float64)
    for feature, categories in enumerate(schema.levels):
        if categories is not None:
            X[:, feature] = np.resize(np.array(categories or [np.nan], object), n_rows)
    if schema.categorical_mask is not None:
        converted.set_params(categorical_features=schema.categorical_mask)
    if hasattr(converted, "n_estimators"):
        converted.set_params(n_estimators=1)
    converted.set_params(random_state=0).fit(X, np.resize(y, n_rows))
    if schema.categorical_mask is not None:
        from jaxcart.export.sklearn_encoder import create_preprocessor  # 0.1 s of imports

        converted._preprocessor = create_preprocessor(schema, X)


def _copy_forest(model: ForestModel, trees: Sequence[Tree], converted: BaseEstimator) -> None:
    """Give the forest `converted` the members of `model`, with `trees` as their trees."""
    convert_member = partial(_convert_member, converted.estimators_[0])
    converted.estimators_ = list(map(convert_member, model.estimators_, trees))
    _copy_parameters(model.estimator_, converted.estimator_, model.schema_)

    # scikit-learn's `estimators_samples_` redraws every member's sample from these attributes. If
    # a warm start changed the sampling, the property must be absent rather than wrong.
    sampling = model.n_samples_, model.n_draws_, model.draw_weight_
    member_samplings = [
        (member.n_samples_, member.n_draws_, member.draw_weight_)
        if is_forest_member(member)
        else (None, None, None)
        for member in model.estimators_
    ]
    names = "_n_samples", "_n_samples_bootstrap", "_sample_weight"
    for name, value, member_values in zip(names, sampling, zip(*member_samplings)):
        if all(np.array_equal(member_value, np.asarray(value)) for member_value in member_values):
            setattr(converted, name, copy.deepcopy(value))
        else:
            delattr(converted, name)


def _copy_boosting(
    model: BoostingModel, tree_sum: TreeSum, trees: Sequence[Tree], converted: BaseEstimator
) -> None:
    """Give `converted` the members of `model`, with `trees` as their trees, and the baseline.

    scikit-learn gets the baseline from the dummy estimator `init_`.
    """
    convert_member = partial(_convert_member, converted.estimators_[0, 0])
    members = map(convert_member, model.estimators_.flat, trees)
    converted.estimators_ = np.fromiter(members, object).reshape(model.estimators_.shape)
    converted.set_params(learning_rate=tree_sum.rate, loss=model.loss_)
    scores = tree_sum.baseline
    if not has_raw_scores(tree_sum.link):
        converted.init_.constant_ = scores.reshape(1, 1).copy()
        return
    if len(scores) == 1:
        scores = np.append(0.0, get_log_odds_factor(tree_sum.link) * scores)
    # Later classes are reduced by a few ulps, so that a tie goes to the first class.
    step = min(2.0**-48, TOLERANCE / len(scores))
    converted.init_.class_prior_ = scipy.special.softmax(scores) * (
        1 - step * np.arange(len(scores))
    )


def _convert_member(placeholder: BaseEstimator, member: TreeModel, tree: Tree) -> BaseEstimator:
    """Return a copy of scikit-learn's fitted tree `placeholder`, as `member` with `tree`."""
    converted = copy.copy(placeholder)
    converted.tree_ = convert_tree(tree, placeholder.tree_, is_classifier_model(member))
    _copy_state(member, converted)
    return converted


def _copy_state(model: Model, converted: BaseEstimator) -> None:
    """Copy the parameters and `_SHARED_ATTRIBUTES` of `model` to `converted`."""
    _copy_parameters(model, converted, model.schema_)
    for name in _SHARED_ATTRIBUTES:
        if hasattr(model, name):
            setattr(converted, name, copy.deepcopy(getattr(model, name)))
    if len(classes := get_classes_per_output(model)) > 1:
        # scikit-learn casts the labels of every output to the dtype of the first.
        dtype = decode_labels(np.zeros((1, len(classes)), np.intp), classes).dtype
        converted.classes_ = [labels.astype(dtype) for labels in classes]


def _copy_parameters(model: Model, converted: BaseEstimator, schema: Schema) -> None:
    """Copy the parameters of `model` that `converted` has, in forms that scikit-learn accepts.

    `schema` gives the feature order for a `monotonic_cst` that is a mapping.
    """
    source, target = model.get_params(deep=False), converted.get_params(deep=False)
    del source["categorical_features"]  # `_fit_placeholder` has set it to a mask
    if source["criterion"] == "friedman_mse" or not isinstance(source["criterion"], str):
        del source["criterion"]
    if target["criterion"] == "deprecated":
        del target["criterion"]
    if isinstance(signs := source.get("monotonic_cst"), Mapping):
        source["monotonic_cst"] = [signs.get(name, 0) for name in schema.names or ()]
    for name in source.keys() & target.keys():
        setattr(converted, name, copy.deepcopy(source[name]))
