"""The time that `jaxcart.testing.audit` takes. It has no peer, and should stay under a minute."""

from functools import partial

import jaxcart
from benchmarks.datasets import make_friedman
from benchmarks.measure import Case, Comparison
from jaxcart.testing import audit

CLASS_COUNTS = {"squared_error": 0, "gini": 2, "entropy": 10, "poisson": 0, "absolute_error": 0}


def _compare_audit(criterion: str, device: str) -> Comparison:
    """Time an audit. Quality is the fraction of splits that it showed to be the best."""
    X, y = make_friedman(100_000, 20, CLASS_COUNTS[criterion])
    Tree = (
        jaxcart.DecisionTreeClassifier if CLASS_COUNTS[criterion] else jaxcart.DecisionTreeRegressor
    )
    model = Tree(criterion=criterion, max_depth=12, device=device).fit(X, y)
    n_splits = model.get_n_leaves() - 1
    return Comparison(lambda: audit(model, X, y), {}, lambda r: r.checked["best split"] / n_splits)


CASES = [
    Case(
        f"{'large: ' * (n > 0)}audit 100,000 × 20, depth 12, {name}", partial(_compare_audit, name)
    )
    for n, name in enumerate(CLASS_COUNTS)
]
