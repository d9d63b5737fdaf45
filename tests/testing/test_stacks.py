"""Audits of what `fit_trees` returns."""

from dataclasses import replace

import numpy as np
import pytest

from jaxcart import fit_trees
from jaxcart.testing import audit
from tests.functional.test_fit_trees import COUNTS, X, Y
from tests.testing.mutations import assert_audit_fails

pytestmark = pytest.mark.slow

TARGETS, WEIGHTS = Y[:2, None], COUNTS[:3] / 7


@pytest.fixture(scope="module")
def stack():
    return fit_trees(X, TARGETS, sample_weight=WEIGHTS, min_samples_leaf=0.1)


def test_audit_stack_uses_weights_of_each_tree(stack):
    report = audit(stack, X, np.where(WEIGHTS, TARGETS, np.nan), WEIGHTS)
    assert report.n_trees == report.checked["sums of squares"] == 6
    assert report.checked["best split"] > 12 and not report.unchecked
    assert_audit_fails("tree 0, 1, node 0: value", stack, X, TARGETS, WEIGHTS[[0, 2, 1]])


def test_audit_mutated_stack_names_tree_and_node(stack):
    def assert_mutation_fails(prefix, **changes):
        assert_audit_fails(f"tree 1, 2, {prefix}", replace(stack, **changes), X, TARGETS, WEIGHTS)

    assert_mutation_fails("node 1: value", values=stack.values.at[1, 2, 1].multiply(1.00001))
    assert_mutation_fails(
        "node 0: ", links=stack.links.at[1, 2, 0, 0].set((stack.links[1, 2, 0, 0] + 2) % 6)
    )
    assert_mutation_fails("node 0: leaf", links=stack.links.at[1, 2, 0, 1].set(0))
    for name, step in ("float64", 1), ("float32", 2**22):
        comparands = getattr(stack, name)
        moved = comparands._replace(thresholds=comparands.thresholds.at[1, 2, 0, 0].add(step))
        assert_mutation_fails("node 0: threshold", **{name: moved})


@pytest.mark.parametrize(
    ("y", "message"), [(Y, "must broadcast to the stack's shape"), (Y[0, 1:], "last axis")]
)
def test_audit_stack_with_wrong_target_shape_raises(stack, y, message):
    with pytest.raises(ValueError, match=message):
        audit(stack, X, y, WEIGHTS)
