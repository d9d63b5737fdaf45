"""Chi-square tests of splits, and pruning by them."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2_contingency

from jaxcart import DecisionTreeClassifier
from jaxcart.pruning.chi_square import compute_chi_square_tests, prune_chi_square

# One split, with class counts (6, 2) on its left and (0, 4) on its right.
X = np.repeat([0.0, 1], [8, 4])[:, None]
Y = np.repeat([0, 1], [6, 6])
STUMP_P_VALUE = 0.0143059


@pytest.fixture(scope="module")
def stump():
    return DecisionTreeClassifier().fit(X, Y)


@pytest.fixture(scope="module")
def noisy_data():
    rng = np.random.default_rng(0)
    X = rng.random((200, 3))
    return X, (2 * X[:, 0] + rng.random(200)).astype(int), rng.uniform(0.1, 3, 200)


def test_stump_statistics_match_reference_values(stump):
    statistic, dof, p_value = compute_chi_square_tests(stump.tree_)
    assert_allclose(statistic, [6, np.nan, np.nan])
    assert_array_equal(dof, [1, 0, 0])
    assert_allclose(p_value, [STUMP_P_VALUE, np.nan, np.nan], atol=5e-8)
    assert stump.prune(chi2_alpha=0.05).get_n_leaves() == 2
    assert stump.prune(chi2_alpha=p_value[0]).get_n_leaves() == 2
    assert stump.prune(chi2_alpha=0.01).get_n_leaves() == 1


@pytest.mark.parametrize("scale", [1, 1e-9, 1e9])
def test_node_statistics_match_scipy_on_rescaled_counts(noisy_data, scale):
    X, y, weight = noisy_data
    model = DecisionTreeClassifier().fit(X, y, sample_weight=scale * weight)
    tree, node_masks = model.tree_, model.decision_path(X).toarray().T
    tests = np.transpose(compute_chi_square_tests(tree))
    assert {1, 2} <= set(tests[:, 1])
    for node in np.flatnonzero(~tree.is_leaf):
        children = tree.children_left[node], tree.children_right[node]
        counts = np.array([np.bincount(y, weight * node_masks[child]) for child in children])
        counts = counts[:, counts.any(axis=0)] * node_masks[node].sum() / counts.sum()
        expected = chi2_contingency(counts, correction=False)
        assert_allclose(tests[node], [expected.statistic, expected.dof, expected.pvalue])


@pytest.mark.parametrize("bonferroni", [False, True])
@pytest.mark.parametrize("alpha", [0.2, 0.01, 1e-4])
def test_pruning_matches_iterative_collapse(noisy_data, alpha, bonferroni):
    X, y, _ = noisy_data
    tree = DecisionTreeClassifier().fit(X, y).tree_
    while True:
        has_two_leaves = (
            ~tree.is_leaf & tree.is_leaf[tree.children_left] & tree.is_leaf[tree.children_right]
        )
        is_insignificant = has_two_leaves & (
            compute_chi_square_tests(tree, bonferroni).p_value > alpha
        )
        if not is_insignificant.any():
            break
        tree = tree.collapse(is_insignificant)
    fitted = DecisionTreeClassifier(chi2_alpha=alpha, chi2_bonferroni=bonferroni).fit(X, y)
    assert_array_equal(fitted.tree_.threshold, tree.threshold)


def test_insignificant_split_above_significant_splits_is_kept():
    X = np.tile([[0.0, 0], [0, 1], [1, 0], [1, 1]], (10, 1))
    model = DecisionTreeClassifier(chi2_alpha=0.01).fit(X, X[:, 0] != X[:, 1])
    assert model.get_n_leaves() == 4
    assert model.chi2_pvalues_[0] == 1


def test_bonferroni_counts_thresholds_or_subsets(stump):
    def compute_p_value(n_categories, **changes):
        offsets = np.array([0, n_categories, n_categories, n_categories])
        tree = replace(stump.tree_, category_offsets=offsets, **changes)
        return compute_chi_square_tests(tree, bonferroni=True).p_value[0]

    assert_allclose(compute_p_value(0, n_features=2), STUMP_P_VALUE * 2 * (2 * 12 - 3), rtol=1e-5)
    assert_allclose(compute_p_value(3, n_features=2), STUMP_P_VALUE * 2 * (2**3 - 1), rtol=1e-5)
    assert compute_p_value(0, n_features=99) == 1
    # χ² = 6,000 has a p-value near 2^-4,335, which float64 cannot hold.
    rows = 1000 * stump.tree_.n_node_samples
    assert compute_p_value(5000, n_node_samples=rows) == 1
    assert compute_p_value(4000, n_node_samples=rows) < 1e-90


def test_bonferroni_on_noise_prunes_to_root():
    rng = np.random.default_rng(1)
    tree = DecisionTreeClassifier().fit(rng.random((200, 3)), rng.integers(0, 2, 200)).tree_
    assert prune_chi_square(tree, 0.05).n_leaves > tree.n_leaves / 3
    assert prune_chi_square(tree, 0.05, bonferroni=True).n_leaves == 1


def test_multi_output_reports_most_significant_output(stump):
    mixed, pure = np.full((3, 1, 2), 0.5), np.tile([1.0, 0], (3, 1, 1))
    value = np.concatenate([mixed, stump.tree_.value, pure], axis=1)
    tests = compute_chi_square_tests(
        replace(stump.tree_, value=value, n_classes=np.array([2, 2, 1]))
    )
    assert_allclose(np.transpose(tests)[0], [6, 1, 2 * STUMP_P_VALUE], rtol=1e-5)


def test_single_leaf_is_unchanged(stump):
    leaf = stump.prune(chi2_alpha=0).tree_
    assert prune_chi_square(leaf, 0.05, bonferroni=True).node_count == 1
