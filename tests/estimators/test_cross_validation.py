"""The trees that select `ccp_alpha` by cross-validation."""

import pickle
from itertools import pairwise

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.dummy import DummyRegressor
from sklearn.metrics import check_scoring, log_loss, make_scorer
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
    train_test_split,
)
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxcart import (
    DecisionTreeClassifier,
    DecisionTreeClassifierCV,
    DecisionTreeRegressor,
    DecisionTreeRegressorCV,
)
from jaxcart.estimators import folds
from jaxcart.estimators.cross_validation import choose_step
from jaxcart.growth.grower import TreeGrower
from jaxcart.growth.strategy import override_strategy

rng = np.random.default_rng(0)
X = rng.random((60, 3))
TARGETS = 3 * X[:, 0] + rng.normal(0, 0.7, 60)
LABELS = np.array(["low", "mid", "high"])[np.digitize(TARGETS, [0.6, 2.3])]
WEIGHT = rng.uniform(0.2, 3, 60) * (rng.random(60) > 0.1)
SPLITS = list(KFold(3).split(X))


def assert_scores_match(search, y, weight=None, groups=None):
    """Fit `search`, and compare its scores with a separate fit for each fold and alpha."""
    search.fit(X, y, sample_weight=weight, groups=groups)
    assert len(search.ccp_alphas_) > 3
    model = clone(search.best_estimator_).set_params(random_state=search.random_state)
    scorer = check_scoring(model, search.scoring)
    splits = search.cv if isinstance(search.cv, list) else search.cv.split(X, y, groups)
    test_weight, class_weight = weight, getattr(search, "class_weight", None)
    if class_weight is not None:
        test_weight = np.ones(len(y)) if weight is None else weight
        if class_weight == "balanced":
            class_weight = {label: 1 / test_weight[y == label].sum() for label in set(y)}
        test_weight = test_weight * [class_weight.get(label, 1) for label in y]

    def score_refit(alpha, train, test):
        train_weight = None if weight is None else weight[train]
        fold_test_weight = None if test_weight is None else test_weight[test]
        fitted = clone(model).set_params(ccp_alpha=alpha).fit(X[train], y[train], train_weight)
        return scorer(fitted, X[test], y[test], sample_weight=fold_test_weight)

    expected = [[score_refit(alpha, *split) for alpha in search.cv_alphas_] for split in splits]
    assert_allclose(search.cv_scores_.T, expected, rtol=1e-11, atol=1e-13)


def test_iris_search_matches_reference_values():
    X, y = load_iris(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=42)
    search = DecisionTreeClassifierCV(cv=5).fit(X, y)
    assert round(search.ccp_alpha_, 8) == 0.01339286
    assert search.best_estimator_.tree_.node_count == 7
    assert round(search.score(X_test, y_test), 3) == 0.921
    path = DecisionTreeClassifier().cost_complexity_pruning_path(X, y)
    assert_array_equal(search.ccp_alphas_, path.ccp_alphas)
    alphas = [*map(stats.gmean, pairwise(path.ccp_alphas)), np.inf]
    assert_allclose(search.cv_table()["cv_alpha"], alphas, rtol=1e-13)
    expected = [cross_val_score(DecisionTreeClassifier(ccp_alpha=alpha), X, y) for alpha in alphas]
    assert_allclose(search.cv_scores_, expected, rtol=1e-13)


