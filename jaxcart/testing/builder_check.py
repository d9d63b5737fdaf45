"""`check_tree_builder`: search for a training set on which a user's CART is incorrect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jaxcart.docstrings import inherit_docstring
from jaxcart.inputs.constraints import BOOLEAN, allow_integer
from jaxcart.kernels.criteria import Criterion
from jaxcart.runtime.settings import suspend_placement_rules
from jaxcart.testing.audit_case import AuditCase, NodeArrays
from jaxcart.testing.checks.structure import check_structure
from jaxcart.testing.oracle.exact import to_float
from jaxcart.testing.oracle.nodes import ExactDataset, ExactNode
from jaxcart.testing.readers.arrays import REQUIRED_ARRAYS
from jaxcart.testing.report import CheckLog, Report
from jaxcart.testing.tree_audit import TreeAuditor, audit_tree

if TYPE_CHECKING:
    from jaxcart.testing.builder_examples import TrainingSet

# The parameters that apply to any training set, and that involve no random draw.
LIMIT_NAMES = (
    *("max_depth", "min_samples_split", "min_samples_leaf", "min_weight_fraction_leaf"),
    *("max_leaf_nodes", "min_impurity_decrease", "ccp_alpha"),
)
DEFAULT_MAX_ROWS = 20
MAX_ROWS = 400  # of a training set, so that a search and its counter-example stay short
# A training set may have this many rows for each unit of these limits, so that it reaches them.
ROWS_PER_LIMIT = {"min_samples_leaf": 4, "min_samples_split": 2}
DEFAULT_MAX_CLASSES = 3


@inherit_docstring(audit_tree)
def check_tree_builder(
    build_tree: Callable[..., object],
    *,
    criterion: str | Criterion,
    n_classes: int | None = None,
    missing_values: bool = False,
    weighted: bool = False,
    extreme_magnitudes: bool = False,
    comparison: Literal["<=", "<"] = "<=",
    tolerance: float | None = None,
    jaxcart_rules: bool = False,
    max_examples: int = 100,
    **limits: object,
) -> Report:
    """Search for a training set on which a function does not build a correct CART tree.

    Each tree is checked by :func:`audit_tree`. The function is also called with the rows
    reordered, with the columns reordered, and with a monotone transform of each feature. The
    training loss may then change only through a different choice among tied splits. The search is
    seeded, and needs hypothesis.

    Parameters
    ----------
    build_tree : callable
        ``build_tree(X, y)`` returns a tree that :func:`audit_tree` takes. ``X`` is a float64
        matrix. ``y`` is a vector of floats, or of class codes counted from 0.
    n_classes : int or None
        The largest number of classes in ``y``. None is 3 for a classifier's named criterion. A
        classifier's ``Criterion`` needs it.
    missing_values : bool
        Put NaN in ``X``. The tree must then have ``missing_go_to_left``.
    weighted : bool
        Call ``build_tree(X, y, sample_weight)``, with positive weights.
    extreme_magnitudes : bool
        Also draw adjacent floats, subnormals and ±inf in ``X``, targets with a large offset or a
        tiny scale, and weights from 1e-6 to 1e6.
    max_examples : int
        The number of training sets to try.
    limits : further keywords
        The limits that ``build_tree`` applies. They are not passed to it. Allowed are
        ``max_depth``, ``min_samples_split``, ``min_samples_leaf``, ``min_weight_fraction_leaf``,
        ``max_leaf_nodes``, ``min_impurity_decrease`` and ``ccp_alpha``.

    Returns
    -------
    Report
        The invariants that were checked, and those that could not be.

    Raises
    ------
    AssertionError
        If ``build_tree`` raises, or returns an incorrect tree. The message names the invariant,
        and gives a shrunk training set.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from jaxcart.testing import check_tree_builder
    >>> def build_tree(X, y):
    ...     return DecisionTreeClassifier(max_depth=2, random_state=0).fit(X, y).tree_
    >>> report = check_tree_builder(build_tree, criterion="gini", max_depth=2, max_examples=10)
    """
    # This module needs hypothesis, which is optional.
    from jaxcart.testing import builder_examples

    caller = "check_tree_builder"
    if not callable(build_tree):
        raise TypeError(f"build_tree must be a function of X and y; got {build_tree!r}.")
    if unknown := sorted(limits.keys() - LIMIT_NAMES):
        raise TypeError(
            f"The limits of {caller} must be among {', '.join(LIMIT_NAMES)}; got "
            f"{', '.join(unknown)}."
        )
    auditor = TreeAuditor(
        caller, criterion, n_classes, comparison, tolerance, jaxcart_rules, limits
    )
    if isinstance(criterion, str):  # each tree may have columns for only the classes in its y
        auditor.n_classes = None
    options = {
        "missing_values": missing_values,
        "weighted": weighted,
        "extreme_magnitudes": extreme_magnitudes,
    }
    for name, value in options.items():
        BOOLEAN.check(name, value, caller)
    allow_integer(1).check("max_examples", max_examples, caller)
    training_sets = builder_examples.draw_training_sets(
        max_examples,
        max_rows=_choose_max_rows(auditor.parameters),
        n_classes=(n_classes or DEFAULT_MAX_CLASSES) if auditor.is_classifier else None,
        non_negative=criterion == "poisson",
        **options,
    )
    runner = _BuilderRunner(build_tree, auditor)
    for original in training_sets:
        # The losses of correct trees can differ only by their choices among tied splits. So the
        # loss is invariant, wherever it is defined, if each equivalent set passes its audit.
        equivalents = dict(builder_examples.iterate_equivalent_sets(original))
        for training_set in original, *equivalents.values():
            if runner.is_failure(training_set):
                minimal = builder_examples.shrink_training_set(training_set, runner.is_failure)
                equivalents = dict(builder_examples.iterate_equivalent_sets(minimal))
                message = runner.format_failure(minimal, equivalents)
                raise AssertionError(message) from runner.get_outcome(minimal).error
        runner.report.checked.update(equivalents.keys())
    runner.record_unreached_limits()
    return runner.report


def _choose_max_rows(parameters: Mapping[str, object]) -> int:
    """Return the largest row count of a training set, given the builder's `parameters`."""
    max_rows = DEFAULT_MAX_ROWS
    for name, factor in ROWS_PER_LIMIT.items():
        limit = parameters[name]
        if isinstance(limit, int | np.integer):
            if limit * factor > MAX_ROWS:
                raise ValueError(
                    f"{name} must be at most {MAX_ROWS // factor}, since a training set has at "
                    f"most {MAX_ROWS} rows; got {limit}."
                )
            max_rows = max(max_rows, int(limit) * factor)
    return max_rows


