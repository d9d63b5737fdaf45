"""`audit`: convert a fitted model to one audit case per tree, and check each case."""

from collections.abc import Iterator

from numpy.typing import ArrayLike
from sklearn.tree import BaseDecisionTree as ScikitLearnTree

from jaxcart.ensembles.boosting.base import BaseBoosting
from jaxcart.ensembles.forest.base import BaseForest
from jaxcart.export.jax_model import JaxModel
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.protocols import is_tree_cv_model, is_tree_model
from jaxcart.runtime.settings import suspend_placement_rules
from jaxcart.testing.audit_case import AuditCase, ModelChecks
from jaxcart.testing.checks.tree import check_tree
from jaxcart.testing.oracle.nodes import ExactDataset
from jaxcart.testing.readers.boosting import read_boosting
from jaxcart.testing.readers.forests import read_forest
from jaxcart.testing.readers.jax_models import read_jax_model
from jaxcart.testing.readers.scikit_learn import read_scikit_learn_tree
from jaxcart.testing.readers.trees import read_cv_tree, read_tree
from jaxcart.testing.report import CheckLog, Report
from jaxcart.validation import create_model_type_error


@suspend_placement_rules()
def audit(
    model: object, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> Report:
    """Check by brute force that a fitted model is what its parameters specify on this data.

    At every node of every tree, the counts, value and impurity must be those of the node's rows. A
    split must be the best that the limits allow, and the first of any that tie. A leaf must have
    no allowed split. A pruned tree must be the smallest minimiser for its alpha. Where features or
    thresholds were drawn at random, only what does not depend on the draw is checked. An
    ensemble's members must have been grown with the ensemble's parameters.

    Parameters
    ----------
    model
        A fitted jaxcart tree, ``CV`` tree, forest or boosting model; the result of ``fit_trees``;
        or a fitted scikit-learn tree.
    X, y, sample_weight
        The arguments of ``fit``.

    Returns
    -------
    Report
        The invariants that were checked, and those that could not be.

    Raises
    ------
    AssertionError
        If an invariant is violated. The message names the tree, the node and the invariant.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from jaxcart.testing import audit
    >>> X, y = [[0], [1], [2], [3]], [0, 0, 1, 5]
    >>> audit(DecisionTreeRegressor().fit(X, y), X, y).checked["best split"]
    2
    """
    report = Report()
    for case in read_cases(model, X, y, sample_weight):
        if isinstance(case, ModelChecks):
            _record_model_checks(case, report)
        else:
            check_tree(ExactDataset(case), report)
    return report


def _record_model_checks(checks: ModelChecks, report: Report) -> None:
    """Add `checks` to `report`, and raise AssertionError if any failed."""
    log = CheckLog(report)
    for invariant, is_satisfied, message in checks.results:
        log.record_check(None, invariant, is_satisfied, message.__str__)
    report.unchecked.update(checks.unchecked)
    log.raise_violations("", checks.failure_hint)


def read_cases(
    model: object, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> Iterator[AuditCase | ModelChecks]:
    """Return the case of each tree of `model`, which was fitted on the other arguments.

    For an ensemble, the checks of the whole model come first.
    """
    if is_tree_model(model):
        return read_tree(model, X, y, sample_weight)
    if is_tree_cv_model(model):
        return read_cv_tree(model, X, y, sample_weight)
    if isinstance(model, BaseForest):
        return read_forest(model, X, y, sample_weight)
    if isinstance(model, BaseBoosting):
        return read_boosting(model, X, y, sample_weight)
    if isinstance(model, JaxModel):
        return read_jax_model(model, X, y, sample_weight)
    if isinstance(model, ScikitLearnTree):
        return read_scikit_learn_tree(model, X, y, sample_weight)
    raise create_model_type_error(model, "a jaxcart model, or a single scikit-learn tree")
