"""The TypeError for a model from another library names that library."""

from functools import partial

import pytest
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import jaxcart
from tests.export.models import make_chain_model


@pytest.mark.parametrize(
    "function",
    [
        jaxcart.export_text,
        jaxcart.export_rules,
        jaxcart.export_graphviz,
        jaxcart.plot_tree,
        jaxcart.plot_cv_curve,
        partial(jaxcart.save, path="unwritten"),
        lambda model: jaxcart.stack_models([model]),
    ],
)
def test_sklearn_model_raises_type_error_naming_library(function):
    with pytest.raises(TypeError, match="got scikit-learn's DecisionTreeRegressor"):
        function(DecisionTreeRegressor().fit([[0], [1]], [0, 1]))
    with pytest.raises(TypeError, match=r"scikit-learn's Pipeline.*model\[-1\]"):
        function(make_pipeline(make_chain_model(1)))
