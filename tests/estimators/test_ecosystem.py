"""The trees inside scikit-learn's checks, meta-estimators and inspection tools."""

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn.tree
from joblib.externals.loky import get_reusable_executor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.ensemble import AdaBoostClassifier, AdaBoostRegressor, BaggingClassifier
from sklearn.feature_selection import SelectFromModel
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor

IRIS, SPECIES = load_iris(return_X_y=True, as_frame=True)
TREES = [DecisionTreeClassifier(), DecisionTreeRegressor()]


@parametrize_with_checks(TREES)
def test_tree_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", TREES, ids=str)
def test_tree_passes_column_name_checks(model):
    check_dataframe_column_names_consistency(type(model).__name__, model)


@pytest.mark.parametrize(
    ("ensemble_type", "member"),
    [
        (AdaBoostClassifier, DecisionTreeClassifier(max_depth=1)),
        (AdaBoostRegressor, DecisionTreeRegressor(max_depth=2)),
        (BaggingClassifier, DecisionTreeClassifier()),
    ],
)
def test_tree_fits_inside_scikit_learn_ensemble(ensemble_type, member):
    ensemble = ensemble_type(member, n_estimators=10, random_state=0).fit(IRIS, SPECIES)
    assert len(ensemble.estimators_) > 1
    assert ensemble.score(IRIS, SPECIES) > 0.9


def test_inspection_tools_find_informative_feature():
    width = "petal width (cm)"
    model = DecisionTreeRegressor().fit(IRIS, IRIS[width] > 1.25)
    importances = permutation_importance(model, IRIS, IRIS[width] > 1.25, random_state=0)
    assert_array_equal(importances.importances_mean > 0, IRIS.columns == width)
    dependence = partial_dependence(model, IRIS, [width])
    assert_allclose(dependence.average[0], dependence.grid_values[0] > 1.25)
    assert SelectFromModel(model, prefit=True).get_support().tolist() == [0, 0, 0, 1]


@pytest.mark.slow
def test_parallel_grid_search_matches_serial(monkeypatch):
    for setting in ("jax_compilation_cache_dir", "jax_num_cpu_devices"):
        if value := jax.config.values[setting]:  # the workers then need not compile
            monkeypatch.setenv(setting.upper(), str(value))

    def compute_search_scores(n_jobs):
        pipeline = make_pipeline(StandardScaler(), DecisionTreeClassifier())
        grid = {"decisiontreeclassifier__max_depth": [1, 3]}
        search = GridSearchCV(pipeline, grid, cv=3, n_jobs=n_jobs, error_score="raise")
        return search.fit(IRIS, SPECIES).cv_results_["mean_test_score"]

    serial = compute_search_scores(None)
    assert serial[0] < 0.7 < 0.9 < serial[1]
    try:
        assert_array_equal(compute_search_scores(-1), serial)
    finally:
        get_reusable_executor(reuse=True).shutdown()


def test_metadata_routing_passes_weights_and_omits_check_input():
    with sklearn.config_context(enable_metadata_routing=True):
        model = DecisionTreeClassifier().set_fit_request(sample_weight=True)
        routing = model.get_metadata_routing()
        assert "check_input" not in str(routing)
        make_pipeline(model).fit(IRIS, SPECIES, sample_weight=np.full(150, 2))
    assert model.tree_.weighted_n_node_samples[0] == 300


@pytest.mark.parametrize("is_ordered", [False, True])
def test_sklearn_drawings_of_split_on_categories_raise(is_ordered):
    X = pd.DataFrame({"size": pd.Categorical([10, 20, 30], ordered=is_ordered)})
    model = DecisionTreeRegressor().fit(X, [0, 5, 6])
    with pytest.raises(ValueError, match=r"'size'.*jaxcart\.export_graphviz"):
        sklearn.tree.export_graphviz(model)
    for draw in sklearn.tree.export_text, sklearn.tree.plot_tree:
        with pytest.raises(TypeError, match="decision_tree"):
            draw(model)


def test_sklearn_export_graphviz_draws_numeric_splits_unless_loss_matrix_changes_class():
    X, y = [[0], [0], [0], [1]], [0, 0, 1, 1]
    assert "x[0] <= 0.5" in sklearn.tree.export_graphviz(DecisionTreeClassifier().fit(X, y))
    model = DecisionTreeClassifier(loss_matrix=[[0, 1], [5, 0]]).fit(X, y)
    with pytest.raises(ValueError, match="loss_matrix"):
        sklearn.tree.export_graphviz(model, class_names=True)