@pytest.mark.parametrize("scoring", ["r2", "explained_variance"])
@pytest.mark.parametrize("scale", [1, 1e-100, 1e100])
def test_last_step_score_equals_constant_model_score(scoring, scale):
    y = scale * (TARGETS + 9 * (X[:, 1] > 0.5))
    search = DecisionTreeRegressorCV(cv=SPLITS, scoring=scoring).fit(X, y)
    expected = cross_val_score(DummyRegressor(), X, y, cv=SPLITS, scoring=scoring)
    assert_allclose(search.cv_scores_[-1], expected, atol=1e-12)
    assert (search.ccp_alphas_[1:] < search.cv_alphas_[1:]).all()
    assert (search.cv_alphas_[:-1] < search.ccp_alphas_[1:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["best", "1se"])
def test_search_with_one_true_split_keeps_split(rule):
    for seed in range(20):
        generator = np.random.default_rng(seed)
        features = generator.random((200, 3))
        y = (features[:, 1] > 0.5) ^ (generator.random(200) < 0.2)
        assert DecisionTreeClassifierCV(rule=rule).fit(features, y).tree_.feature[0] == 1


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", "neg_log_loss", "f1_macro"])
def test_classifier_scores_match_refits(scoring, weight):
    assert_scores_match(DecisionTreeClassifierCV(cv=SPLITS, scoring=scoring), LABELS, weight)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    "scoring",
    [
        None,
        "neg_mean_squared_error",
        "neg_root_mean_squared_error",
        "neg_mean_absolute_error",
        "explained_variance",
    ],
)
def test_regressor_scores_match_refits(scoring, weight):
    search = DecisionTreeRegressorCV(cv=SPLITS, scoring=scoring, max_depth=4)
    assert_scores_match(search, TARGETS, weight)


@pytest.mark.parametrize(
    "parameters",
    [
        {"class_weight": "balanced"},
        {"class_weight": {"low": 3}, "chi2_alpha": 0.1},
        {"min_samples_leaf": 0.04, "min_samples_split": 0.1},
        {"min_weight_fraction_leaf": 0.03, "min_impurity_decrease": 0.005},
        pytest.param({"max_features": 1, "random_state": 0}, marks=pytest.mark.slow),
        pytest.param(
            {"max_features": 1, "random_state": np.random.RandomState(0)}, marks=pytest.mark.slow
        ),
    ],
    ids=", ".join,
)
def test_parameters_are_resolved_on_each_fold(parameters):
    assert_scores_match(DecisionTreeClassifierCV(cv=SPLITS, **parameters), LABELS, WEIGHT)


@pytest.mark.parametrize(
    ("cv", "groups"),
    [
        (GroupKFold(3), np.arange(60) % 7),
        (TimeSeriesSplit(2), None),
        (ShuffleSplit(2, train_size=30, test_size=9, random_state=0), None),
        ([(rng.integers(0, 60, 60), rng.integers(0, 60, 30))], None),
        ([(X[:, 1] < 0.7, X[:, 1] >= 0.7)], None),
    ],
    ids=["groups", "time", "partial", "repeats", "masks"],
)
def test_splitter_scores_match_refits(cv, groups):
    search = DecisionTreeRegressorCV(cv=cv, min_samples_leaf=3)
    assert_scores_match(search, TARGETS, groups=groups)


@pytest.mark.slow
def test_multi_output_scores_with_constant_output_match_refits():
    y = np.column_stack([TARGETS, np.where(np.arange(60) < 20, 0, X[:, 1] > 0.5)])
    assert_scores_match(DecisionTreeRegressorCV(cv=SPLITS, max_depth=3), y)
    labels = np.column_stack([TARGETS > 1.5, X[:, 1] > 0.5]).astype(int)
    assert_scores_match(DecisionTreeClassifierCV(cv=SPLITS), labels)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
def test_scores_with_class_absent_from_fold_match_refits():
    low, high = (np.flatnonzero(label == LABELS) for label in ("low", "high"))
    splits = [(np.setdiff1d(np.arange(60), test), test) for test in (low, np.append(high[:4], low))]
    splits[0] = (splits[0][0][5:], np.append(splits[0][0][:5], low))
    search = DecisionTreeClassifierCV(cv=splits, class_weight="balanced")
    assert_scores_match(search.set_params(scoring="balanced_accuracy"), LABELS)
    path_scores = search.set_params(scoring="neg_log_loss").fit(X, LABELS).cv_scores_
    scorer = make_scorer(
        log_loss, greater_is_better=False, response_method="predict_proba", labels=search.classes_
    )
    assert_allclose(path_scores, search.set_params(scoring=scorer).fit(X, LABELS).cv_scores_)