class _Outcome(NamedTuple):
    """The result of one call of the builder."""

    message: str  # the violations; empty if the tree is correct
    case: AuditCase | None = None  # None if the builder returned no readable tree
    error: Exception | None = None  # what the builder raised


@dataclass
class _BuilderRunner:
    """Calls `build_tree` and audits its trees. It accumulates the results of all calls."""

    build_tree: Callable[..., object]
    auditor: TreeAuditor
    report: Report = field(default_factory=Report)
    max_depth: int = 0
    max_leaf_nodes: int = 0
    # By the training set's text. Shrinking repeats sets, and a failing builder can be slow.
    outcomes: dict[str, _Outcome] = field(default_factory=dict)

    def is_failure(self, training_set: "TrainingSet") -> bool:
        """Return whether the builder fails on `training_set`, and that is a valid input."""
        is_valid = self.auditor.parameters["criterion"] != "poisson" or training_set.y.any()
        return bool(is_valid and self.get_outcome(training_set).message)

    def format_failure(
        self, training_set: "TrainingSet", equivalents: Mapping[str, "TrainingSet"]
    ) -> str:
        """Return the violations on `training_set`, followed by the set and the tree's arrays.

        If the builder is correct on one of the `equivalents`, with another training loss, the
        message also names the invariant that is its key.
        """
        message, case, _ = self.get_outcome(training_set)
        lines = [message, "build_tree was called with:", str(training_set)]
        if case is not None:
            lines += ["It returned:", _format_tree(case.nodes)]
        loss = _compute_training_loss(case)
        for invariant, equivalent in equivalents.items() if loss is not None else ():
            outcome = self.get_outcome(equivalent)
            if not outcome.message and (expected := _compute_training_loss(outcome.case)) != loss:
                header = f"{invariant}: the training loss is {loss}, but it is {expected} with:"
                lines += [header, str(equivalent)]
        return "\n".join(lines)

    def get_outcome(self, training_set: "TrainingSet") -> _Outcome:
        """Return the outcome on `training_set`, for which the builder is called only once."""
        if (key := str(training_set)) not in self.outcomes:
            self.outcomes[key] = self._run_builder(training_set)
        return self.outcomes[key]

    def _run_builder(self, training_set: "TrainingSet") -> _Outcome:
        """Call the builder on a copy of `training_set`, and audit the result."""
        try:
            tree = self.build_tree(*training_set.copy_arguments().values())
        except Exception as error:
            message = f"build_tree raised {type(error).__name__}: {error}"
            return _Outcome(message, error=error)
        with suspend_placement_rules():
            data = self.auditor.read_data(*vars(training_set).values())
            try:
                case = self.auditor.create_case(tree, data)
            except (TypeError, ValueError) as error:
                return _Outcome(f"build_tree returned an invalid tree: {error}")
            message = self.auditor.find_violations(case, self.report)
        if depths := _compute_depths(case):
            self.max_depth = max(self.max_depth, *depths.values())
            self.max_leaf_nodes = max(self.max_leaf_nodes, (len(depths) + 1) // 2)
        return _Outcome(message, case)

    def record_unreached_limits(self) -> None:
        """Add a note to the report for each limit on the tree's size that no tree reached."""
        maxima = {"max_depth": self.max_depth, "max_leaf_nodes": self.max_leaf_nodes}
        for name, maximum in maxima.items():
            if maximum < (limit := self.auditor.parameters[name] or 0):
                self.report.unchecked.add(f"{name}={limit}: no tree exceeded {maximum}")


def _compute_depths(case: AuditCase) -> dict[int, int] | None:
    """Return the depth of each node in `case`, or None if its arrays do not form a tree."""
    return check_structure(CheckLog(Report()), case.nodes, len(case.columns))


def _compute_training_loss(case: AuditCase | None) -> float | None:
    """Return the weighted mean impurity of the leaves in `case`, or None if it is no tree."""
    if case is None or not _compute_depths(case):
        return None
    dataset, leaf_indices = ExactDataset(case), case.compute_leaf_indices()
    leaves = (ExactNode(dataset, np.flatnonzero(leaf_indices == k)) for k in set(leaf_indices))
    return to_float(sum((leaf.cost for leaf in leaves), Fraction(0)) / dataset.root.weight)


def _format_tree(nodes: NodeArrays) -> str:
    """Return one line for each of the arrays that define the splits of `nodes`."""
    arrays = nodes.children_left, nodes.children_right, nodes.feature, nodes.threshold
    return "\n".join(f"  {name} = {array.tolist()}" for name, array in zip(REQUIRED_ARRAYS, arrays))
