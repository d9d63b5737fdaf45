"""A classifier's `score`, compared with scikit-learn's `accuracy_score`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score

from jaxcart import DecisionTreeClassifier

X = np.arange(8.0)[:, None]
CODES, TEST_CODES = np.array([0, 0, 1, 1, 0, 1, 1, 1]), np.array([0, 1, 1, 0, 0, 1, 0, 1])
NAMES = np.array(["no", "yes"])


@pytest.mark.parametrize("sample_weight", [None, np.arange(8)])
@pytest.mark.parametrize(
    "to_labels",
    [
        np.asarray,
        list,
        np.float64,
        lambda codes: codes > 0,
        NAMES.take,
        lambda codes: pd.Series(NAMES[codes]),
        lambda codes: pd.Series(NAMES[codes], dtype="category"),
        lambda codes: np.c_[codes, codes[::-1]],
    ],
)
def test_score_equals_accuracy_score(to_labels, sample_weight):
    model, y = DecisionTreeClassifier().fit(X, to_labels(CODES)), to_labels(TEST_CODES)
    score = model.score(X, y, sample_weight)
    assert type(score) is float
    assert score == accuracy_score(y, model.predict(X), sample_weight=sample_weight)


def test_score_of_jax_rows_compares_all_bits_of_labels():
    model, rows = DecisionTreeClassifier().fit(X, CODES), jnp.asarray(X)
    assert (model.score(rows, CODES), model.score(rows, CODES + 2**32)) == (1, 0)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (NAMES[TEST_CODES], "Mix of label input types"),
        (TEST_CODES[:1], "inconsistent numbers of samples"),
        (TEST_CODES + 0.5, "continuous"),
    ],
)
def test_score_rejects_labels_that_cannot_be_compared(y, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeClassifier().fit(X, CODES).score(X, y)
