"""Validation of a schema, and of an estimator's parameters and fitted attributes.

A file may hold any value in any field, so the type of each attribute is checked before it is used.
A violation raises ValueError, naming the field, the expected value and the actual value.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from types import UnionType
from typing import get_args

import numpy as np

from jaxcart.files.field_checks import check_array, check_elements, check_field, raise_field_error
from jaxcart.files.tree_checks import check_leaf_targets, check_tree
from jaxcart.inputs.columns import FeatureKind
from jaxcart.inputs.schema import Schema
from jaxcart.outputs import get_classes_per_output
from jaxcart.protocols import (
    BoostingModel,
    ForestMember,
    ForestModel,
    Model,
    TreeCVModel,
    TreeModel,
    check_parameters,
    get_constraints,
    get_leaf_targets,
    get_member_type,
    is_boosting_model,
    is_classifier_model,
    is_forest_member,
    is_forest_model,
    is_model,
    is_tree_cv_model,
    is_tree_model,
)
from jaxcart.tree.leaf_targets import LeafTargets
from jaxcart.tree.structure import Tree


def check_schema(schema: Schema) -> None:
    """Raise ValueError unless the fields of `schema` are well-formed and agree with each other."""
    kinds, known_kinds = schema.kinds, get_args(FeatureKind)
    _check_tuple("kinds", kinds, str)
    check_field("kinds", kinds, len(kinds) > 0, "non-empty")
    for feature, kind in enumerate(kinds):
        if kind not in known_kinds:
            raise_field_error(f"kinds[{feature}]", kind, f"one of {known_kinds}")
    for name, texts in ("names", schema.names), ("labels", schema.labels):
        if texts is not None:
            _check_tuple(name, texts, str, len(kinds))
    if schema.zoned is not None:
        _check_tuple("zoned", schema.zoned, int)
    _check_tuple("all_missing", schema.all_missing, int)
    _check_attributes(schema, uses_lenient_reader=bool)
    _check_tuple("levels", schema.levels, tuple | None, len(kinds))
    _check_tuple("ordered", schema.ordered, int)
    candidates = {feature for feature, categories in enumerate(schema.levels) if categories}
    is_valid = list(schema.ordered) == sorted(candidates.intersection(schema.ordered))
    check_field("ordered", schema.ordered, is_valid, "ascending indices of features with levels")
    for feature, categories in enumerate(schema.levels):
        name = f"levels[{feature}]"
        if categories is None:
            check_field(name, None, kinds[feature] != "text", "a tuple for a text feature")
            continue
        _check_tuple(name, categories, str | int | float)
        if feature in schema.ordered:
            check_field(name, categories, len(set(categories)) == len(categories), "distinct")
            continue
        sort_keys = [(isinstance(category, str), category) for category in categories]
        for index, (previous, current) in enumerate(pairwise(sort_keys), 1):
            if not previous < current:
                raise_field_error(f"{name}[{index}]", current[1], f"greater than {previous[1]!r}")


def check_estimator(model: Model) -> None:
    """Raise ValueError unless the parameters and any fitted attributes of `model` are valid.

    The estimators that `model` contains must have passed this check already.
    """
    check_parameters(model)
    if not any(name.endswith("_") for name in vars(model)):
        return
    _check_attributes(model, schema_=Schema)
    if is_tree_model(model):
        _check_tree_model(model)
    elif is_tree_cv_model(model):
        _check_tree_cv_model(model)
    elif is_forest_model(model):
        _check_forest(model)
    elif is_boosting_model(model):
        _check_boosting(model)


def _check_tree_model(model: TreeModel) -> None:
    """Check the fitted attributes of a single tree, which may be an ensemble's member."""
    _check_attributes(model, tree_=Tree, max_features_=int)
    is_classifier = is_classifier_model(model)
    check_tree(model.tree_, model.schema_, is_classifier)
    if is_classifier:
        _check_classes(model, model.tree_.n_classes.tolist())
    if is_forest_member(model):
        _check_sampling(model)
    if (outputs := get_leaf_targets(model)) is not None:
        _check_tuple("leaf_targets_", outputs, LeafTargets, model.n_outputs_)
        for output, targets in enumerate(outputs):
            check_leaf_targets(f"leaf_targets_[{output}]", targets, model.tree_)


