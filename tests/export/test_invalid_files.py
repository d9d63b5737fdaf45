"""`load` rejects damaged and inconsistent files.

The files are parsed and rebuilt here as docs/saving.md specifies, without jaxcart's own codecs.
"""

import json
import pickle
import re
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest

from jaxcart import load, save
from tests.export.models import (
    get_fitted_model,
    make_dataset,
    parametrize_estimators,
)


class ModelFile:
    """A saved model whose `version`, `document` and `arrays` can be edited before loading."""

    def __init__(self, model, path):
        save(model, path)
        self.path, self.bytes = path, path.read_bytes()
        _, self.version, n_text, n_arrays = struct.unpack_from("<8sIQQ", self.bytes)
        self.document = json.loads(self.bytes[28 : 28 + n_text])
        self.arrays = bytearray(self.bytes[28 + n_text :][:n_arrays])
        self.estimator = self.document["model"]["estimator"]

    def get_tree_array(self, name):
        """Return a writable view of the array `name` of the tree in `self.estimator`."""
        entry = self.estimator["state"]["tree_"]["tree"][name]["array"]
        return np.ndarray(entry["shape"], entry["dtype"], self.arrays, entry["offset"])

    def load(self, text=None):
        """Write the file with a valid checksum, and load it. `text` replaces the document."""
        text = (text or json.dumps(self.document)).encode()
        prefix = struct.pack("<8sIQQ", b"\x89JAXCART", self.version, len(text), len(self.arrays))
        content = prefix + text + self.arrays
        return self.load_bytes(content + struct.pack("<I", zlib.crc32(content)))

    def load_bytes(self, content):
        self.path.unlink()
        self.path.write_bytes(content)
        return load(self.path)

    def assert_rejected(self, message):
        """Assert that loading raises with the text `message`, in which * matches anything."""
        pattern = ".*".join(map(re.escape, message.split("*")))
        with pytest.raises(ValueError, match=f"is inconsistent.*{pattern}"):
            self.load()


@pytest.fixture
def file(tmp_path):
    return ModelFile(get_fitted_model("DecisionTreeClassifier"), tmp_path / "model.jaxcart")


def test_documented_format_is_readable_and_writable(file):
    threshold = get_fitted_model("DecisionTreeClassifier").tree_.threshold
    np.testing.assert_array_equal(file.get_tree_array("threshold"), threshold)
    np.testing.assert_array_equal(file.load().tree_.threshold, threshold)


def test_truncated_file_raises(file):
    for size in [*range(1, 40), *range(40, len(file.bytes), 97), len(file.bytes) - 1]:
        with pytest.raises(ValueError, match=r"model\.jaxcart is truncated"):
            file.load_bytes(file.bytes[:size])


def test_flipped_bit_or_trailing_byte_raises(file):
    for position in [*range(40), *range(40, len(file.bytes), 31)]:
        content = bytearray(file.bytes)
        content[position] ^= 1 << position % 8
        with pytest.raises(ValueError, match=r"damaged|truncated|newer|not a jaxcart"):
            file.load_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        file.load_bytes(file.bytes + b"\n")


@pytest.mark.parametrize("content", [b"", b"{}", b"PK\3\4" + bytes(99), pickle.dumps([1] * 50)])
def test_other_file_type_raises(file, content):
    with pytest.raises(ValueError, match="is not a jaxcart model" if content else "is empty"):
        file.load_bytes(content)