@pytest.mark.slow
def test_class_weight_applies_only_to_scorers_with_weights():
    def score_unweighted(model, X, y):
        return np.mean(model.predict(X) == y)

    search = DecisionTreeClassifierCV(cv=SPLITS, class_weight={"low": 5})
    assert_scores_match(search.set_params(scoring="f1_micro"), LABELS)
    weighted = search.cv_scores_
    unweighted = search.set_params(scoring=score_unweighted).fit(X, LABELS).cv_scores_
    assert not np.allclose(weighted, unweighted)
    scorer = make_scorer(lambda y, predicted: np.mean(y == predicted))
    assert_array_equal(search.set_params(scoring=scorer).fit(X, LABELS).cv_scores_, unweighted)


@pytest.mark.slow
def test_class_weight_with_single_class_folds_scales_fold_scores():
    rows, y = X[:24], np.arange(24) % 6 == 0
    search = DecisionTreeClassifierCV(cv=LeaveOneOut(), class_weight="balanced").fit(rows, y)
    for alpha, score in zip(search.cv_alphas_, search.cv_table()["mean_score"], strict=True):
        tree = DecisionTreeClassifier(class_weight="balanced", ccp_alpha=alpha)
        is_correct = cross_val_score(tree, rows, y, cv=LeaveOneOut())
        assert score == pytest.approx((is_correct[y].mean() + is_correct[~y].mean()) / 2)


def test_cv_table_lists_each_subtree():
    search = DecisionTreeRegressorCV(cv=SPLITS).fit(X, TARGETS)
    table, full = search.cv_table(), DecisionTreeRegressor().fit(X, TARGETS)
    sizes = [full.prune(ccp_alpha=alpha).get_n_leaves() for alpha in table["ccp_alpha"]]
    assert table["n_leaves"].tolist() == search.n_leaves_.tolist() == sizes
    assert table["n_leaves"][table["chosen"]] == [search.get_n_leaves()]
    assert table["mean_score"][table["chosen"]] == [search.best_score_]
    assert_allclose(table["standard_error"], stats.sem(search.cv_scores_, axis=1))


@pytest.mark.parametrize(
    ("model", "y"), [(DecisionTreeRegressor(), TARGETS), (DecisionTreeClassifier(), LABELS)]
)
def test_prune_to_max_leaf_nodes_selects_largest_path_subtree(model, y):
    path = model.fit(X, y).cost_complexity_pruning_path(X, y).ccp_alphas
    sizes = {model.prune(ccp_alpha=alpha).get_n_leaves(): alpha for alpha in path}
    for max_leaf_nodes in range(1, max(sizes) + 2):
        pruned, size = (
            model.prune(max_leaf_nodes=max_leaf_nodes),
            max(n for n in sizes if n <= max_leaf_nodes),
        )
        assert (pruned.get_n_leaves(), pruned.ccp_alpha) == (size, sizes[size])
    assert model.prune(max_leaf_nodes=9, ccp_alpha=path[-1]).get_n_leaves() == 1
    with pytest.raises(ValueError, match="max_leaf_nodes"):
        model.prune(max_leaf_nodes=0)


@pytest.mark.slow
def test_scores_are_independent_of_batch_size():
    search = DecisionTreeRegressorCV(cv=5, min_samples_leaf=0.05, n_jobs=2)
    with override_strategy(batch_size=1):
        expected = search.fit(X, TARGETS).cv_scores_
    with override_strategy(batch_size=4) as strategies:
        assert_array_equal(search.fit(X, TARGETS).cv_scores_, expected)
    assert any(strategy.batch_size > 1 for strategy in strategies)


def test_huge_loss_at_one_alpha_keeps_other_scores_exact():
    x, y = np.arange(8.0)[:, None], np.array([0, 0, 0, 1e9, 0, 0, 0, 1])
    search = DecisionTreeRegressorCV(
        cv=[(np.arange(8), np.arange(3))], scoring="neg_mean_squared_error"
    ).fit(x, y)
    predictions = (
        DecisionTreeRegressor(ccp_alpha=alpha).fit(x, y).predict(x[:3])
        for alpha in search.cv_alphas_
    )
    assert_allclose(search.cv_scores_[:, 0], [-np.mean(p**2) for p in predictions], rtol=1e-14)


