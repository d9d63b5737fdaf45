"""`audit_tree`: audit the arrays of a tree from any implementation of CART."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxcart.estimators.classifier import DecisionTreeClassifier
from jaxcart.estimators.parameters import resolve_hyperparameters
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.growth.profile import find_missing_features
from jaxcart.inputs.constraints import BOOLEAN, NONE, allow_integer, allow_number, allow_options
from jaxcart.inputs.dataset import Dataset, read_dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.kernels.criteria import Criterion
from jaxcart.protocols import get_constraints
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.runtime.matrices import to_host_matrix
from jaxcart.runtime.settings import suspend_placement_rules
from jaxcart.testing.audit_case import AuditCase, Conventions, NodeArrays
from jaxcart.testing.checks.tree import run_checks
from jaxcart.testing.oracle.nodes import ExactDataset
from jaxcart.testing.readers.arrays import read_node_arrays
from jaxcart.testing.readers.parameters import create_estimator_case
from jaxcart.testing.readers.trees import to_node_arrays
from jaxcart.testing.report import CheckLog, Report
from jaxcart.tree.structure import Tree

DEFAULT_TOLERANCE = 1e-9  # for plain float64 sums


@suspend_placement_rules()
def audit_tree(
    tree: object,
    X: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    criterion: str | Criterion,
    n_classes: int | None = None,
    comparison: Literal["<=", "<"] = "<=",
    tolerance: float | None = None,
    jaxcart_rules: bool = False,
    **limits: object,
) -> Report:
    """Check by brute force that the arrays of a tree are a correct CART tree of this data.

    The checks are those of :func:`audit`. By default, any of the tied splits is correct, and so is
    any threshold that separates the same rows. A split that gains nothing is optional.

    Parameters
    ----------
    tree : object or mapping
        It has ``children_left``, ``children_right``, ``feature`` and ``threshold``, each with one
        entry per node, in any node order. The children of a leaf are -1 or None. ``value``,
        ``impurity``, ``n_node_samples`` and ``weighted_n_node_samples`` are checked if present.
        ``missing_go_to_left`` is required if ``X`` has missing values.
    X, y, sample_weight
        The training data.
    criterion : str or Criterion
        The impurity that the tree minimises, as the estimators take it.
    n_classes : int or None
        The number of classes, if ``y`` holds class codes. A classifier's ``Criterion`` needs it.
    comparison : "<=" or "<"
        A row goes left if ``x <= threshold``, or if ``x < threshold``.
    tolerance : float or None
        The relative rounding error to accept. None is 1e-9, or 1e-12 with ``jaxcart_rules``. An
        implementation that sums in float32 needs about 1e-5.
    jaxcart_rules : bool
        Also require jaxcart's tie rule, midpoint thresholds, direction for unseen missing values,
        and rule that a node is split unless it is pure or a limit forbids it.
    limits : further keywords
        The other parameters of ``DecisionTreeClassifier`` or ``DecisionTreeRegressor`` that the
        tree was grown with, such as ``max_depth``.

    Returns
    -------
    Report
        The invariants that were checked, and those that could not be.

    Raises
    ------
    AssertionError
        If an invariant is violated. The message names the node and the invariant.

    Examples
    --------
    >>> from jaxcart.testing import audit_tree
    >>> stump = {"children_left": [1, -1, -1], "children_right": [2, -1, -1]}
    >>> stump |= {"feature": [0, None, None], "threshold": [1, None, None]}
    >>> audit_tree(stump, [[0], [1], [2]], ["a", "a", "b"], criterion="gini").checked["best split"]
    1
    """
    auditor = TreeAuditor(
        "audit_tree", criterion, n_classes, comparison, tolerance, jaxcart_rules, limits
    )
    case = auditor.create_case(tree, auditor.read_data(X, y, sample_weight))
    report = Report()
    if message := auditor.find_violations(case, report):
        raise AssertionError(message)
    return report


class TreeAuditor:
    """The validated options of `audit_tree`. Errors in them name the function `caller`."""

    def __init__(
        self,
        caller: str,
        criterion: str | Criterion,
        n_classes: int | None,
        comparison: str,
        tolerance: float | None,
        jaxcart_rules: bool,
        limits: Mapping[str, object],
    ) -> None:
        (NONE | allow_integer(1)).check("n_classes", n_classes, caller)
        allow_options(["<=", "<"]).check("comparison", comparison, caller)
        (NONE | allow_number(TOLERANCE, 0.01)).check("tolerance", tolerance, caller)
        BOOLEAN.check("jaxcart_rules", jaxcart_rules, caller)
        if jaxcart_rules and comparison != "<=":
            raise ValueError(f"jaxcart_rules=True requires comparison='<='; got {comparison!r}.")
        class_criteria = get_constraints(DecisionTreeClassifier)["criterion"]
        regression_criteria = get_constraints(DecisionTreeRegressor)["criterion"]
        allowed = class_criteria if n_classes else class_criteria | regression_criteria
        allowed.check("criterion", criterion, caller + " with n_classes" * bool(n_classes))
        self.is_classifier = bool(n_classes) or not regression_criteria.is_satisfied_by(criterion)

        # The estimator is never fitted. It supplies the limits' defaults and constraints.
        estimator_type = DecisionTreeClassifier if self.is_classifier else DecisionTreeRegressor
        self.estimator = estimator_type(criterion=criterion)
        if unknown := sorted(limits.keys() - self.estimator.get_params(deep=False).keys()):
            raise TypeError(
                f"The limits of {caller} must be parameters of {estimator_type.__name__}; got "
                f"{', '.join(unknown)}."
            )
        self.parameters = self.estimator.set_params(**limits).get_params(deep=False)
        for name, constraint in get_constraints(estimator_type).items():
            constraint.check(name, self.parameters[name], caller)

        self.n_classes, self.left_includes_threshold = n_classes, comparison == "<="
        self.conventions = Conventions(
            tolerance=Fraction(tolerance or (TOLERANCE if jaxcart_rules else DEFAULT_TOLERANCE)),
            has_exact_rules=jaxcart_rules,
            has_midpoint_thresholds=jaxcart_rules,
            allows_class_totals=True,
        )

    def read_data(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None) -> Dataset:
        """Return the validated training data."""
        data = read_dataset(
            X,
            y,
            sample_weight,
            classify=self.is_classifier,
            categorical_features=self.parameters["categorical_features"],
        )
        if self.n_classes and data.classes:
            codes = np.column_stack([labels[k] for labels, k in zip(data.classes, data.y.T)])
            if unknown := [c for c in np.unique(codes).tolist() if c not in range(self.n_classes)]:
                raise ValueError(
                    f"With n_classes={self.n_classes}, y must hold class codes from 0 to "
                    f"{self.n_classes - 1}; got {unknown[0]!r}."
                )
            classes = (np.arange(self.n_classes),) * len(data.classes)
            data = replace(data, y=codes.astype(np.intp), classes=classes)
        data = data.apply_class_weight(self.parameters.get("class_weight"))
        resolve_hyperparameters(self.estimator, data)  # raises if a limit does not suit the data
        return data

    def create_case(self, tree: object, data: Dataset) -> AuditCase:
        """Return the case of `tree`, which was grown on `data`."""
        nodes = to_node_arrays(tree) if isinstance(tree, Tree) else read_node_arrays(tree, data)
        nodes = replace(nodes, left_includes_threshold=self.left_includes_threshold)
        case = create_estimator_case(nodes, data, self.parameters, data.n_nonzero_weight_rows)
        if isinstance(tree, Tree):
            _check_tree_suits_data(tree, case)
        elif case.is_categorical.any():
            raise ValueError(
                f"The features of X must be numeric unless tree is a jaxcart.Tree; feature "
                f"{case.is_categorical.argmax()} is categorical."
            )
        elif (
            nodes.missing_go_to_left is None and find_missing_features(to_host_matrix(data.X)).any()
        ):
            raise ValueError("X has missing values, so tree must have missing_go_to_left.")
        # Other implementations of monotonic_cst are assumed to follow scikit-learn's.
        clips_values = not (self.conventions.has_exact_rules or isinstance(tree, Tree))
        return replace(
            case,
            conventions=replace(self.conventions, clips_values=clips_values),
            class_labels=data.classes,
            unchecked=[f"{name}: the tree has none" for name in _list_absent_statistics(nodes)],
        )

    def find_violations(self, case: AuditCase, report: Report) -> str:
        """Audit `case`, and add its checks to `report`. Return its violations, or "" if none."""
        run_checks(log := CheckLog(report), ExactDataset(case))
        message = log.format_violations("", default_location="tree")
        if message and not case.conventions.has_exact_rules:
            is_inclusive = not case.nodes.left_includes_threshold
            other_nodes = replace(case.nodes, left_includes_threshold=is_inclusive)
            run_checks(log := CheckLog(Report()), ExactDataset(replace(case, nodes=other_nodes)))
            if not log.violations:
                actual, other = ("<", "<=") if is_inclusive else ("<=", "<")
                message += (
                    f"\nRows were sent left if x {actual} threshold. The tree is correct with "
                    f"comparison={other!r}."
                )
        return message


def _check_tree_suits_data(tree: Tree, case: AuditCase) -> None:
    """Raise ValueError unless `tree` has the features and the classes of the data in `case`."""
    if tree.n_features != len(case.columns):
        raise ValueError(f"X has {len(case.columns)} features, but tree has {tree.n_features}.")
    if tree.n_classes.tolist() != (class_counts := case.n_classes or [1] * tree.n_outputs):
        raise ValueError(
            f"tree has n_classes={tree.n_classes.tolist()}, but y and criterion give "
            f"{class_counts}, where 1 also stands for regression."
        )
    for feature in tree.feature[list(case.nodes.category_subsets)]:
        if not case.is_categorical[feature]:
            raise ValueError(
                f"tree splits feature {feature} by category, so categorical_features must list it."
            )


def _list_absent_statistics(nodes: NodeArrays) -> list[str]:
    """Return the names of the statistics that `nodes` lacks, and that are therefore unchecked."""
    is_absent = {
        "value": nodes.value is None and nodes.label is None,
        "impurity": nodes.impurity is None,
        "n_node_samples": nodes.n_node_samples is None,
        "weighted_n_node_samples": nodes.weighted_n_node_samples is None,
    }
    return [name for name in is_absent if is_absent[name]]
