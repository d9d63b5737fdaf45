"""Every growth strategy gives a tree that the exact oracle accepts, and all give the same tree."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcart.growth.strategy import override_strategy
from tests.growth.helpers import IS_CPU_ONLY, assert_same_splits
from tests.oracle import assert_same_tree
from tests.properties import problems as kinds
from tests.properties.problems import ProblemKind, problems

ROW_COUNTS, FEATURE_COUNTS = st.integers(5, 60), st.integers(2, 5)
LEAF_LIMITS = st.none() | st.integers(2, 9)

# For each strategy: its overrides, the kind of the default tier, and the kinds of the slow tier.
STRATEGIES = {
    "single_call": ({"driver": "single_call"}, kinds.PLAIN_REGRESSION, [kinds.MULTICLASS]),
    "levelwise": ({"driver": "levelwise"}, kinds.PLAIN_CLASSES, [kinds.MEDIANS]),
    "node_sort": ({"splitter": "node_sort"}, kinds.SAMPLED, [kinds.MULTICLASS]),
    "histogram": (
        {"splitter": "histogram", "driver": "levelwise"},
        kinds.PLAIN_REGRESSION,
        [kinds.MULTICLASS, kinds.SAMPLED, ProblemKind("gini", (3,), weights="wide")],
    ),
    "rank_histogram": (
        {"splitter": "rank_histogram"},
        kinds.PLAIN_REGRESSION,
        [kinds.SAMPLED, kinds.CONSTRAINED],
    ),
    "feature_blocks": ({"n_feature_blocks": 2}, kinds.SAMPLED, [kinds.CONSTRAINED]),
    "subtree_tasks": (
        {"n_subtree_tasks": 3},
        kinds.CONSTRAINED,
        [kinds.SAMPLED, kinds.MEDIANS, kinds.RANDOM],
    ),
    "parallel": (
        {"backend": "parallel"},
        kinds.PLAIN_REGRESSION,
        [kinds.CONSTRAINED, kinds.MEDIANS, kinds.RANDOM],
    ),
}
CASES = [
    pytest.param(
        overrides,
        kind,
        id=f"{name}-{kind}",
        marks=[pytest.mark.slow] * (kind != default_kind) + [IS_CPU_ONLY] * (name != "parallel"),
    )
    for name, (overrides, default_kind, slow_kinds) in STRATEGIES.items()
    for kind in [default_kind, *slow_kinds]
]


@pytest.mark.parametrize(("overrides", "kind"), CASES)
@given(data=st.data())
def test_strategy_matches_oracle_and_default_tree(overrides, kind, data):
    sizes = {"rows": ROW_COUNTS, "features": FEATURE_COUNTS}
    if "backend" in overrides:  # the sort on the device compiles for each shape
        sizes = {"rows": st.just(30), "features": st.just(3)}
    problem = data.draw(problems(kind, **sizes))
    if "n_subtree_tasks" in overrides:  # tasks cannot share a limit on the leaves
        overrides = {"n_subtree_tasks": data.draw(st.integers(2, 7))}
    else:
        problem = problem.replace(max_leaf_nodes=data.draw(LEAF_LIMITS))

    with override_strategy(**overrides) as strategies:
        oracle = problem.create_oracle()
    (strategy,) = strategies
    assert {name: getattr(strategy, name) for name in overrides} == overrides
    oracle.audit()
    expected = problem.replace(n_jobs=1).grow_tree()
    if overrides.keys() & {"backend", "driver"}:
        assert_same_splits(oracle.model.tree_, expected)
    else:
        assert_same_tree(oracle.model.tree_, expected)


@pytest.mark.slow
@IS_CPU_ONLY
@kinds.parametrize_kinds(
    kinds.MULTICLASS, kinds.SUBSETS, ProblemKind("absolute_error", weights="whole")
)
@given(data=st.data(), max_leaf_nodes=st.none() | st.integers(2, 6))
def test_deduplication_matches_oracle_and_default_tree(kind, data, max_leaf_nodes):
    problem = data.draw(problems(kind))
    rows = np.repeat(np.arange(len(problem.X)), np.maximum(problem.weight, 1).astype(int))
    problem = problem.replace(
        X=problem.X[rows], y=problem.y[rows], weight=None, max_leaf_nodes=max_leaf_nodes
    )
    if max_leaf_nodes:  # see `can_deduplicate`
        problem = problem.replace(min_samples_split=2)
    with override_strategy(deduplicate=True) as strategies:
        oracle = problem.create_oracle()
    # The second strategy is that of the unique rows.
    assert [strategy.deduplicate for strategy in strategies] == [True, False]
    oracle.audit()
    assert_same_tree(oracle.model.tree_, problem.replace().grow_tree(), rtol=1e-12)


@pytest.mark.slow
@given(problems(kinds.PLAIN_CLASSES, rows=ROW_COUNTS, features=FEATURE_COUNTS))
def test_two_devices_match_one(problem):
    with override_strategy() as strategies:
        actual = problem.replace(device=jax.devices()[:2]).grow_tree()
    assert strategies[0].n_feature_blocks == min(2, jax.device_count())
    assert_same_tree(actual, problem.grow_tree())
