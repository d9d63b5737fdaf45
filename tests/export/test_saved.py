"""Files and pickles of every released format version must load and predict as they did.

Never rewrite a fixture. For a new format version, ``python -m tests.export.test_saved`` adds a
directory.
"""

import copy
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxcart import DecisionTreeRegressorCV, export_text, load, save
from jaxcart.files.model_codec import ESTIMATOR_CLASSES
from jaxcart.migration import FORMAT_VERSION
from jaxcart.testing import audit
from tests.export.models import get_fitted_model, make_chain_model, make_dataset

SAVED = Path(__file__).with_name("saved")
DOSES = [0.1, 0.2, 0.3] * 4
QUANTILES = [0.1, 0.5, 0.9]
ROWS = pd.DataFrame(
    {
        "a": [-1.5, -0.4, 0.1, 0.7, 1.8, np.nan],
        "b": [0.3, np.nan, -1.0, 1.2, 0.0, -0.2],
        "c": [0.0, 1.0, -1.0, 0.5, np.nan, 2.0],
        "town": ["Bonn", "서울", None, "Kiel", "unseen", 'a "b"'],
        "zone": [-5, 700, 10, 20, 3, 20],
    }
)


def compute_results(model):
    """Return the results of `model` on `ROWS`, as the JSON fixtures hold them."""
    numbers = getattr(model, "predict_proba", model.predict)(ROWS)
    exact = {"leaves": model.apply(ROWS).tolist(), "names": model.feature_names_in_.tolist()}
    if hasattr(model, "classes_"):
        exact["labels"] = model.predict(ROWS).tolist()
    return {"exact": exact, "numbers": numbers.tolist()}


def load_fixture(path):
    """Return the model in the file or pickle `path`."""
    return load(path) if path.suffix == ".jaxcart" else pickle.loads(path.read_bytes())


SUFFIXES = ".jaxcart", ".pickle"
PATHS = [
    SAVED / f"v{version}" / f"{estimator_name}{suffix}"
    for version in range(1, FORMAT_VERSION + 1)
    for estimator_name in ESTIMATOR_CLASSES
    for suffix in SUFFIXES
    if version > 1 or not estimator_name.startswith("ExtraTrees")
]


def get_test_id(path):
    return f"{path.parent.name}/{path.name}"


@pytest.mark.parametrize("path", PATHS, ids=get_test_id)
def test_released_file_predicts_saved_results(path, tmp_path):
    model, expected = load_fixture(path), json.loads(path.with_suffix(".json").read_text())
    assert type(model).__name__ == path.stem
    save(model, tmp_path / "again")
    for actual in map(compute_results, [model, load(tmp_path / "again"), copy.deepcopy(model)]):
        assert actual["exact"] == expected["exact"]
        np.testing.assert_allclose(actual["numbers"], expected["numbers"], rtol=1e-13)


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.slow] * ("Extra" in path.stem)) for path in PATHS],
    ids=get_test_id,
)
def test_released_model_has_current_attributes(path):
    model, fresh = load_fixture(path), get_fitted_model(path.stem)
    assert vars(model).keys() == vars(fresh).keys()
    if hasattr(model, "estimators_"):
        model, fresh = (np.array(m.estimators_, object).flat[0] for m in (model, fresh))
        assert vars(model).keys() == vars(fresh).keys()
    assert not model.tree_.threshold.flags.writeable


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_format_2_cv_table_lists_path_alphas_as_scored(suffix, tmp_path):
    model = load_fixture(SAVED / "v2" / f"DecisionTreeRegressorCV{suffix}")
    save(model, tmp_path / "again")
    for restored in model, load(tmp_path / "again"):
        np.testing.assert_array_equal(restored.cv_table()["cv_alpha"], model.ccp_alphas_)
    assert model.fit(*make_dataset(True)).cv_table()["cv_alpha"][-1] == np.inf


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_format_1_boosting_keeps_learning_rate_in_warm_start(suffix):
    model = load_fixture(SAVED / "v1" / f"GradientBoostingRegressor{suffix}")
    before = model.predict(ROWS)
    model.set_params(learning_rate=0.5, n_estimators=5, warm_start=True).fit(*make_dataset(True))
    assert model.learning_rates_.tolist() == [0.1] * 4 + [0.5]
    np.testing.assert_array_equal(list(model.staged_predict(ROWS))[3], before)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_format_1_forest_keeps_column_kinds_samples_and_thresholds(suffix):
    """This forest was fitted with weights, when periods and numbers as text were categories."""
    model, row = load_fixture(SAVED / "v1" / f"Untidy{suffix}"), np.arange(40)
    expected = json.loads((SAVED / "v1" / "Untidy.json").read_text())
    X = pd.DataFrame(
        {
            "month": pd.period_range("2020-01", periods=40, freq="M"),
            "power": (50 + row * 7 % 40).astype(str),
            "latitude": 50.1 + row * 13 % 40 / 1000,
        }
    )
    assert model.schema_.kinds == ("text", "text", "number")
    assert model.predict(X).tolist() == expected["numbers"]
    assert [rows.tolist() for rows in model.estimators_samples_] == expected["samples"]
    for member in model:
        printed = re.findall(r"latitude <= (\S+)", export_text(member, max_depth=None))
        assert (
            list(map(float, printed)) == member.tree_.threshold[member.tree_.feature == 2].tolist()
        )