def test_newer_format_version_raises(file):
    file.version += 1
    message = f"version {file.version}.*up to {file.version - 1}.*Upgrade"
    with pytest.raises(ValueError, match=message):
        file.load()


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("children_left", 0, 0, "children_left[0] must be 1, the next node, *; got 0"),
        ("children_right", 1, 0, "children_right[1] must be greater than *[1]=2; got 0"),
        ("children_right", 0, 999, "children_right[0] must be less than node_count=*; got 999"),
        ("children_right", 0, -1, "children_right[0] must be greater than *; got -1"),
        ("children_right", 0, 2, "children_right[0] must be * after the left subtree; got 2"),
        ("children_right", -1, 3, "children_right[*] must be -1 at a leaf; got 3"),
        ("feature", 0, 5, "feature[0] must be in [0, 5); got 5"),
        ("feature", 0, -1, "feature[0] must be in [0, 5); got -1"),
        ("feature", -1, 0, "feature[*] must be -2 at a leaf; got 0"),
        ("threshold", slice(None), np.nan, "threshold[*] must be a number; got nan"),
        ("threshold", slice(None), 99, "threshold[*] must be in [*neighbours; got 99.0"),
        ("missing_go_to_left", 0, 2, "missing_go_to_left[0] must be 0 or 1; got 2"),
        ("category_offsets", 0, 1, "category_offsets[0] must be 0; got 1"),
        ("category_offsets", 1, 999, "category_offsets[1] must be at most *; got 999"),
        ("category_offsets", -1, 999, "category_offsets[*] must be len(category_codes)=*; got 999"),
        ("category_codes", 0, 5, "category_codes[0] must be in [0, *); got 5"),
        ("category_codes", 0, -1, "category_codes[0] must be in [0, *); got -1"),
        ("category_codes", slice(None), 0, "category_codes[0] must be less than *, 0; got 0"),
        ("n_classes", 0, 2, "value must be * with shape (*, 1, 2); got * with shape (*, 1, 3)"),
        ("n_node_samples", 0, 7, "n_node_samples[0] must be 120, the sum over *; got 7"),
        ("impurity_decrease", 0, np.nan, "impurity_decrease[0] must be non-negative; got nan"),
        ("value", 3, np.inf, "value[3, 0, 0] must be finite; got inf"),
        ("value", 3, 2, "value[3, 0, 0] must be in [0, 1]*; got 2.0"),
        ("value", 3, 0.5, "value.sum(axis=2)[3, 0] must be 1; got 1.5"),
    ],
)
def test_invalid_tree_array_raises_with_field_and_index(file, name, index, value, message):
    file.get_tree_array(name)[index] = value
    file.assert_rejected(f"at model: {message}")


def test_categorical_split_with_threshold_raises(file):
    threshold = file.get_tree_array("threshold")
    node = np.isnan(threshold).argmax()
    threshold[node] = 0
    file.assert_rejected(f"threshold[{node}] must be NaN at a categorical split; got 0.0")


def make_array_tag(shape, dtype="<f8", offset=0):
    return {"array": {"shape": shape, "dtype": dtype, "offset": offset}}


def make_object_array_tag(items):
    return {"array": {"shape": [len(items)], "items": items}}


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("state", "predict", 1, "fitted attribute; got 'predict'"),
        ("state", "__class__", 1, "fitted attribute; got '__class__'"),
        ("state", "n_outputs_", 1, "fitted attribute; got 'n_outputs_'"),
        ("state", "max_features_", "5", "max_features_ must be of type int; got '5'"),
        ("state", "classes_", make_object_array_tag([0, 1]), "classes_ must be *(3,); got *(2,)"),
        ("state", "classes_", make_object_array_tag([0, 2, 1]), "classes_[1] must be less*; got 2"),
        ("state", "classes_", make_array_tag([3], "|O"), "model.classes_: dtype must *; got '|O'"),
        ("state", "classes_", make_array_tag([2**40, 2**40]), "the file's unread bytes; got"),
        ("state", "classes_", make_array_tag([3], offset=-8), "offset must be in [0, *]; got -8"),
        ("state", "classes_", make_array_tag([-1]), "shape must be *; got [-1]"),
        ("state", "schema_", {"schema": -1}, "schema index must be in [0, 1); got -1"),
        ("parameters", "max_depth", -1, "'max_depth' parameter *. Got -1"),
        ("parameters", "colour", 1, "colour"),
        ("parameters", "criterion", {"pickle": ""}, "model.criterion: the tag must *got 'pickle'"),
        ("parameters", "device", {"splitter": {"class": "GridSearchCV"}}, "got 'GridSearchCV'"),
        ("parameters", "random_state", {"random_state": [[1], 700, 0, 0]}, "RandomState's key"),
    ],
)
def test_invalid_document_value_raises_with_field(file, part, name, value, message):
    file.estimator[part][name] = value
    file.assert_rejected(message)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("kinds", {"tuple": ["number"] * 4 + ["blob"]}, "kinds[4] must be one of *; got 'blob'"),
        ("names", {"tuple": ["a"]}, "len(names) must be 5; got 1"),
        ("levels", {"tuple": [None] * 5}, "levels[3] must be a tuple for a text feature; got None"),
        (
            "levels",
            {"tuple": [None] * 3 + [{"tuple": ["b", "a"]}, None]},
            "levels[3][1] must be greater than 'b'; got 'a'",
        ),
        ("zoned", {"tuple": ["a"]}, "zoned[0] must be of type int; got 'a'"),
        ("uses_lenient_reader", "no", "uses_lenient_reader must be of type bool; got 'no'"),
    ],
)
def test_invalid_schema_raises_with_field_and_index(file, name, value, message):
    file.document["schemas"][0][name] = value
    file.assert_rejected(f"at schemas[0]: {message}")