def test_rule_selects_smallest_tree_within_margin():
    scores = np.array([[0.9, 0.7], [0.7, 0.9 - 1e-15], [0.72, 0.7], [0.69, 0.7], [np.nan, 1]])
    assert choose_step(scores, "best") == 1
    assert choose_step(scores, "1se") == 2  # the standard error is 0.1
    assert choose_step(scores[:4, :1], "1se") == 0
    best, one_se = (DecisionTreeRegressorCV(rule=r).fit(X, TARGETS) for r in ("best", "1se"))
    assert one_se.ccp_alpha_ == one_se.ccp_alphas_[choose_step(best.cv_scores_, "1se")]
    assert best.best_score_ == best.cv_scores_.mean(axis=1).max()


def test_search_predicts_like_tree_fitted_at_chosen_alpha():
    search = pickle.loads(pickle.dumps(DecisionTreeClassifierCV().fit(X, LABELS)))
    tree = DecisionTreeClassifier(ccp_alpha=search.ccp_alpha_).fit(X, LABELS)
    assert search.best_estimator_.get_params() == tree.get_params()
    for method in ("predict", "predict_proba", "predict_log_proba", "apply"):
        assert_array_equal(getattr(search, method)(X), getattr(tree, method)(X))
    assert (search.decision_path(X) != tree.decision_path(X)).nnz == 0
    assert (search.get_depth(), search.get_n_leaves()) == (tree.get_depth(), tree.get_n_leaves())
    assert_array_equal(search.feature_importances_, tree.feature_importances_)


@pytest.mark.parametrize(
    ("search", "tree"),
    [
        (DecisionTreeClassifierCV, DecisionTreeClassifier),
        (DecisionTreeRegressorCV, DecisionTreeRegressor),
    ],
)
def test_search_forwards_every_tree_parameter(search, tree):
    search_parameters = {"cv": None, "scoring": None, "rule": "best"}
    assert search().get_params() | {"ccp_alpha": 0.0} == tree().get_params() | search_parameters
    parameters = {"monotonic_cst": [0, 0, 0], "device": "cpu", "categorical_features": None}
    fitted = search(cv=2, **parameters).fit(X, np.digitize(TARGETS, [1, 2])).best_estimator_
    assert parameters.items() <= fitted.get_params().items()


def test_search_grows_one_tree_per_fold_on_one_grower(monkeypatch):
    growers, grow_tree = [], TreeGrower.grow_tree

    def record_grower(grower, *args, **kwargs):
        growers.append(grower)
        return grow_tree(grower, *args, **kwargs)

    monkeypatch.setattr(TreeGrower, "grow_tree", record_grower)
    monkeypatch.setattr(folds.SubtreeScoring, "__init__", None)  # R² needs no scorer per subtree
    with override_strategy(batch_size=1):
        DecisionTreeRegressorCV(cv=4).fit(X, TARGETS)
    assert len(growers) == 5
    assert len(set(map(id, growers))) == 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: pd.DataFrame(X, columns=list("abc"), index=np.arange(60)[::-1]),
        lambda X: pl.DataFrame(X, schema=list("abc")),
        sparse.coo_array,
        np.ndarray.tolist,
        jnp.asarray,
    ],
    ids=["pandas", "polars", "sparse", "list", "jax"],
)
def test_scorer_receives_original_container_type(convert):
    X_input, actual_types = convert(X), set()

    def record_input_type(model, X, y):
        actual_types.add(sparse.issparse(X) or type(X))
        return model.score(X, y)

    scores = [
        DecisionTreeClassifierCV(cv=3, scoring=scoring).fit(X_input, LABELS).cv_scores_
        for scoring in (record_input_type, None)
    ]
    assert actual_types == {sparse.issparse(X_input) or type(X_input)}
    assert_allclose(*scores)


