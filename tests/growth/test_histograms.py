"""The histogram splitter gives the same tree as the presorted splitter."""

from functools import partial
from itertools import product
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcart import DecisionTreeRegressor
from jaxcart.growth import assemble, grower
from jaxcart.growth.drivers import LevelwiseDriver
from jaxcart.growth.features.binning import bin_features, choose_binning
from jaxcart.growth.grower import TreeGrower, TreeSpec
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.strategy import override_strategy
from jaxcart.kernels.primitives.sort_keys import MISSING_LAST_RANK
from jaxcart.kernels.splitters.histogram.best_first import MAX_BEST_FIRST_LEAVES
from jaxcart.kernels.splitters.histogram.bounds import compute_row_statistics, create_gain_bound
from jaxcart.kernels.splitters.histogram.node import BinnedNode
from jaxcart.kernels.splitters.node_search import NodeSearch
from jaxcart.testing.strategies import FEATURE_VALUES
from tests.growth.helpers import IS_CPU_ONLY, assert_same_splits
from tests.properties import problems as kinds
from tests.properties.problems import Problem, ProblemKind, parametrize_kinds, problems

pytestmark = IS_CPU_ONLY

KINDS = [
    kinds.PLAIN_REGRESSION,
    kinds.MULTICLASS,
    ProblemKind("gini", (3,), weights="wide"),
    ProblemKind("squared_error", weights="wide", missing_values=True),
]
DEFAULT_KINDS = KINDS[:2]
BEST_FIRST_KINDS = [kinds.PLAIN_REGRESSION, kinds.SUBSETS, KINDS[2]]  # each needs a compilation
MAX_ROOT_ROWS = 32
# Every node that is too large for the pairwise search keeps its histograms for subtraction.
HISTOGRAMS = {"splitter": "histogram", "driver": "levelwise", "min_subtraction_rows": 0}


def grow_by_histograms(problem, **overrides):
    """Return the tree of `problem` from the histogram splitter, however few rows it has."""
    with override_strategy(**HISTOGRAMS | overrides) as strategies:
        tree = problem.grow_tree()
    assert [strategy.splitter for strategy in strategies] == ["histogram"]
    return tree


@pytest.mark.slow
@parametrize_kinds(*KINDS, kinds.SAMPLED, kinds.SUBSETS, default_kinds=DEFAULT_KINDS)
@given(
    data=st.data(),
    max_bins=st.sampled_from([5, 9, 255]),
    max_pairwise_rows=st.sampled_from([0, 16]),
    max_wide_bins=st.sampled_from([0, 30]),
    n_sub_bin_rows=st.sampled_from([1, 2, 99]),
    max_leaf_nodes=st.none() | st.integers(2, 20),
)
def test_any_binning_matches_sorted_search(
    kind, data, max_bins, max_pairwise_rows, max_wide_bins, n_sub_bin_rows, max_leaf_nodes
):
    problem = data.draw(problems(kind, rows=st.integers(5, 200), features=st.integers(1, 11)))
    if kind in BEST_FIRST_KINDS:
        problem = problem.replace(max_leaf_nodes=max_leaf_nodes)
    actual = grow_by_histograms(
        problem,
        max_bins=max_bins,
        max_pairwise_rows=max_pairwise_rows,
        max_wide_bins=max_wide_bins,
        n_sub_bin_rows=n_sub_bin_rows,
    )
    assert_same_splits(actual, problem.grow_tree())


def test_chain_of_near_ties_selects_first_tied_with_best():
    """Each gain is 0.6 tolerances above the previous, so only the second ties with the third."""
    X = np.array([[*signs, 0] for signs in product([-1.0, 1.0], repeat=3)])
    y = X[:, :3] @ np.sqrt(1 + 1.8e-12 * np.arange(3))
    assert grow_by_histograms(Problem(DecisionTreeRegressor(max_depth=1), X, y)).feature[0] == 1


