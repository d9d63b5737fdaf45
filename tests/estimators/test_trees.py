"""The methods, fitted attributes and state handling of the single trees."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import tree as reference
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError

from jaxcart import Criterion, DecisionTreeClassifier, DecisionTreeRegressor, split_impurities
from jaxcart.growth.grower import TreeGrower

IRIS, SPECIES = load_iris(return_X_y=True)
LINE = np.arange(8.0).reshape(-1, 1)
STEP = np.array([0, 0, 0, 0, 0, 1, 1, 1])
parametrize_tree_types = pytest.mark.parametrize(
    "tree_type", [DecisionTreeClassifier, DecisionTreeRegressor]
)


def assert_same_tree(a, b):
    for field in fields(a.tree_):
        assert_array_equal(getattr(a.tree_, field.name), getattr(b.tree_, field.name), field.name)


@parametrize_tree_types
def test_public_api_covers_scikit_learn(tree_type):
    actual, expected = tree_type(), getattr(reference, tree_type.__name__)()
    defaults = {**expected.get_params(), "categorical_features": "from_dtype"}
    assert defaults.items() <= actual.get_params().items()
    actual.fit(IRIS, SPECIES)
    expected.fit(IRIS, SPECIES)
    public = {name for name in dir(expected) if not name.startswith("_")}
    exempt = {"class_weight", "set_predict_request", "set_predict_proba_request"}
    assert {name for name in public if not hasattr(actual, name)} <= exempt


def test_methods_without_tied_splits_match_scikit_learn():
    X = np.random.default_rng(0).random((150, 4), dtype=np.float32)
    y = X @ [4, 2, 1, 0]
    limits = {"max_depth": 3, "min_samples_leaf": 0.05, "min_samples_split": 0.15}
    actual = DecisionTreeRegressor(**limits).fit(X, y, check_input=False)
    expected = reference.DecisionTreeRegressor(**limits).fit(X, y)
    assert_array_equal(actual.apply(X, check_input=False), expected.apply(X))
    assert_array_equal(actual.decision_path(X).toarray(), expected.decision_path(X).toarray())
    assert_allclose(actual.predict(X, check_input=False), expected.predict(X))
    assert_allclose(actual.feature_importances_, expected.feature_importances_)
    assert actual.score(X, y, X[:, 0]) == pytest.approx(expected.score(X, y, X[:, 0]))
    assert (actual.get_depth(), actual.get_n_leaves()) == (
        expected.get_depth(),
        expected.get_n_leaves(),
    )


def test_probabilities_are_weighted_class_fractions():
    X = [[0], [0], [1], [1]]
    model = DecisionTreeClassifier(class_weight={"no": 3}).fit(X, ["yes", "no", "yes", "yes"])
    assert (model.classes_.tolist(), model.n_classes_) == (["no", "yes"], 2)
    assert_allclose(model.predict_proba([[0], [1]]), [[0.75, 0.25], [0, 1]])
    assert_array_equal(model.predict_log_proba([[1]]), [[-np.inf, 0]])
    assert model.predict(X).tolist() == ["no", "no", "yes", "yes"]


@pytest.mark.parametrize("scale", [1, 0.1, 0.7, 1e-9, 1e9 / 3])
def test_class_tie_at_any_weight_scale_predicts_first_class(scale):
    model = DecisionTreeClassifier().fit(np.zeros((3, 1)), [0, 1, 1], np.array([3, 1, 2]) * scale)
    assert model.predict([[0]]) == 0


def test_multi_output_keeps_labels_per_output():
    y = np.array([["a", 1], ["a", 2], ["lengthy", 3]], dtype=object)
    model = DecisionTreeClassifier().fit(LINE[:3], y)
    assert model.predict(LINE[:3]).tolist() == y.tolist()
    assert [probabilities.shape for probabilities in model.predict_proba(LINE)] == [(8, 2), (8, 3)]
    assert (model.n_outputs_, model.n_classes_.tolist()) == (2, [2, 3])


@pytest.mark.parametrize("pruning", [{"ccp_alpha": 0.01}, {"chi2_alpha": 0.001}])
def test_prune_matches_fit_with_pruning(pruning):
    full = DecisionTreeClassifier().fit(IRIS, SPECIES)
    n_leaves = full.get_n_leaves()
    pruned = full.prune(**pruning)
    assert_same_tree(pruned, DecisionTreeClassifier(**pruning).fit(IRIS, SPECIES))
    assert pruned.get_n_leaves() < n_leaves == full.get_n_leaves()


def test_parameters_after_two_prunings_reproduce_tree():
    full = DecisionTreeClassifier().fit(IRIS, SPECIES)
    pruned = full.prune(chi2_alpha=0.01, ccp_alpha=0.02).prune(chi2_alpha=0.5, ccp_alpha=0.001)
    assert (pruned.chi2_alpha, pruned.ccp_alpha) == (0.01, 0.02)
    assert_same_tree(pruned, clone(pruned).fit(IRIS, SPECIES))


def test_pruning_path_ignores_ccp_alpha_and_leaves_estimator_unfitted():
    model = DecisionTreeRegressor(ccp_alpha=99)
    path = model.cost_complexity_pruning_path(LINE[:4], [0, 4, 20, 26])
    assert_allclose(path.ccp_alphas, [0, 2, 4.5, 110.25])
    assert_allclose(path.impurities, [0, 2, 6.5, 116.75])
    assert not hasattr(model, "tree_")


def test_chi_square_attributes_match_reference_values():
    X, y = [[0]] * 8 + [[1]] * 4, [0] * 6 + [1] * 6
    model = DecisionTreeClassifier(chi2_alpha=0.05).fit(X, y)
    assert_allclose(model.chi2_statistics_, [6, np.nan, np.nan])
    assert_allclose(model.chi2_pvalues_[0], 0.0143059, rtol=1e-5)
    assert clone(model).set_params(chi2_bonferroni=True).fit(X, y).get_n_leaves() == 1


@pytest.mark.parametrize("sampling", [{}, {"max_features": 4}, {"max_features": 1}])
def test_random_state_is_consumed_only_by_sampling(sampling):
    state = np.random.RandomState(0)
    DecisionTreeClassifier(random_state=state, **sampling).fit(IRIS, SPECIES)
    is_untouched = state.rand() == np.random.RandomState(0).rand()
    assert is_untouched == (sampling != {"max_features": 1})


def test_seed_determines_sampled_tree():
    def get_root_feature(seed):
        model = DecisionTreeClassifier(max_features=1, random_state=seed).fit(IRIS, SPECIES)
        return model.tree_.feature[0]

    roots = [get_root_feature(seed) for seed in range(8)]
    assert len(set(roots)) > 1
    assert roots == [get_root_feature(seed) for seed in range(8)]


@pytest.mark.parametrize(
    "tree_type",
    [DecisionTreeClassifier, pytest.param(DecisionTreeRegressor, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("x64", [False, True])
def test_jax_input_gives_jax_output_in_default_width(tree_type, x64):
    with jax.enable_x64(x64):
        X = jax.device_put(IRIS, jax.devices()[-1])
        model = tree_type().fit(X, jnp.asarray(SPECIES))
        floats = model.predict_proba(X) if tree_type is DecisionTreeClassifier else model.predict(X)
        assert floats.dtype == jnp.zeros(1).dtype
        for result in (floats, model.predict(X), model.apply(X)):
            assert result.devices() == X.devices()
        assert_array_equal(model.predict(X), SPECIES)
        assert model.score(X, SPECIES) == 1
        assert model.decision_path(X).shape == (150, model.tree_.node_count)
    assert b"jax._src" not in pickle.dumps(model)


@pytest.mark.parametrize("labels", [["a", "b"], [0, 2**40]])
def test_labels_unrepresentable_in_jax_return_in_numpy(labels):
    y = np.array(labels)[STEP]
    predicted = DecisionTreeClassifier().fit(LINE, y).predict(jnp.asarray(LINE))
    assert_array_equal(predicted, y, strict=True)


def test_numpy_input_gives_float64_and_keeps_jax_config():
    settings = dict(jax.config.values)
    y = 1 + STEP * 1e-12
    predicted = DecisionTreeRegressor().fit(1 + LINE * 1e-12, y).predict(1 + LINE * 1e-12)
    assert type(predicted) is np.ndarray
    assert_allclose(predicted, y, rtol=1e-15)
    assert dict(jax.config.values) == settings
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.parametrize("wrap", [lambda device: device, lambda device: [device]])
def test_device_object_survives_clone_and_pickle(wrap):
    device = wrap(jax.devices()[-1])
    model = DecisionTreeClassifier(device=device).fit(IRIS, SPECIES)
    assert clone(model).device == model.prune(ccp_alpha=0.1).device == device
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(IRIS), SPECIES)
    assert model.device is device


def compute_moments(y, centre):
    return y - centre, (y - centre) ** 2


def compute_variance(averages, centre):
    return averages[1] - averages[0] ** 2


@pytest.mark.slow
def test_custom_criterion_survives_clone_and_pickle():
    model = clone(
        DecisionTreeRegressor(criterion=Criterion(compute_moments, compute_variance))
    ).fit(LINE, STEP)
    restored = pickle.loads(pickle.dumps(model))
    assert restored.criterion == Criterion(compute_moments, compute_variance)
    assert_allclose(restored.tree_.impurity, [15 / 64, 0, 0])


def test_concurrent_fits_match_serial_fits():
    def fit(shift):
        return DecisionTreeRegressor().fit(1 + IRIS * 1e-10, np.roll(SPECIES, shift))

    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(fit, range(8)))
    for shift, model in enumerate(models):
        assert_same_tree(model, fit(shift))


def test_fit_accepts_read_only_arrays():
    arrays = IRIS.copy(), SPECIES.copy(), np.linspace(1, 2, 150)
    for array in arrays:
        array.flags.writeable = False
    model = DecisionTreeClassifier(class_weight="balanced").fit(*arrays)
    assert model.score(*arrays) == 1


def test_modifying_predictions_keeps_tree_unchanged():
    model = DecisionTreeClassifier().fit(LINE, STEP)
    model.predict_proba(LINE[:1])[:] = 7
    assert model.tree_.value.max() == 1


@parametrize_tree_types
def test_interrupted_fit_keeps_previous_state(tree_type, monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    for model in (tree_type(), tree_type().fit(LINE, STEP)):
        before = pickle.dumps(model)
        with monkeypatch.context() as patch:
            patch.setattr(TreeGrower, "grow_tree", raise_interrupt)
            with pytest.raises(KeyboardInterrupt):
                model.fit(IRIS, SPECIES)
        assert pickle.dumps(model) == before


@parametrize_tree_types
@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.apply(LINE),
        lambda model: model.decision_path(LINE),
        lambda model: model.get_depth(),
        lambda model: model.get_n_leaves(),
        lambda model: model.prune(ccp_alpha=1),
        lambda model: model.feature_importances_,
    ],
)
def test_method_before_fit_raises(tree_type, use):
    with pytest.raises(NotFittedError):
        use(tree_type())


@pytest.mark.parametrize("verbose", [0, 1])
def test_verbose_shows_progress(verbose, capsys):
    DecisionTreeClassifier(verbose=verbose).fit(IRIS, SPECIES)
    output = capsys.readouterr()
    assert not output.out
    assert ("100%" in output.err and "depth" in output.err) if verbose else not output.err


def test_gini_split_impurities_match_reference_values():
    X = [[1, 5], [2, 5], [3, 5], [4, 7]]
    thresholds, J = split_impurities(X, list("aabb"))
    assert_allclose(thresholds[0], [1.5, 2.5, 3.5])
    assert_allclose(J, [[1 / 3, 0, 1 / 3], [np.inf, np.inf, 1 / 3]], atol=1e-15)


@pytest.mark.slow
def test_weighted_regression_split_impurities_match_reference_values():
    X = [[1, 5], [2, 5], [3, 5], [4, 7]]
    _, J = split_impurities(X, [0, 0, 3, 3], "squared_error", sample_weight=[1, 1, 2, 2])
    assert_allclose(J[0], [1.2, 0, 1.5], atol=1e-15)


def test_split_impurities_with_invalid_input_raises():
    with pytest.raises(ValueError, match="'criterion'"):
        split_impurities(LINE, STEP, "twoing")