def test_format_1_audit_passes_unless_boosting_subsamples():
    X, y = make_dataset(True)
    assert audit(load(SAVED / "v1" / "RandomForestRegressor.jaxcart"), X, y).checked["sample"] == 3
    with pytest.raises(ValueError, match=r"0\.1\.0 drew subsample in another way"):
        audit(load(SAVED / "v1" / "GradientBoostingRegressor.jaxcart"), X, y)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["RandomForestRegressor", "GradientBoostingRegressor"])
def test_format_3_sampled_trees_need_rows_for_float32(name, suffix):
    model = load_fixture(SAVED / "v3" / f"{name}{suffix}")
    assert model.to_jax().signature.needs_float64
    assert not model.to_jax(make_dataset(True)[0]).signature.needs_float64


def test_format_1_jax_model_predicts_saved_results():
    function = load_fixture(SAVED / "v1" / "JaxModel.pickle")
    expected = json.loads((SAVED / "v1" / "RandomForestRegressor.json").read_text())
    np.testing.assert_allclose(function(function.encode(ROWS)), expected["numbers"], rtol=1e-5)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_schema_reader_follows_format_version_after_saving_again(version, suffix, tmp_path):
    model = load_fixture(SAVED / f"v{version}" / f"DecisionTreeRegressor{suffix}")
    save(model, tmp_path / "again")
    assert int.from_bytes((tmp_path / "again").read_bytes()[8:12], "little") == FORMAT_VERSION
    for restored in model, load(tmp_path / "again"), pickle.loads(pickle.dumps(model)):
        assert restored.schema_.uses_lenient_reader == (version < 3)
        assert (restored.schema_.all_missing, restored.schema_.level_dtypes) == ((), None)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_format_3_keeps_schema_fields_and_cv_alphas(suffix):
    model = load_fixture(SAVED / "v3" / f"SchemaFields{suffix}")
    schema = model.schema_
    assert (schema.all_missing, schema.zoned) == ((1,), (2,))
    assert schema.level_dtypes == ("float32", None, None)
    assert model.cv_alphas_[-1] == np.inf > model.ccp_alphas_[-1]
    X, y = make_schema_fields_dataset()
    np.testing.assert_array_equal(model.predict(X.assign(dose=DOSES, empty="any text")), y)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_format_4_forest_predicts_saved_quantiles(suffix):
    model = load_fixture(SAVED / "v4" / f"QuantileForest{suffix}")
    expected = json.loads((SAVED / "v4" / "QuantileForest.json").read_text())
    assert model.predict_quantiles(ROWS, QUANTILES).tolist() == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_earlier_forest_reports_missing_targets(version, suffix):
    model = load_fixture(SAVED / f"v{version}" / f"RandomForestRegressor{suffix}")
    assert model.get_params()["store_targets"] is False
    with pytest.raises(ValueError, match="Fit again with store_targets=True"):
        model.predict_quantiles(ROWS, QUANTILES)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_earlier_boosting_has_no_penalty_or_validation_scores(version, suffix):
    model = load_fixture(SAVED / f"v{version}" / f"GradientBoostingClassifier{suffix}")
    assert (model.l2_regularization, model.monotonic_cst, model.class_weight) == (0, None, None)
    assert (model.validation_score_.size, model.best_iteration_) == (0, None)
    assert {member.l2_regularization_ for member in model.estimators_.flat} == {0}


@pytest.mark.parametrize("is_jax_model", [False, True])
def test_pickle_of_newer_format_raises(is_jax_model):
    model = make_chain_model(1).to_jax() if is_jax_model else make_chain_model(1)
    state = model.__getstate__()
    assert state["_format_version"] == FORMAT_VERSION
    with pytest.raises(ValueError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        object.__new__(type(model)).__setstate__(state | {"_format_version": FORMAT_VERSION + 1})


def make_schema_fields_dataset():
    """Return a frame with float32 categories, an all-missing column and a time zone, and its y."""
    X = pd.DataFrame({"dose": pd.Categorical(np.float32(DOSES)), "empty": np.nan})
    X["at"] = pd.Timestamp("2024-01-01", tz="Asia/Seoul")
    return X, np.tile([1.0, 2.0, 4.0], 4)


def write_fixtures():
    """Write the fixtures of the current format version. Raises if its directory exists."""
    (directory := SAVED / f"v{FORMAT_VERSION}").mkdir()
    models = {name: get_fitted_model(name, max_depth=3) for name in ESTIMATOR_CLASSES}
    for name, model in models.items():
        (directory / f"{name}.json").write_text(json.dumps(compute_results(model)) + "\n")
    models["SchemaFields"] = DecisionTreeRegressorCV(cv=2).fit(*make_schema_fields_dataset())
    forest = get_fitted_model("RandomForestRegressor", max_depth=3, store_targets=True)
    models["QuantileForest"], quantiles = forest, forest.predict_quantiles(ROWS, QUANTILES)
    (directory / "QuantileForest.json").write_text(json.dumps(quantiles.tolist()) + "\n")
    for name, model in models.items():
        save(model, directory / f"{name}.jaxcart")
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    write_fixtures()
