"""Custom criteria with no built-in equivalent. `tests/properties` covers those that have one."""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcart import Criterion, DecisionTreeClassifier, DecisionTreeRegressor, fit_trees
from jaxcart.kernels.criteria.snapshot import snapshot_criterion
from jaxcart.testing import audit
from tests.oracle import Oracle, compute_log, compute_mean

GAMMA = Criterion(
    statistics=lambda y, centre: (y / centre, jnp.log(y / centre)),
    impurity=lambda averages, centre: jnp.log(averages[0]) - averages[1],
)
X = np.arange(6.0)[:, None]


def compute_gamma_cost(y, weights):
    log_sum = sum(weight * compute_log(value) for value, weight in zip(y, weights))
    return sum(weights) * compute_log(compute_mean(y, weights)) - log_sum


@pytest.mark.parametrize("seed", range(3))
def test_gamma_deviance_tree_passes_audit(seed):
    rng = np.random.default_rng(seed)
    features, y = rng.integers(0, 9, (30, 3)), 2.0 ** rng.integers(-9, 9, 30)
    Oracle(
        DecisionTreeRegressor(criterion=GAMMA).fit(features, y),
        features,
        y,
        cost=compute_gamma_cost,
    ).audit()


def test_undefined_impurity_raises():
    with pytest.raises(ValueError, match="criterion gave a NaN or infinite impurity"):
        DecisionTreeRegressor(criterion=GAMMA).fit(X, [3, 1, 0, 2, 5, 4])


@pytest.mark.parametrize(
    ("statistics", "message"),
    [(lambda y, centre: y, "statistics must return a tuple"), (lambda y, centre: (y,), "impurity")],
)
def test_wrong_result_shape_names_callback(statistics, message):
    model = DecisionTreeClassifier(
        criterion=Criterion(statistics, lambda probabilities, _: probabilities[0])
    )
    with pytest.raises(TypeError, match=rf"criterion\.{message}"):
        model.fit(X, [0, 1] * 3)


def test_nan_statistic_raises():
    square_root_criterion = Criterion(
        lambda y, centre: (jnp.sqrt(y),), lambda averages, centre: averages[0] ** 2
    )
    with pytest.raises(ValueError, match="criterion"):
        DecisionTreeRegressor(criterion=square_root_criterion).fit([[0], [1], [2]], [4, -1, 9])


def test_negative_impurity_raises_at_any_scale_and_offset():
    wrong_sign = Criterion(lambda y, centre: ((y - centre) ** 2,), lambda means, _: -means[0])
    for y in X[:, 0], X[:, 0] * 1e-60, X[:, 0] + 1e9:
        with pytest.raises(ValueError, match="criterion gave a negative impurity"):
            DecisionTreeRegressor(criterion=wrong_sign).fit(X, y)


def test_negative_leaf_impurity_raises():
    too_low = Criterion(lambda y, _: (y,), lambda means, _: 1 - 1e-6 - (means[0] ** 2).sum())
    with pytest.raises(ValueError, match="criterion gave a negative impurity"):
        DecisionTreeClassifier(criterion=too_low).fit(X, [0, 0, 0, 1, 1, 1])


def test_negative_rounding_error_clipped_to_zero():
    """One term cancels within its statistic, and the other within the impurity."""
    cancelling_criterion = Criterion(
        lambda y, centre: (y, y * y, y * jnp.log(y / centre) - y + centre),
        lambda means, _: means[1] - means[0] ** 2 * (1 + 2**-50) + means[2],
    )
    for y in np.full(6, 0.1), np.repeat([0.1, 0.7], 3), 1e6 + X[:, 0] / 3:
        tree = DecisionTreeRegressor(criterion=cancelling_criterion).fit(X, y).tree_
        assert tree.impurity.min() == 0
        assert tree.n_leaves == len(set(y))


def create_power_criterion(get_power):
    def compute_impurity(averages, centre):
        return jnp.maximum(averages[0] - averages[1] ** get_power(), 0) * centre ** get_power()

    return Criterion(lambda y, centre: ((y / centre) ** get_power(), y / centre), compute_impurity)


@pytest.mark.slow
def test_criterion_with_changed_closure_uses_current_value(compiled):
    features, power = np.arange(100.0)[:, None], np.array(1.1)
    criterion, y = create_power_criterion(lambda: power), np.exp(features[:, 0] / 15)

    def fit_threshold(criterion):
        model = DecisionTreeRegressor(criterion=criterion, max_depth=1)
        audit(model.fit(features, y), features, y)
        return model.tree_.threshold[0]

    assert fit_threshold(criterion) == 73.5
    power[()] = 4.0
    assert fit_threshold(criterion) == 91.5
    compiled.clear()
    assert fit_threshold(create_power_criterion(lambda: np.array(1.1))) == 73.5
    assert compiled == []


def test_snapshots_differ_exactly_when_traces_differ():
    scale = np.ones(3)

    class ScaledGain(Criterion):
        def gain(self, left, right, centre):
            return super().gain(left, right, centre) * scale[0]

    def compute_in_branch(averages, _):
        return jax.lax.cond(averages[0] > 0, lambda: (averages[0] * scale).sum(), lambda: 0.0)

    for criterion in (
        Criterion(GAMMA.statistics, lambda averages, _: jax.nn.relu(averages[0] * scale).sum()),
        Criterion(GAMMA.statistics, compute_in_branch),
        ScaledGain(GAMMA.statistics, GAMMA.impurity),
    ):
        before = snapshot_criterion(criterion, None)
        assert snapshot_criterion(criterion, None) == before
        scale[0] = np.nextafter(scale[0], 2)
        assert snapshot_criterion(criterion, None) != before


COSTS = np.array([1.1, 2.3])


@pytest.mark.parametrize("is_caller_first", [False, True])
@pytest.mark.parametrize("holder", ["closure", "global", "default", "partial", "method", "module"])
def test_criterion_sharing_numpy_array_with_caller_jit_keeps_both_widths(holder, is_caller_first):
    costs = COSTS if holder == "global" else COSTS.copy()
    options, module = {"costs": [costs]}, ModuleType("options")
    module.costs = costs

    def compute_weighted_sum(weights, probabilities, _):
        return (probabilities[0] * weights).sum()

    class CostHolder:
        def __init__(self):
            self.costs = costs

        def compute_impurity(self, probabilities, centre):
            return compute_weighted_sum(self.costs, probabilities, centre)

    impurity = {
        "closure": lambda *args: compute_weighted_sum(options["costs"][0], *args),
        "global": lambda *args: compute_weighted_sum(COSTS, *args),
        "default": lambda probabilities, centre, weights=costs: compute_weighted_sum(
            weights, probabilities, centre
        ),
        "partial": partial(compute_weighted_sum, costs),
        "method": CostHolder().compute_impurity,
        "module": lambda *args: compute_weighted_sum(module.costs, *args),
    }[holder]
    caller = jax.jit(lambda value: value * costs)
    if is_caller_first:
        caller(1.0)
    snapshot = snapshot_criterion(Criterion(lambda y, _: (y,), impurity), [2])
    assert caller(1.0).dtype == jnp.asarray(costs).dtype == np.float32
    with jax.enable_x64(True):
        assert snapshot.impurity((np.ones(2),), np.ones(2)) == 1.1 + 2.3


def test_criterion_closing_over_tracer_raises():
    def fit_with_power(power):
        return fit_trees(X, X[:, 0] + 1, criterion=create_power_criterion(lambda: power))

    with pytest.raises(TypeError, match=r"criterion\.statistics closes over a JAX tracer"):
        jax.jit(fit_with_power)(2.0)