def test_scores_with_categories_and_missing_values_match_refits():
    frame = pd.DataFrame({"x": np.where(X[:, 1] < 0.2, np.nan, X[:, 1]), "label": LABELS})
    frame.loc[:2, "label"] = "only in the first fold"
    search = DecisionTreeRegressorCV(cv=SPLITS, max_depth=3).fit(frame, TARGETS)
    trees = (DecisionTreeRegressor(max_depth=3, ccp_alpha=a) for a in search.cv_alphas_)
    assert_allclose(search.cv_scores_, [cross_val_score(t, frame, TARGETS, cv=3) for t in trees])


class PicklingBackend(joblib.parallel.ThreadingBackend):
    """A joblib backend that runs a pickled copy of each task, as a cluster would."""

    n_tasks = 0

    def submit(self, func, callback=None):
        self.n_tasks += 1
        pickled = pickle.dumps(func)
        assert b"TreeGrower" not in pickled
        return super().submit(pickle.loads(pickled), callback)


def test_scores_are_independent_of_joblib_backend():
    search = DecisionTreeRegressorCV(cv=SPLITS, n_jobs=1)
    expected = search.fit(X, TARGETS).cv_scores_
    assert_array_equal(search.set_params(n_jobs=2).fit(X, TARGETS).cv_scores_, expected)
    with joblib.parallel_config(backend := PicklingBackend()):
        assert_array_equal(search.fit(X, TARGETS).cv_scores_, expected)
    assert backend.n_tasks == 3


def test_scorer_in_other_process_receives_float64_jax_input():
    search, features = DecisionTreeRegressorCV(cv=SPLITS, scoring="neg_max_error"), 1 + X * 1e-9
    expected = search.fit(features, TARGETS).cv_scores_
    with jax.enable_x64(True):
        features = jnp.asarray(features)
    with joblib.parallel_config(PicklingBackend()):
        assert_array_equal(search.set_params(n_jobs=2).fit(features, TARGETS).cv_scores_, expected)


def test_verbose_prints_fold_count(capsys):
    DecisionTreeRegressorCV(cv=3, verbose=1).fit(X, TARGETS)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("parameters", "weight", "message"),
    [
        ({"rule": "2se"}, None, "'rule'"),
        ({"scoring": "r3"}, None, "'scoring'"),
        ({"scoring": ["r2"]}, None, "'scoring'"),
        ({"cv": 1}, None, "'cv'"),
        ({"cv": "five"}, None, "'cv'"),
        ({"max_depth": 0}, None, "'max_depth' parameter of DecisionTreeRegressorCV"),
        ({"cv": []}, None, "no folds"),
        ({"cv": [([0, 1], [60])]}, None, "invalid test rows"),
        ({"cv": [([], [1])]}, None, "no training rows"),
        ({"cv": GroupKFold(2)}, None, "groups"),
        ({"cv": 3}, np.arange(60) >= 20, "sample_weight is zero for all test rows in fold 0"),
        pytest.param({"cv": LeaveOneOut()}, None, "two test rows", marks=pytest.mark.slow),
    ],
)
def test_invalid_search_raises_and_stays_unfitted(parameters, weight, message):
    search = DecisionTreeRegressorCV(**parameters)
    with pytest.raises(ValueError, match=message):
        search.fit(X, TARGETS, sample_weight=weight)
    assert vars(search).keys() == search.get_params(deep=False).keys()


@pytest.mark.slow
@parametrize_with_checks([DecisionTreeClassifierCV(), DecisionTreeRegressorCV()])
def test_search_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_pruning_path_beyond_float64_raises(scale):
    for method in (
        DecisionTreeRegressorCV().fit,
        DecisionTreeRegressor().cost_complexity_pruning_path,
    ):
        with pytest.raises(ValueError, match="Rescale y"):
            method(X, TARGETS * scale)


@pytest.mark.slow
def test_folds_are_independent_of_label_type():
    search, intervals = DecisionTreeClassifierCV(cv=3), pd.cut(TARGETS, 3)
    expected = search.fit(X, intervals.codes).cv_scores_
    assert_array_equal(search.fit(X, intervals).cv_scores_, expected)
    mixed = pd.DataFrame({"name": LABELS, "is_high": TARGETS > 2})
    expected = search.fit(X, mixed.astype(str)).cv_scores_
    assert_array_equal(search.fit(X, mixed).cv_scores_, expected)