def _check_tree_cv_model(model: TreeCVModel) -> None:
    """Check the selected tree of `model`, and that its arrays have one entry per alpha."""
    _check_attributes(model, best_estimator_=object, best_index_=int, ccp_alpha_=float)
    _check_attributes(model, ccp_alphas_=np.ndarray, cv_alphas_=np.ndarray, cv_scores_=np.ndarray)
    _check_attributes(model, n_leaves_=np.ndarray | None)
    _check_members(model, {"best_estimator_": model.best_estimator_})
    alphas, index, alpha = model.ccp_alphas_, model.best_index_, model.ccp_alpha_
    check_array("ccp_alphas_", alphas, np.float64, (None,))
    check_array("cv_alphas_", model.cv_alphas_, np.float64, alphas.shape)
    check_array("cv_scores_", model.cv_scores_, np.float64, (len(alphas), None))
    if model.n_leaves_ is not None:
        check_array("n_leaves_", model.n_leaves_, np.intp, alphas.shape)
    check_field("best_index_", index, 0 <= index < len(alphas), f"in [0, {len(alphas)})")
    expected = f"ccp_alphas_[{index}]={alphas[index]}"
    check_field("ccp_alpha_", alpha, alpha == alphas[index], expected)


def _check_forest(model: ForestModel) -> None:
    """Check the members of the forest `model`, its sampling attributes and its classes."""
    _check_attributes(model, estimators_=list)
    members = {f"estimators_[{index}]": member for index, member in enumerate(model.estimators_)}
    _check_members(model, members)
    _check_sampling(model)
    if is_classifier_model(model):
        _check_classes(model, members["estimators_[0]"].tree_.n_classes.tolist())
    classes = get_classes_per_output(model)
    for name, member in members.items():
        for expected, actual in zip(classes, get_classes_per_output(member)):
            if not np.array_equal(actual, expected):
                raise_field_error(f"{name}.classes_", actual.tolist(), f"the forest's, {expected}")


def _check_sampling(model: ForestModel | ForestMember) -> None:
    """Check the attributes from which the bootstrap sample of `model` is redrawn."""
    _check_attributes(model, n_samples_=int, n_draws_=int | None, draw_weight_=np.ndarray | None)
    if model.draw_weight_ is not None:
        check_array("draw_weight_", model.draw_weight_, np.float64, (model.n_samples_,))


def _check_boosting(model: BoostingModel) -> None:
    """Check the loss, the members, the baseline and `init_` of the boosting estimator `model`."""
    _check_attributes(model, estimators_=np.ndarray, baseline_=np.ndarray, train_score_=np.ndarray)
    _check_attributes(model, init_=object, seed_=int, loss_=str)
    _check_attributes(model, validation_score_=np.ndarray, has_validation_set_=bool)
    _check_attributes(model, best_iteration_=int | None)
    constraints, is_classifier = get_constraints(model), is_classifier_model(model)
    constraints["loss"].check("loss_", model.loss_, type(model).__name__)
    n_scores = _check_boosting_classes(model) if is_classifier else 1
    check_array("estimators_", model.estimators_, object, (None, n_scores))
    members = {
        f"estimators_{list(index)}": model.estimators_[index]
        for index in np.ndindex(model.estimators_.shape)
    }
    _check_members(model, members)
    for name, member in members.items():
        for parameter in "learning_rate", "l2_regularization":
            value, constraint = vars(member).get(f"{parameter}_"), constraints[parameter]
            is_valid = isinstance(value, float) and constraint.is_satisfied_by(value)
            check_field(f"{name}.{parameter}_", value, is_valid, constraint.description)
        check_field(f"{name}.n_outputs_", member.n_outputs_, member.n_outputs_ == 1, "1")
    check_array("baseline_", model.baseline_, np.float64, (n_scores,))
    check_elements("baseline_", model.baseline_, np.isfinite(model.baseline_), "finite")
    # Its length is that of the fit, which differs from that of an edited `estimators_`.
    check_array("train_score_", model.train_score_, np.float64, (None,))
    check_array("validation_score_", model.validation_score_, np.float64, (None,))
    if (best := model.best_iteration_) is not None:
        n_entries = len(model.validation_score_)
        check_field("best_iteration_", best, 0 < best < n_entries, f"in [1, {n_entries})")
    if model.init_ is not None:
        _check_init(model)


