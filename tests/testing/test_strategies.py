"""The public hypothesis strategies."""

import doctest

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from jaxcart.testing import strategies


@pytest.mark.parametrize(
    ("strategy", "is_edge_case"),
    [
        (strategies.tables(), lambda X: ((X != 0) & (abs(X) < np.finfo(float).tiny)).any()),
        (strategies.tables(), lambda X: np.isinf(X).any()),
        (strategies.tables(), lambda X: len(np.unique(X.astype("f2"))) < len(np.unique(X))),
        (strategies.targets(), lambda y: 0 < np.ptp(y) < 1e-12 * abs(y).min()),
        (strategies.targets(), lambda y: (y < 0).any()),
        (strategies.weights(), lambda w: w.min() == 0 and w.max() > 1e50 * w[w > 0].min()),
        (strategies.parameters(), lambda limits: len(limits) > 2),
    ],
)
@np.errstate(over="ignore")
def test_strategies_generate_edge_cases(strategy, is_edge_case):
    find(strategy, is_edge_case, settings=settings(max_examples=200, phases=[Phase.generate]))


@given(strategies.problems(n_classes=3, gaps=True, categories=True, weighted="any"))
def test_problems_have_consistent_fields(problem):
    X, y, weight, parameters = problem
    assert y.shape == weight.shape == (len(X),)
    assert set(y) == {0, 1, 2} and {0, 1} <= set(y[weight > 0])
    assert np.isnan(X).any()
    codes = X[:, parameters["categorical_features"]]
    assert codes.size and set(codes[~np.isnan(codes)]) <= set(range(5))


@given(st.data(), st.integers(1, 6))
def test_strategies_respect_sizes_and_domains(data, n):
    assert data.draw(strategies.tables(n, 3, values=[[4.0]])).tolist() == [[4.0] * 3] * n
    assert data.draw(strategies.targets(n, n_classes=[2, 9])).shape == (n, 2)
    counts = data.draw(strategies.targets(n, outputs=3, non_negative=True))
    assert counts.shape == (n, 3) and counts.min() >= 0 and counts[0].all()
    weight = data.draw(strategies.weights(n, "whole"))
    assert weight.shape == (n,) and weight.any() and not (weight % 1).any()


@given(st.data())
def test_strategies_invalid_arguments_raise(data):
    with pytest.raises(ValueError, match="rows must be at least 1"):
        data.draw(strategies.tables(0))
    with pytest.raises(ValueError, match="kind must be"):
        data.draw(strategies.weights(3, "heavy"))


def test_strategies_module_doctest_passes():
    runner = doctest.DocTestRunner()
    runner.run(doctest.DocTestFinder().find(strategies)[0])
    assert runner.tries and not runner.failures
