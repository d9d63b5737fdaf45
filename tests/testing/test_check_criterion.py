"""`check_criterion` accepts valid impurities, and names each property that fails."""

import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcart import Criterion
from jaxcart.kernels.criteria.poisson import POISSON
from jaxcart.testing import check_criterion, strategies
from tests.properties.problems import CUSTOM_GINI, CUSTOM_VARIANCE

GAMMA = Criterion(
    statistics=lambda y, centre: (y / centre, jnp.log(y / centre)),
    impurity=lambda averages, centre: jnp.log(averages[0]) - averages[1],
)
DIGITS = st.integers(0, 9)


def transform_variance(function):
    return Criterion(
        CUSTOM_VARIANCE.statistics, lambda m, c: function(CUSTOM_VARIANCE.impurity(m, c))
    )


def find_failures(*arguments, **keywords):
    with pytest.raises(AssertionError) as error_info:
        check_criterion(*arguments, max_examples=40, **keywords)
    return dict(line.split(": ", 1) for line in str(error_info.value).splitlines())


@pytest.mark.parametrize(
    ("criterion", "domain"),
    [
        (CUSTOM_VARIANCE, {}),
        (CUSTOM_GINI, {"n_classes": 3}),
        (GAMMA, {"targets": st.floats(1e-6, 1e6)}),
        pytest.param(
            POISSON, {"targets": strategies.targets(non_negative=True)}, marks=pytest.mark.slow
        ),
    ],
)
def test_check_criterion_valid_impurity_passes(criterion, domain):
    check_criterion(criterion, max_examples=40, **domain)


def test_check_criterion_outside_domain_reports_nan():
    assert find_failures(GAMMA, DIGITS) == {"finite": "y=[0], weights=[1.0]: the impurity is nan"}


def test_check_criterion_negative_impurity_fails():
    actual = find_failures(transform_variance(jnp.negative), DIGITS)
    assert actual["not negative"] == "y=[0, 1], weights=[1.0, 1.0]: the impurity is -0.25"


def test_check_criterion_nonzero_pure_node_fails():
    actual = find_failures(transform_variance(lambda variance: variance + 1), DIGITS)
    assert actual == {"zero on a pure node": "y=[0], weights=[1.0]: the impurity is 1.0"}


def test_check_criterion_non_concave_impurity_fails():
    assert list(find_failures(transform_variance(jnp.square), DIGITS)) == ["no split raises it"]


@pytest.mark.slow
def test_check_criterion_cancellation_fails_row_order_and_weight_scale():
    uncentred = Criterion(lambda y, centre: (y, y * y), CUSTOM_VARIANCE.impurity)
    check_criterion(uncentred, DIGITS, max_examples=40)
    actual = find_failures(uncentred, DIGITS.map(lambda digit: digit + 1e9))
    assert {"free of row order", "free of the weights' scale"} <= actual.keys()


@settings(max_examples=1)
@given(st.just(3))
def test_check_criterion_inside_property_test_passes(n_classes):
    check_criterion(CUSTOM_GINI, n_classes=n_classes, max_examples=5)


@pytest.mark.parametrize(
    ("error", "message", "criterion", "keywords"),
    [
        (TypeError, "jaxcart.Criterion", "gini", {}),
        (TypeError, "hypothesis strategy", GAMMA, {"targets": [1, 2]}),
        (ValueError, "n_classes", CUSTOM_GINI, {"n_classes": 0}),
        (ValueError, "class codes below 3", CUSTOM_GINI, {"n_classes": 3, "targets": st.just(3)}),
        (ValueError, "finite numbers", GAMMA, {"targets": st.just(float("nan"))}),
        (TypeError, "must return a tuple", Criterion(lambda y, centre: y, max), {}),
    ],
)
def test_check_criterion_invalid_arguments_raise(error, message, criterion, keywords):
    with pytest.raises(error, match=message):
        check_criterion(criterion, **keywords)
