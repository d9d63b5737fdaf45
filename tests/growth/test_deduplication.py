"""Merging duplicate rows. `tests/properties` checks the resulting trees against the oracle."""

import numpy as np
import pytest

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor
from jaxcart.growth.features import deduplication
from jaxcart.growth.features.deduplication import (
    MAX_UNIQUE_FRACTION,
    deduplicate_rows,
    has_many_duplicates,
    hash_row_sample,
)
from jaxcart.growth.grower import TreeGrower, TreeSpec
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.strategy import override_strategy
from jaxcart.runtime.devices import resolve_devices
from jaxcart.runtime.settings import use_kernel_settings
from tests.growth.helpers import IS_CPU_ONLY
from tests.oracle import assert_same_tree

N_ROWS = 20_000
DISTINCT_Y = np.arange(float(N_ROWS))[:, None]


def make_dataset(n_rows):
    """Return features and targets with 27 distinct rows."""
    rng = np.random.default_rng(0)
    X = rng.choice([-0.0, 1.5, np.nan], size=(n_rows, 2))
    return X, rng.integers(3, size=n_rows) + (X[:, 0] > 0)


@pytest.mark.parametrize("hash_table_bits", [2, 19])  # with 2, most rows collide
def test_deduplicate_rows_returns_each_row_once_with_count(monkeypatch, hash_table_bits):
    monkeypatch.setattr(deduplication, "CHUNK_ROWS", 7000)
    monkeypatch.setattr(deduplication, "HASH_TABLE_BITS", hash_table_bits)
    X, y = make_dataset(N_ROWS)
    is_used = np.arange(len(y)) % 3 != 0
    unique = deduplicate_rows(np.asfortranarray(X), y[:, None], is_used.astype(float), 1, 2)

    actual = np.nan_to_num(np.c_[unique.X, unique.y, unique.counts], nan=9)
    rows, counts = np.unique(np.nan_to_num(np.c_[X, y][is_used], nan=9), axis=0, return_counts=True)
    assert sorted(actual.tolist()) == np.c_[rows, counts].tolist()


def test_deduplicate_rows_declines_distinct_rows():
    X, _ = make_dataset(N_ROWS)
    assert deduplicate_rows(X, DISTINCT_Y, None, MAX_UNIQUE_FRACTION, 1) is None


def test_duplicate_estimate_uses_features_and_targets():
    X, y = make_dataset(N_ROWS)
    assert has_many_duplicates(hash_row_sample(X), y[:, None])
    assert not has_many_duplicates(hash_row_sample(X), DISTINCT_Y)
    assert not has_many_duplicates(hash_row_sample(np.c_[X, DISTINCT_Y]), y[:, None])


@IS_CPU_ONLY
@pytest.mark.parametrize("estimator_type", [DecisionTreeClassifier, DecisionTreeRegressor])
@pytest.mark.parametrize(
    ("limits", "expected_flags"),
    [
        ({}, [True, False]),  # the second strategy is that of the unique rows
        ({"min_samples_leaf": 27}, [True, False]),
        ({"min_samples_split": 80}, [True, False]),
        ({"min_weight_fraction_leaf": 0.2}, [True, False]),
        ({"max_leaf_nodes": 4}, [True, False]),
        ({"max_leaf_nodes": 4, "min_samples_split": 80}, [False]),
    ],
    ids=str,
)
def test_deduplicated_tree_matches_plain_tree(estimator_type, limits, expected_flags):
    X, y = make_dataset(250)
    expected = estimator_type(**limits).fit(X, y).tree_
    with override_strategy(deduplicate=True) as strategies:
        actual = estimator_type(**limits).fit(X, y).tree_
    assert [strategy.deduplicate for strategy in strategies] == expected_flags
    assert expected.node_count > 3
    assert_same_tree(actual, expected, rtol=1e-12)


@IS_CPU_ONLY
def test_fit_on_many_duplicates_deduplicates_by_default():
    X, y = make_dataset(N_ROWS)
    with override_strategy() as strategies:
        tree = DecisionTreeRegressor().fit(X, y).tree_
    assert [strategy.deduplicate for strategy in strategies] == [True, False]
    assert tree.n_node_samples[0] == N_ROWS


@pytest.mark.slow
@use_kernel_settings()
def test_async_driver_declines_targets_with_many_duplicates(monkeypatch):
    monkeypatch.setattr("jaxcart.growth.strategy.MIN_ROWS_FOR_BOOSTING_DEDUPLICATION", N_ROWS)
    X, y = make_dataset(N_ROWS)
    spec = TreeSpec(DISTINCT_Y, None, Hyperparameters("squared_error", max_depth=2))
    with override_strategy(splitter="histogram"):
        driver = TreeGrower(X, devices=resolve_devices("cpu")).create_async_driver(spec)
    _, leaves = driver.start_tree(*spec._replace(y=DISTINCT_Y)).fetch_tree()
    assert len(np.unique(leaves)) == 4
    assert driver.start_tree(*spec._replace(y=y[:, None].astype(float))) is None
