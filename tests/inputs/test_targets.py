"""Targets, labels and weights."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxcart.inputs.targets import read_labels, read_targets
from jaxcart.inputs.weights import apply_class_weight, read_weights

CONTAINERS = [list, np.array, pd.Series, pd.Categorical, pd.array, pl.Series, pa.array]


@pytest.mark.parametrize("container", [*CONTAINERS, jnp.array, lambda v: np.array(v, object)])
def test_targets_convert_to_float64(container):
    y = read_targets(container([3, 1, 2]), 3)
    assert y.dtype == np.float64
    assert_array_equal(y, [[3], [1], [2]])


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "labels",
    [["b", "a", "b"], [2**60 + 1, 2**60, 2**60 + 1], [True, False, True], [2.0, -1.0, 2.0]],
)
def test_labels_keep_values_and_type(container, labels):
    (classes,), codes = read_labels(container(labels), 3)
    assert classes.tolist() == sorted(set(labels))
    assert type(classes.tolist()[0]) is type(labels[0])
    assert_array_equal(codes, [[1], [0], [1]])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_each_output_has_separate_classes(frame):
    classes, codes = read_labels(frame({"a": ["y", "x", "y"], "b": [7, 8, 9]}), 3)
    assert [labels.tolist() for labels in classes] == [["x", "y"], [7, 8, 9]]
    assert_array_equal(codes, [[1, 0], [0, 1], [1, 2]])


@pytest.mark.parametrize("read", [read_labels, read_targets])
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (None, "y is None"),
        ([1, 2, 3], "X has 2 rows, but y has 3"),
        (np.ones((2, 1, 1)), "y must have shape"),
        (np.ones((2, 0)), "y must have shape"),
        ([[1], [1, 2]], "y is not a rectangular"),
        ([1, np.inf], "infinity"),
        ([1, np.nan], "NaN"),
        ([1, None], "missing"),
        (["a", np.nan], "NaN"),
        (pd.array([1, None]), "missing"),
        (pl.Series([True, None]), "missing"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
    ],
)
def test_invalid_y_raises(read, y, message):
    with pytest.raises(ValueError, match=message):
        read(y, 2)


@pytest.mark.parametrize("dtype", ["i1", ">i4", "i8"])
@pytest.mark.parametrize("values", [[4, 0, 4, 2, 2], [5, 0, 5, 2, 2], [4, -1, 4, 2, 2]])
def test_integer_labels_keep_dtype_and_skip_unused_values(values, dtype):
    (classes,), codes = read_labels(np.array(values, dtype), 5)
    assert (classes.tolist(), classes.dtype.itemsize) == (sorted(set(values)), int(dtype[-1]))
    assert codes.ravel().tolist() == [2, 0, 2, 1, 1]


def test_sparse_y_raises():
    with pytest.raises(TypeError, match="y is sparse"):
        read_labels(sparse.csr_array(np.eye(2)), 2)


@pytest.mark.parametrize(
    "y",
    [
        [0.5, 1],
        np.array([0.5, 1], object),
        pd.Series(["a", 1]),
        [1j, 1],
        np.array([0.5, 1], jnp.bfloat16),
    ],
)
def test_non_discrete_labels_raise(y):
    with pytest.raises(ValueError, match="Unknown label type"):
        read_labels(y, 2)


@pytest.mark.parametrize("y", [["1", "2"], np.array([1, 2], "M8[D]")])
def test_non_numeric_targets_raise(y):
    with pytest.raises(ValueError, match="y must hold numbers"):
        read_targets(y, 2)


@pytest.mark.parametrize("weight", [2, [2, 2], pl.Series([2, 2]), jnp.full(2, 2.0)])
def test_weights_convert_to_float64(weight):
    assert_array_equal(read_weights(weight, 2), np.full(2, 2.0), strict=True)


@pytest.mark.parametrize(
    "weight", [[1], [[1], [1]], [2, -1], [0, 0], [1, np.nan], [1, np.inf], ["1", "1"], [1e308] * 2]
)
def test_invalid_weights_raise(weight):
    with pytest.raises(ValueError, match="sample_weight"):
        read_weights(weight, 2)


def compute_weights(class_weight, y, weight=None):
    return apply_class_weight(class_weight, *read_labels(y, len(y)), read_weights(weight, len(y)))


def test_class_weights_multiply_sample_weights():
    weight = np.array([1.0, 2, 3])
    assert_array_equal(compute_weights({"b": 10}, ["a", "b", "b"], weight), [1, 20, 30])
    assert_array_equal(weight, [1, 2, 3])


def test_class_weights_multiply_over_outputs():
    assert_array_equal(compute_weights([{0: 2}, {1: 5}], [[0, 0], [0, 1], [1, 1]]), [2, 10, 5])


def test_balanced_class_weight_counts_sample_weight():
    assert_allclose(compute_weights("balanced", [0, 0, 1, 2], [1, 2, 5, 0]), [4 / 3, 8 / 3, 4, 0])


def test_class_weight_for_absent_class_is_accepted():
    assert_array_equal(compute_weights({0: 1, 1: 2, 2: 3}, [0, 1]), [1, 2])
    with pytest.warns(UserWarning, match=r"names \['one'\]"):
        assert_array_equal(compute_weights({"one": 2}, [0, 1]), [1, 1])


@pytest.mark.parametrize(
    "class_weight", [{0: -1}, {0: np.nan}, {0: "2"}, {0: 0, 1: 0}, [{0: 1}] * 2, [3]]
)
def test_invalid_class_weight_raises(class_weight):
    with pytest.raises(ValueError, match="class_weight"):
        compute_weights(class_weight, [0, 1])
