"""The reader of boosting models: each round's trees, on that round's rows and gradients.

The last digits of the gradients decide which of two nearly tied splits wins. So the trees are
audited on the gradients that the model computes, and those are compared with `ReferenceLoss`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from jaxcart.ensembles.boosting.base import BaseBoosting
from jaxcart.ensembles.boosting.gradient_trees import MAX_L2_FRACTION
from jaxcart.ensembles.boosting.replay import ReplayedIteration, replay_boosting
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.protocols import is_boosting_member
from jaxcart.testing.audit_case import AuditCase, CheckResult, Floats, Indices, ModelChecks
from jaxcart.testing.oracle.losses import LOG_LINK_LOSSES, MAX_SUM_ERROR, ReferenceLoss
from jaxcart.testing.oracle.monotonic import is_ordered, list_ordered_leaves, shrink_to_order
from jaxcart.testing.readers.ensembles import EnsembleChecks
from jaxcart.testing.readers.trees import create_tree_case, read_training_data


def read_boosting(
    model: BaseBoosting, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> Iterator[AuditCase | ModelChecks]:
    """Yield the checks of `model`, which was fitted on the other arguments, then its members."""
    # This also raises if the arguments do not suit the model.
    matrix = read_training_data(model, X, y, sample_weight).X
    if not len(model.estimators_):
        raise ValueError("estimators_ is empty.")
    data, initial_predictions, iterations = replay_boosting(model, X, y, sample_weight)
    data = replace(data, X=matrix)
    weight = np.ones(len(data.y)) if data.weight is None else data.weight
    alpha = model.get_params(deep=False).get("alpha", 0.5)
    class_count = data.n_classes[0] if data.n_classes else None
    loss = ReferenceLoss(model.loss_, alpha, data.y[:, 0], weight, class_count)
    yield _check_parameters(model, data, loss)
    # The (score, row) sum of the rounds so far, and the sum of its terms' magnitudes.
    total = np.array(np.broadcast_to(initial_predictions, (len(model.baseline_), len(weight))))
    magnitude = np.abs(total)
    for round_index, iteration in enumerate(iterations):
        in_bag_weight = weight if iteration.in_bag_weight is None else iteration.in_bag_weight
        errors = np.abs(iteration.raw_predictions - total)
        is_sum = (errors <= MAX_SUM_ERROR * magnitude)[:, weight > 0].all()
        checks = [
            _check_subsample(in_bag_weight, weight, model.subsample),
            CheckResult("gradient", is_sum, "its scores are not the sum of the earlier rounds"),
        ]
        cases = _create_round_cases(round_index, iteration, data, in_bag_weight, loss)
        leaf_indices = [case.compute_leaf_indices() for case in cases]
        values, constrain_values = _stack_node_values(iteration), None
        if monotonic_cst := cases[0].params.monotonic_cst:
            ordered_leaves = list_ordered_leaves(cases[0].nodes, monotonic_cst)
            constrain_values = partial(shrink_to_order, ordered_leaves)
            message = f"its leaf values violate monotonic_cst={list(monotonic_cst)}"
            checks.append(CheckResult("monotonic", is_ordered(ordered_leaves, values[0]), message))
        if loss.name in LOG_LINK_LOSSES:
            checks += _check_tree_weights(iteration, in_bag_weight, leaf_indices[0], loss)
        cases[0] = replace(cases[0], model_checks=[*checks, *cases[0].model_checks])

        learning_rate = iteration.members[0].learning_rate_
        l2_regularization = iteration.members[0].l2_regularization_
        # Up to a rate of 2, a mean cannot raise the squared error, so it is never damped.
        if loss.name != "squared_error" or learning_rate > 2 or l2_regularization or monotonic_cst:
            expected_values, error_bounds = loss.compute_leaf_values(
                iteration.raw_predictions,
                iteration.negative_gradients,
                in_bag_weight,
                leaf_indices,
                learning_rate,
                l2_regularization,
                values,
                constrain_values,
            )
            cases = [
                replace(case, get_leaf_value=partial(_get_leaf_value, expected, bounds))
                for case, expected, bounds in zip(cases, expected_values, error_bounds)
            ]
        is_earlier = bool(model.warm_start) and round_index < len(model.estimators_) - 1
        yield from (replace(case, may_have_other_data=is_earlier) for case in cases)
        steps = np.take_along_axis(values, np.array(leaf_indices), axis=1)
        if not steps.any():
            loss = loss.update_subgradients(
                iteration.raw_predictions[0],
                iteration.negative_gradients[0],
                in_bag_weight,
                leaf_indices[0],
            )
        updates = learning_rate * steps
        total += updates
        magnitude += np.abs(updates)


def _check_parameters(model: BaseBoosting, data: Dataset, loss: ReferenceLoss) -> ModelChecks:
    """Check the number of rounds, the baseline and each member against the model's parameters."""
    parameters = DecisionTreeRegressor().get_params(deep=False) | model.get_params(deep=False)
    # Each value of the model's own criterion names a form of squared error.
    checks = EnsembleChecks(parameters | {"criterion": "squared_error"})
    round_count = len(model.estimators_)
    message = f"n_estimators={model.n_estimators}, but estimators_ has {round_count} rounds"
    checks.results.append(CheckResult("parameters", round_count <= model.n_estimators, message))
    if round_count < model.n_estimators:
        checks.unchecked.append("n_estimators: n_iter_no_change or a monitor may have stopped fit")
    if model.has_validation_set_:
        checks.unchecked.append("validation_score_, best_iteration_: X_val is not kept")
    checks.compare_parameter("loss", model.loss_ == model.loss, "the last fit", model.loss_)

    expected, error_bound = loss.compute_baseline()
    if model.init is not None:
        expected, error_bound = np.zeros_like(expected), 0.0
    is_close = np.allclose(model.baseline_, expected, rtol=1e-15, atol=error_bound)
    message = f"baseline_ is {model.baseline_}, but y and init={model.init!r} give {expected}"
    checks.compare_with_fit(CheckResult("start", is_close, message), "baseline_")
    is_equal = (model.init_ is not None) == hasattr(model.init, "fit")
    checks.compare_parameter("init", is_equal, "the first fit", model.init_)

    for round_index, members in enumerate(model.estimators_):
        for score, member in enumerate(members):
            name = _format_tree_name(round_index, score, len(members))
            if not is_boosting_member(member):
                raise ValueError(f"estimators_ must hold boosted trees; {name} is {member!r}.")
            checks.compare_tree_parameters(member, name, data)
            for parameter in "learning_rate", "l2_regularization":
                actual = getattr(member, f"{parameter}_")
                is_equal = actual == float(parameters[parameter])
                checks.compare_parameter(parameter, is_equal, name, actual)
    return checks.to_model_checks()