def test_invalid_forest_member_raises_with_member_index(tmp_path):
    file = ModelFile(get_fitted_model("RandomForestRegressor"), tmp_path / "model")
    file.estimator = file.estimator["state"]["estimators_"][2]["estimator"]
    file.get_tree_array("feature")[0] = 7
    file.assert_rejected("at model.estimators_[2]: feature[0] must be in [0, 5); got 7")


def test_cv_model_without_cv_alphas_raises_unless_format_2(tmp_path):
    model = get_fitted_model("DecisionTreeRegressorCV")
    file = ModelFile(model, tmp_path / "model")
    del file.estimator["state"]["cv_alphas_"]
    file.assert_rejected("cv_alphas_ is missing")
    file.version = 2
    np.testing.assert_array_equal(file.load().cv_alphas_, model.ccp_alphas_)


@pytest.mark.parametrize("text", ["[" * 10**5, "null", "{", '{"schemas": [], "model": 1}'], ids=len)
def test_document_without_model_raises(file, text):
    with pytest.raises(ValueError, match="inconsistent"):
        file.load(text)


def iterate_entries(item):
    """Yield every (container, key) pair within the JSON value `item`."""
    for key in list(item) if isinstance(item, dict) else range(len(item)):
        yield item, key
        if isinstance(item[key], dict | list):
            yield from iterate_entries(item[key])


@parametrize_estimators()
def test_random_corruption_raises_or_keeps_predictions(estimator_name, tmp_path):
    model, X = get_fitted_model(estimator_name), make_dataset(True, n_rows=9)[0]
    file, rng = ModelFile(model, tmp_path / "model"), np.random.default_rng(0)
    entries = list(iterate_entries(file.document["model"]))
    for entry_index in rng.permutation(len(entries))[:120]:
        container, key = entries[entry_index]
        if key in ("device", "offset"):  # these may name another device, or other valid numbers
            continue
        original, restored = container[key], None
        container[key] = [None, -1, "x", [], {}, 10**30][rng.integers(6)]
        with suppress(ValueError):
            restored = file.load()
        if restored is not None and key not in ("learning_rate_", "n_jobs"):
            np.testing.assert_array_equal(restored.predict(X), model.predict(X))
        container[key] = original


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("offsets", 0, -1, "offsets[0] must be 0; got -1"),
        ("offsets", 1, 0, "offsets[0] must be less than the next"),
        ("offsets", -1, 10**6, "values must be an array of float64 with shape (1000000,)"),
        ("values", 0, np.nan, "values[0] must be finite"),
        ("values", 0, 1e9, "values[0] must be less than the next in its leaf"),
        ("cdf", 0, -0.1, "cdf[0] must be between 0 and the next in its leaf"),
        ("cdf", 0, np.nan, "cdf[0] must be between 0 and the next in its leaf"),
        ("cdf", -1, 0.999, "cdf[*] must be 1 at the end of a leaf"),
    ],
)
def test_inconsistent_leaf_targets_raise(name, index, value, message, tmp_path):
    model = get_fitted_model("RandomForestRegressor", max_depth=2, store_targets=True)
    file = ModelFile(model, tmp_path / "model.jaxcart")
    state = file.estimator["state"]["estimators_"][1]["estimator"]["state"]
    entry = state["leaf_targets_"]["tuple"][0]["leaf_targets"][name]["array"]
    np.ndarray(entry["shape"], entry["dtype"], file.arrays, entry["offset"])[index] = value
    file.assert_rejected(f"estimators_[1]*leaf_targets_[0].{message}")
