"""Trees with many outputs. `tests/properties` covers two outputs."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxcart import Criterion, DecisionTreeClassifier, DecisionTreeRegressor
from jaxcart.testing import audit
from tests.oracle import assert_same_tree

_rng = np.random.default_rng(0)
X = _rng.integers(0, 9, (24, 3)).astype(float)
Y = _rng.integers(0, 2 + np.arange(20) % 3, (24, 20))  # of two, three and four classes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "n_outputs"),
    [
        (DecisionTreeRegressor(), 10),
        pytest.param(DecisionTreeRegressor(criterion="absolute_error"), 20, marks=pytest.mark.slow),
        pytest.param(DecisionTreeClassifier(criterion="entropy"), 20, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_many_outputs_give_exact_tree_on_both_backends(model, n_outputs, data_parallel):
    y = Y[:, :n_outputs]
    tree = model.fit(X, y).tree_
    audit(model, X, y)
    data_parallel()
    assert_same_tree(model.fit(X, y).tree_, tree, rtol=1e-13)


@pytest.mark.slow
def test_custom_criterion_receives_class_count_of_each_output():
    class_count_criterion = Criterion(
        lambda y, centre: (y,), lambda means, _: len(means[0]) * jnp.ones(())
    )
    tree = (
        DecisionTreeClassifier(criterion=class_count_criterion, max_depth=1).fit(X, Y[:, :4]).tree_
    )
    assert tree.impurity[0] == (2 + 3 + 4 + 2) / 4
    np.testing.assert_allclose(tree.value[0], np.eye(4)[Y[:, :4]].mean(axis=0))