def _format_tree_name(round_index: int, score: int, score_count: int) -> str:
    """Return the name of the tree for `score` in the round `round_index`."""
    return f"round {round_index}" + f", class {score}" * (score_count > 1)


def _check_subsample(in_bag_weight: Floats, weight: Floats, subsample: float) -> CheckResult:
    """Check that `in_bag_weight` keeps the `weight` of the fraction `subsample` of the rows."""
    expected_count = max(1, int(subsample * np.count_nonzero(weight)))
    in_bag = in_bag_weight > 0
    return CheckResult(
        "sample",
        in_bag.sum() == expected_count and (in_bag_weight == weight)[in_bag].all(),
        f"subsample={subsample} must select {expected_count} of the training rows, with their "
        f"weights; got {in_bag.sum()} rows",
    )


@np.errstate(all="ignore")
def _check_tree_weights(
    iteration: ReplayedIteration, in_bag_weight: Floats, leaf_indices: Indices, loss: ReferenceLoss
) -> list[CheckResult]:
    """Check the weights of the one tree of `iteration`, whose `loss` has a log link.

    It must grow on weights in proportion to `in_bag_weight` times the hessians, and record the sums
    of `in_bag_weight` itself. `leaf_indices` has each row's leaf.
    """
    assert iteration.tree_weight is not None
    tree, in_bag = iteration.members[0].tree_, in_bag_weight > 0
    factors = iteration.tree_weight / in_bag_weight
    ratios = (factors / loss.compute_hessians(iteration.raw_predictions[0]))[in_bag]
    is_proportional = np.allclose(ratios, ratios[0], rtol=MAX_SUM_ERROR, atol=0)
    actual = tree.weighted_n_node_samples
    leaf_weights = np.bincount(leaf_indices, in_bag_weight, tree.node_count)
    children_weights = actual[tree.children_left] + actual[tree.children_right]
    expected = np.where(tree.is_leaf, leaf_weights, children_weights)
    return [
        CheckResult("gradient", is_proportional, "its rows are not weighted by their hessians"),
        CheckResult(
            "weight",
            np.allclose(actual, expected, rtol=MAX_SUM_ERROR, atol=0),
            "weighted_n_node_samples does not hold the weights of each node's rows",
        ),
    ]


def _create_round_cases(
    round_index: int,
    iteration: ReplayedIteration,
    data: Dataset,
    in_bag_weight: Floats,
    loss: ReferenceLoss,
) -> list[AuditCase]:
    """Return a regression case for each member of `iteration`, with a check of its targets."""
    expected, error_bounds = loss.compute_negative_gradients(iteration.raw_predictions)
    weight = in_bag_weight
    if loss.name in LOG_LINK_LOSSES:  # see `_check_tree_weights`
        assert iteration.tree_weight is not None
        weight = iteration.tree_weight
    cases = []
    for score, (member, targets) in enumerate(zip(iteration.members, iteration.negative_gradients)):
        is_close = (np.abs(targets - expected[score]) <= error_bounds[score])[loss.weight > 0].all()
        check = CheckResult("gradient", is_close, "its targets are not the negative gradient")
        name = _format_tree_name(round_index, score, len(iteration.members))
        sample = replace(data, y=targets[:, None], classes=None, weight=weight)
        case = create_tree_case(member, sample, data.n_nonzero_weight_rows)
        params = replace(case.params, has_value_bounds=False)
        if member.l2_regularization_:
            raw = iteration.raw_predictions[score]
            hessian = loss.compute_total_hessian(raw, targets, in_bag_weight)
            fraction = member.l2_regularization_ / hessian if hessian else MAX_L2_FRACTION
            params = replace(params, l2_fraction=min(fraction, MAX_L2_FRACTION))
        case = replace(case, params=params)
        if weight is not in_bag_weight:
            case = replace(case, nodes=replace(case.nodes, weighted_n_node_samples=None))
        cases.append(replace(case, tree_name=name, model_checks=[check]))
    return cases


def _stack_node_values(iteration: ReplayedIteration) -> Floats:
    """Return the (score, node) values of the trees of `iteration`, padded with zeros."""
    trees = [member.tree_.value[:, 0, 0] for member in iteration.members]
    values = np.zeros((len(trees), max(map(len, trees))))
    for row, tree_values in zip(values, trees):
        row[: len(tree_values)] = tree_values
    return values


def _get_leaf_value(values: Floats, error_bounds: Floats, node_index: int) -> tuple[float, float]:
    """Return the elements of `values` and `error_bounds` at `node_index`."""
    return values[node_index], error_bounds[node_index]