@pytest.mark.parametrize("n_sub_bin_rows", [1, 4, 99])
@pytest.mark.parametrize("seed", range(8))
def test_splits_inside_bins_match_sorted_search(seed, n_sub_bin_rows):
    """With heavy-tailed noise the best splits lie inside bins, often in those at the ends."""
    rng = np.random.default_rng(seed)
    y = 1e9 * (seed % 2) + rng.standard_cauchy(250)
    problem = Problem(DecisionTreeRegressor(), rng.normal(size=(250, 9)), y)
    actual = grow_by_histograms(problem, max_bins=4 << seed // 2, n_sub_bin_rows=n_sub_bin_rows)
    assert_same_splits(actual, problem.grow_tree())


@partial(jax.jit, static_argnums=0)
def compute_root_bounds(config, state, features, n_rows):
    """Treat each range of the first `n_rows` rows as a bin, and evaluate the kernels' bounds on it.

    Returns `n_rows` and the gain of the split at each position. Then, for each pair of positions:
    the upper bound on the gain between them, and the lowest tested gain that the quick test says
    they cannot reach. With fewer rows than the root, the sums use an ancestor's fixed-point scale.
    """

    def evaluate_segment(segment):
        search = NodeSearch.create(config, state, features, segment)
        node, rows = BinnedNode(search, search.frontier_node.cost), jnp.arange(MAX_ROOT_ROWS)
        row_statistics = jax.vmap(partial(compute_row_statistics, node))(rows)
        left_sums = tuple(
            jnp.append(0, jnp.where(rows < segment.size, terms, 0).cumsum())
            for terms in row_statistics
        )
        total = tuple(sums[-1] for sums in left_sums)
        node = node.replace_total(total)
        bound = create_gain_bound(node, total)

        def compute_gain(left):
            return node.compute_candidate(left).gain

        def bound_range(before, after):
            boundary_gain = jnp.nanmax(jnp.array([0, compute_gain(before), compute_gain(after)]))
            min_gains = boundary_gain + search.frontier_node.cost * 2.0 ** -jnp.arange(12)
            is_excluded = jax.vmap(
                lambda min_gain: bound.is_within_headroom(
                    bound.compute_headroom(boundary_gain, min_gain), before, after
                )
            )(min_gains)
            excluded_gain = jnp.where(is_excluded, min_gains, np.inf).min()
            return bound.compute_max_gain(before, after), excluded_gain

        bounds = jax.vmap(jax.vmap(bound_range, (None, 0)), (0, None))(left_sums, left_sums)
        return segment.size, jax.vmap(compute_gain)(left_sums), *bounds

    return config.backend.run_on_range(n_rows, MAX_ROOT_ROWS, evaluate_segment)


@parametrize_kinds(*KINDS, default_kinds=DEFAULT_KINDS)
def test_gain_bound_covers_every_split_in_bin(kind):
    results = []

    class RootRecorder(LevelwiseDriver):
        def add_levels(self, n_levels, min_decrease):
            super().add_levels(1, min_decrease)
            if self.counts.depth == 1 and self.counts.n_frontier_nodes:
                arguments = self.config, self.state, self.blocks[0].features
                size = int(self.state.frontier.size[0])
                for n_rows in [size] if kind.n_classes else [size, size // 2 + 1]:
                    results.append(
                        jax.device_get(compute_root_bounds(*arguments, np.int64(n_rows)))
                    )

    @given(problems(kind, limits=st.just({}), rows=st.integers(5, MAX_ROOT_ROWS)))
    def record_roots(problem):
        with patch.object(grower, "LevelwiseDriver", RootRecorder):
            grow_by_histograms(problem.replace(max_depth=1))

    record_roots()
    n_excluded = n_bounded = 0
    for n_rows, gains, upper_bounds, excluded_gains in results:
        for start in range(n_rows - 1):
            best_gains = np.maximum.accumulate(gains[start + 1 : n_rows])
            stops = slice(start + 2, n_rows + 1)
            assert not (upper_bounds[start, stops] < best_gains).any()
            assert (excluded_gains[start, stops] > best_gains).all()
            n_bounded += np.isfinite(upper_bounds[start, stops]).sum()
            n_excluded += np.isfinite(excluded_gains[start, stops]).sum()
    assert min(n_bounded, n_excluded) > 100


def compute_bins(X, max_wide_bins=0):
    """Return the `BinnedFeatures` of `X`, and each feature's unpacked codes."""
    config = choose_binning(2, len(X))._replace(is_row_major=False, max_wide_bins=max_wide_bins)
    bins = bin_features(X, None, config, X.size, 1)
    words = bins.codes[: len(bins.codes) // len(X) * len(X)].reshape(-1, len(X))
    positions = zip(bins.byte_offset[: X.shape[1]].tolist(), bins.code_mask.tolist())
    return bins, [words[byte // 8] >> byte % 8 * 8 & mask for byte, mask in positions]


@given(
    seed=st.integers(0, 2**32),
    values=st.sampled_from([*FEATURE_VALUES, np.arange(-300.0, 300), np.arange(999) / 7]),
    missing_fraction=st.sampled_from([0, 0.2, 1]),
    concentration=st.sampled_from([0.02, 9]),
    max_wide_bins=st.sampled_from([255, 700]),
)
def test_bins_follow_value_order(seed, values, missing_fraction, concentration, max_wide_bins):
    rng = np.random.default_rng(seed)
    column = rng.choice(values, 2000, p=rng.dirichlet([concentration] * len(values)))
    column[rng.random(2000) < missing_fraction] = np.nan
    (bins, (codes,)), order = compute_bins(column[:, None], max_wide_bins), np.argsort(column)
    max_ranks, is_multi_valued = np.divmod(bins.max_ranks[codes], 2)
    ranks = np.where(is_multi_valued.any(), bins.ranks[:2000], max_ranks).astype(int)
    dense_ranks = np.unique(column, return_inverse=True)[1]

    assert codes.max() - bins.first_code[0] < bins.n_bins[0] <= max_wide_bins + 1
    assert is_multi_valued.any() == (len(np.unique(column[column == column])) > max_wide_bins)
    assert (np.diff(codes[order]) >= 0).all()
    assert np.array_equal(np.unique(ranks, return_inverse=True)[1], dense_ranks)
    assert (
        ranks[column == column] <= dense_ranks[column == column] + 1
    ).all()  # for equal sub-bins
    assert np.array_equal(max_ranks == MISSING_LAST_RANK, np.isnan(column))
    for code in np.unique(codes):
        is_in_bin = codes == code
        assert (max_ranks[is_in_bin] == ranks[is_in_bin].max()).all()
        assert (is_multi_valued[is_in_bin] == (np.ptp(dense_ranks[is_in_bin]) > 0)).all()


@pytest.mark.parametrize("outlier", [1.5, 1e6, np.nan])
def test_single_outlier_among_integers_gets_separate_bin(outlier):
    column = np.ones((2000, 1))
    column[1] = outlier
    assert np.flatnonzero(compute_bins(column)[1][0]).tolist() == [1]


def test_wide_features_beyond_capacity_get_8bit_codes():
    X = np.random.default_rng(0).permuted(np.tile(np.arange(1500.0) / 8, (7, 2)), axis=1).T
    bins, codes = compute_bins(X, 2048)
    assert (bins.sizes.n_16bit_features, bins.sizes.n_8bit_features) == (5, 2)
    assert len(np.unique(codes[:5])) == 5 * 1500
    assert all(len(np.unique(feature_codes)) < 256 for feature_codes in codes[5:])
    for feature_codes, values in zip(codes, X.T):
        assert (np.diff(feature_codes[np.argsort(values)]) >= 0).all()


@pytest.mark.parametrize("step", [30.0, 1e3, 1e4])
def test_near_ties_below_ancestor_resolution_match_sorted_search(step):
    """Below a large step in y, the second of two gains leads by about the tie tolerance."""
    X = np.array([*product([-1.0, 1.0], repeat=3)] * 12)
    selected_features = set()
    for difference in np.linspace(0, 3e-12, 13):
        y = np.where(X[:, 0] > 0, step, X[:, 1] + X[:, 2] * (1 + difference))
        problem = Problem(DecisionTreeRegressor(max_depth=2), X, y)
        tree = grow_by_histograms(problem)
        assert_same_splits(tree, problem.grow_tree())
        selected_features.add(tree.feature[1])
    assert selected_features == {1, 2}


@pytest.mark.slow
def test_category_order_below_ancestor_resolution_follows_own_scale():
    """Below a step in y, the root's scale cannot tell the means of categories 0 and 1 apart.

    Category 0 is so light that the gains tie wherever it goes, so the order decides its side.
    """
    X = np.array([*product([0.0, 1.0], [0.0, 1.0, 2.0])] * 12)
    model = DecisionTreeRegressor(max_depth=2, categorical_features=[1])
    weight = np.where(X[:, 1] == 0, 2.0**-42, 1)
    for mean, expected in (5e-14, [False, True, False]), (-5e-14, [True, True, False]):
        y = np.where(X[:, 0] > 0, 30, np.array([mean, 0, 1])[X[:, 1].astype(int)])
        assert grow_by_histograms(Problem(model, X, y, weight)).category_left.tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("step", [0.0, 1e4])
@pytest.mark.parametrize("difference", [0, 1e-13, 1e-11, 1e-9])
def test_best_first_near_ties_match_sorted_search(step, difference):
    """Four nodes' decreases tie or nearly tie, by less than the error of their upper bounds."""
    X = np.array([*product([0.0, 1.0], repeat=4)] * 12)
    group = 2 * X[:, 1] + X[:, 2]
    y = np.where(X[:, 0] > 0, step, 10 * group + X[:, 3] * (1 + difference * group))
    for max_leaves in range(2, 11):
        problem = Problem(DecisionTreeRegressor(max_leaf_nodes=max_leaves), X, y)
        assert_same_splits(grow_by_histograms(problem), problem.grow_tree())


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"max_depth": 4}, {"min_impurity_decrease": 0.03}], ids=str)
def test_best_first_creates_only_kept_nodes(limits):
    rng = np.random.default_rng(0)
    model = DecisionTreeRegressor(max_leaf_nodes=12, **limits)
    problem = Problem(model, rng.normal(size=(250, 5)), rng.normal(size=250))
    with patch.object(assemble, "extract_subtree", wraps=assemble.extract_subtree) as extract:
        tree = grow_by_histograms(problem, max_bins=9)
    assert len(extract.call_args.args[0].split.n_left) == tree.node_count
    assert_same_splits(tree, problem.grow_tree())


@pytest.mark.slow
def test_best_first_at_max_leaf_count_matches_sorted_search_one_level_per_call(monkeypatch):
    rng = np.random.default_rng(0)
    model = DecisionTreeRegressor(max_leaf_nodes=MAX_BEST_FIRST_LEAVES)
    problem = Problem(model, rng.integers(30, size=(3000, 3)), rng.integers(4, size=3000))
    with override_strategy(splitter="presorted"):
        expected = problem.grow_tree()
    monkeypatch.setattr("jaxcart.growth.strategy.MAX_CPU_CALL_ELEMENTS", 1)
    assert expected.n_leaves == MAX_BEST_FIRST_LEAVES
    assert_same_splits(grow_by_histograms(problem), expected)


def grow_by_divided_search(problem, n_threads, **overrides):
    """Return the tree of `problem` from a histogram search that `n_threads` divide by features."""
    with (
        override_strategy(n_feature_blocks=n_threads),
        override_strategy(**HISTOGRAMS | overrides) as strategies,
    ):
        tree = problem.grow_tree()
    assert [(item.splitter, item.n_feature_blocks) for item in strategies] == [
        ("histogram", n_threads)
    ]
    return tree


@pytest.mark.slow
@given(
    data=st.data(),
    n_threads=st.integers(2, 3),
    max_bins=st.sampled_from([9, 255]),
    max_depth=st.integers(1, 7),
)
def test_divided_search_matches_sorted_search(data, n_threads, max_bins, max_depth):
    shape = {"rows": st.integers(5, 200), "features": st.integers(17, 26)}
    problem = data.draw(problems(kinds.SUBSETS, **shape))
    problem = problem.replace(max_depth=max_depth, max_leaf_nodes=None)
    actual = grow_by_divided_search(problem, n_threads, max_bins=max_bins)
    assert_same_splits(actual, problem.grow_tree())


@pytest.mark.slow
@pytest.mark.parametrize("step", [0.0, 30.0, 1e4])
def test_divided_search_near_ties_between_threads_match_sorted_search(step):
    """Features 1 and 8 belong to different threads, and their gains differ by about a tolerance."""
    X = np.zeros((96, 9))
    X[:, [0, 1, 8]] = [*product([-1.0, 1.0], repeat=3)] * 12
    selected_features = set()
    for difference in [*np.linspace(0, 3e-12, 7), 1e-9]:
        y = np.where(X[:, 0] > 0, step + 9, X[:, 1] + X[:, 8] * (1 + difference))
        problem = Problem(DecisionTreeRegressor(max_depth=3), X, y)
        tree = grow_by_divided_search(problem, 2)
        assert_same_splits(tree, problem.grow_tree())
        selected_features.add(tree.feature[1])
    assert selected_features == {1, 8}


@pytest.mark.slow
def test_divided_search_of_mixed_code_widths_matches_sorted_search():
    """The threads' ranges of 8-bit and of 16-bit features start in the middle of a word."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 27))
    X[:, ::3], X[:, 1::7] = (100 * X[:, ::3]).round(), X[:, 1::7].round()
    problem = Problem(DecisionTreeRegressor(max_depth=7), X, np.sin(X).sum(1))
    with override_strategy(splitter="presorted"):
        expected = problem.grow_tree()
    assert_same_splits(grow_by_divided_search(problem, 4, max_wide_bins=700), expected)


@pytest.mark.slow
def test_batch_roots_not_treated_as_siblings():
    rng, params = np.random.default_rng(0), Hyperparameters("squared_error")
    tree_grower = TreeGrower(rng.integers(9, size=(30, 3)).astype(float), devices=jax.devices()[:1])
    specs = [TreeSpec(rng.normal(size=(30, 1)), None, params) for _ in range(9)]
    with override_strategy(**HISTOGRAMS, max_pairwise_rows=0) as strategies:
        trees = tree_grower.grow_trees(specs)
    assert [(item.splitter, item.batch_size) for item in strategies] == [("histogram", 9)]
    for tree, spec in zip(trees, specs):
        assert_same_splits(tree, *tree_grower.grow_trees([spec]))


@pytest.mark.slow
def test_large_matrix_in_single_call_matches_sorted_search():
    """Nodes of thousands of rows are summed in vector chunks, and a row has two words of codes."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(17_000, 14))
    X[:, 1], X[:, 9], X[:, 10] = X[:, 1].round(1), (300 * X[:, 9]).round(), X[:, 10] > 0
    y = X[:, 0] * X[:, 1] + X[:, 9] / 300 + X[:, 10] + rng.normal(size=len(X))
    model = DecisionTreeRegressor(max_depth=7, n_jobs=1)
    problem = Problem(model, X, y, rng.uniform(0.5, 2, len(X)))
    with override_strategy(splitter="histogram") as strategies:
        actual = problem.grow_tree()
    assert [(item.splitter, item.driver) for item in strategies] == [("histogram", "single_call")]
    with override_strategy(splitter="presorted"):
        assert_same_splits(actual, problem.grow_tree())
