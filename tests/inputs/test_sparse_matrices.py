"""SciPy sparse matrices as features."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from jaxcart.inputs.features import read_features

DENSE = np.array([[0, 3, 0, 0], [1, 0, 0, 2], [0, 0, 0, 0], [5, 4, 0, 0]])
DTYPES = [bool, np.int8, np.uint16, np.int32, np.uint64, np.float32, np.float64, np.longdouble]


def assert_canonical(matrix, expected):
    assert type(matrix) is sparse.csr_array
    assert sparse.csr_array((matrix.data, matrix.indices, matrix.indptr)).has_canonical_format
    assert_array_equal(matrix.toarray(), expected)


@pytest.mark.parametrize("container", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_any_format_becomes_canonical_csr(layout, container):
    for dtype in DTYPES:
        X = getattr(sparse, f"{layout}_{container}")(DENSE.astype(dtype))
        schema, matrix = read_features(X)
        assert matrix.dtype in (np.float32, np.float64)
        assert_canonical(matrix, DENSE.astype(dtype))
        assert_canonical(schema.encode(X), DENSE.astype(dtype))


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_unsorted_duplicate_entries_are_summed_in_copy(layout, index_dtype):
    values, indices = np.array([1.0, 2, 4, 0]), np.array([1, 0, 1, 0], index_dtype)
    if layout == "coo":
        X = sparse.coo_array((values, (np.array([0, 0, 0, 1], index_dtype), indices)))
    else:
        indptr = np.array([0, 3, 4], index_dtype)
        X = getattr(sparse, f"{layout}_array")((values, indices, indptr))
    expected, original = X.toarray(), pickle.dumps(X)
    assert_canonical(read_features(X)[1], expected)
    assert pickle.dumps(X) == original


def test_canonical_read_only_csr_is_not_copied():
    X = sparse.csr_matrix(DENSE.astype(np.float32))
    for array in X.data, X.indices, X.indptr:
        array.setflags(write=False)
    assert np.shares_memory(read_features(X)[1].data, X.data)


def test_all_missing_columns_match_dense():
    X = np.array([[np.nan, np.nan, 0, np.nan], [np.nan, 0, 0, 1]])
    assert read_features(sparse.csr_array(X))[0].all_missing == (0,)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.longdouble])
def test_values_merged_by_float64_raise_only_within_one_column(dtype):
    if dtype is np.longdouble and np.finfo(dtype).nmant <= 52:
        pytest.skip("long double is float64 on this platform")
    X = np.array([[2**53, 2**53 + 1, 0], [2**53, 0, 2**60], [0, 7, 2**61]], dtype)
    schema, matrix = read_features(sparse.csr_array(X))
    assert_canonical(matrix, X.astype(np.float64))
    X[0, 2] = 2**60 + 1
    with pytest.raises(ValueError, match=r"Column 2 of X holds .* same number in float64"):
        read_features(sparse.csr_array(X))
    assert_canonical(schema.encode(sparse.csr_array(X)), X.astype(np.float64))


@pytest.mark.skipif(np.finfo(np.longdouble).minexp > -2000, reason="long double is float64")
def test_long_double_that_rounds_to_implicit_zero_raises():
    X = np.array([[0], [np.longdouble("1e-400")]])
    with pytest.raises(ValueError, match="same number in float64"):
        read_features(sparse.csr_array(X))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sparse.csr_array(DENSE * 1j), "Complex data not supported"),
        (sparse.coo_array(np.ones(3)), "must be 2D"),
        (sparse.coo_array(np.ones((2, 2, 2))), "must be 2D"),
        (sparse.csr_array((0, 3)), r"0 sample\(s\)"),
    ],
)
def test_invalid_sparse_matrix_raises(X, message):
    with pytest.raises(ValueError, match=message):
        read_features(X)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float32, np.float64])
def test_categorical_features_give_sparse_codes_of_dense_copy(dtype):
    # Column 1 has a category below 0, and column 4 has no zero in fit.
    dense = np.column_stack([DENSE * [1, -1, 1, 1], [1, 2, 2, 7]]).astype(dtype)
    X, categorical = sparse.csr_array(dense), [4, 0, 1, 2]
    original = pickle.dumps(X)
    schema, matrix = read_features(X, categorical)
    expected_schema, expected = read_features(dense, categorical)
    assert vars(schema) == vars(expected_schema)
    assert_canonical(matrix, expected)
    assert pickle.dumps(X) == original
    new_rows = np.array([[0, 0, 0, 0, 0], [5, -3, 1, 0.5, 7], [2, np.nan, 0, np.nan, 1]])
    assert_canonical(schema.encode(sparse.coo_array(new_rows)), schema.encode(new_rows))


def test_categorical_integers_merged_by_float64_stay_distinct():
    X = sparse.csr_array(np.array([[2**53, 0], [2**53 + 1, 0], [0, 1]]))
    assert_canonical(read_features(X, [0])[1], [[1, 0], [2, 0], [0, 1]])
    with pytest.raises(ValueError, match=r"Column 0 of X holds .* same number in float64"):
        read_features(X, [1])


def test_sparse_rows_for_text_feature_raise():
    schema, _ = read_features([["a", 1], ["b", 2]])
    with pytest.raises(ValueError, match="Column 0 of X holds number values, but held text"):
        schema.encode(sparse.csr_array((1, 2)))


def test_huge_shape_raises_only_for_negative_categories():
    shape, features = (10**7, 10**6), np.arange(2000)
    X = sparse.coo_array((np.ones(2000), (features, features)), shape)
    assert read_features(X)[1].nnz == read_features(X, features)[1].nnz == 2000
    with pytest.raises(MemoryError, match="2,000 categorical features of the sparse X"):
        read_features(-X, features)