def _check_boosting_classes(model: BoostingModel) -> int:
    """Check the classes of the boosting classifier `model`, and return its number of scores."""
    _check_attributes(model, classes_=np.ndarray)
    n_classes = get_classes_per_output(model)[0].size
    _check_classes(model, [n_classes])
    check_field("len(classes_)", n_classes, n_classes > 1, "at least 2")
    if model.loss_ == "exponential":
        check_field("len(classes_)", n_classes, n_classes == 2, "2 for loss_='exponential'")
    return n_classes if n_classes > 2 else 1


def _check_init(model: BoostingModel) -> None:
    """Check that `model.init_` is fitted on the same features, and has no other classes."""
    init, n_features = model.init_, model.n_features_in_
    if not (is_model(init) and init.__sklearn_is_fitted__()):
        raise_field_error("init_", init, "None or a fitted jaxcart estimator")
    is_valid = init.n_features_in_ == n_features
    check_field("init_.n_features_in_", init.n_features_in_, is_valid, str(n_features))
    if classes := get_classes_per_output(model):
        check_field("init_", init, is_classifier_model(init), "a classifier")
        for labels in get_classes_per_output(init):
            check_elements("init_.classes_", labels, np.isin(labels, classes[0]), "in classes_")


def _check_members(
    model: TreeCVModel | ForestModel | BoostingModel, members: Mapping[str, TreeModel]
) -> None:
    """Check that `members`, by field name, are fitted trees with the same inputs and outputs."""
    check_field("len(estimators_)", len(members), len(members) > 0, "at least 1")
    member_type, expected_counts = get_member_type(model), None
    for name, member in members.items():
        if type(member) is not member_type or not member.__sklearn_is_fitted__():
            raise_field_error(name, member, f"a fitted {member_type.__name__}")
        is_same_schema = member.schema_ == model.schema_
        check_field(f"{name}.schema_", member.schema_, is_same_schema, "equal to schema_")
        class_counts = member.tree_.n_classes.tolist()
        expected_counts = expected_counts or class_counts
        if class_counts != expected_counts:
            expected = f"{expected_counts}, as in the first member"
            raise_field_error(f"{name}.tree_.n_classes", class_counts, expected)


def _check_classes(model: Model, class_counts: Sequence[int]) -> None:
    """Check that `model.classes_` has `class_counts` labels per output, in ascending order."""
    n_outputs = len(class_counts)
    _check_attributes(model, classes_=np.ndarray if n_outputs == 1 else list)
    classes = get_classes_per_output(model)
    check_field("len(classes_)", len(classes), len(classes) == n_outputs, f"{n_outputs} outputs")
    for output, (labels, count) in enumerate(zip(classes, class_counts)):
        name = "classes_" if n_outputs == 1 else f"classes_[{output}]"
        is_valid = isinstance(labels, np.ndarray) and labels.shape == (count,)
        check_field(name, labels, is_valid, f"an array with shape ({count},)")
        check_elements(name, labels, labels[:-1] < labels[1:], "less than the next label")


def _check_attributes(instance: object, **types: type | UnionType) -> None:
    """Check that `instance` has each attribute that `types` names, with that type."""
    state = vars(instance)
    for name, expected_type in types.items():
        if name not in state:
            raise ValueError(f"{name} is missing")
        if not isinstance(state[name], expected_type):
            raise_field_error(name, state[name], _describe_type(expected_type))


def _check_tuple(
    name: str, actual: object, element_type: type | UnionType, length: int | None = None
) -> None:
    """Check that the field `name` is a tuple of `element_type`, with `length` unless it is None."""
    if not isinstance(actual, tuple):
        raise_field_error(name, actual, "a tuple")
    check_field(f"len({name})", len(actual), length in (None, len(actual)), str(length))
    for index, element in enumerate(actual):
        if not isinstance(element, element_type):
            raise_field_error(f"{name}[{index}]", element, _describe_type(element_type))


def _describe_type(expected_type: type | UnionType) -> str:
    """Return `expected_type` as a phrase such as "of type int or NoneType"."""
    alternatives = [expected_type] if isinstance(expected_type, type) else get_args(expected_type)
    return "of type " + " or ".join(alternative.__name__ for alternative in alternatives)
