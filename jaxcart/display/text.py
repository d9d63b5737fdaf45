"""Exporting a tree as indented text, and its leaves as a table of rules."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcart.display.formatter import (
    COUNT_OR_NONE,
    ClassNames,
    FeatureNames,
    TreeFormatter,
    format_list,
    intersect_conditions,
)
from jaxcart.display.rule_columns import compute_observed_columns, convert_condition_to_dict
from jaxcart.docstrings import inherit_docstring
from jaxcart.export.conditions import Condition, get_split_conditions
from jaxcart.inputs.constraints import allow_integer
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.outputs import to_list
from jaxcart.protocols import TreeCVModel, TreeModel, predict_leaves
from jaxcart.runtime.settings import suspend_placement_rules


def export_text(
    decision_tree: TreeModel | TreeCVModel,
    *,
    feature_names: FeatureNames = None,
    class_names: ClassNames = None,
    max_depth: int | None = 10,
    spacing: int = 3,
    decimals: int | None = 2,
    show_weights: bool = False,
    show_missing: bool | None = None,
) -> str:
    """Return a fitted tree as indented text, with a line for each branch and for each leaf.

    A split's surrogates follow its first branch, each as the condition for taking that branch.

    Parameters
    ----------
    decision_tree : fitted jaxcart tree
        A tree, a CV estimator, or a member of an ensemble.
    feature_names, class_names : sequence of str or None
        The names to show. None uses the column names and the labels seen in fit.
    max_depth : int or None
        A subtree whose root is deeper than this is summarized in one line. None shows all nodes.
    spacing : int
        The number of characters in one level of indentation.
    decimals : int or None
        The number of decimals, or of significant digits for numbers below 0.1. A threshold gets
        more if needed to keep every training row on its side. None writes numbers exactly.
    show_weights : bool
        Show the weight of each class in a classifier's leaves.
    show_missing : bool or None
        End the branch that missing values take with "or missing". None does so for the features
        whose splits had missing values in fit.

    Examples
    --------
    >>> from jaxcart import DecisionTreeClassifier, export_text
    >>> model = DecisionTreeClassifier().fit([[12], [40]], ["child", "adult"])
    >>> print(export_text(model, feature_names=["age"]), end="")
    |--- age <= 26.00
    |   |--- class: child
    |--- age > 26.00
    |   |--- class: adult
    """
    COUNT_OR_NONE.check("max_depth", max_depth, "export_text")
    COUNT_OR_NONE.check("decimals", decimals, "export_text")
    allow_integer(1).check("spacing", spacing, "export_text")
    formatter = TreeFormatter(
        decision_tree, feature_names, class_names, decimals, show_missing, pad_decimals=True
    )
    tree = formatter.tree

    def format_leaf(node: int) -> str:
        prediction = formatter.format_prediction(node)
        if formatter.class_names is None:
            return f"value: {prediction}"
        weights = map(format_list, formatter.format_class_weights(node)) if show_weights else ()
        return "".join(f"weights: {text} " for text in weights) + f"class: {prediction}"

    lines: list[str] = []
    indent, dash = "|" + " " * spacing, "|" + "-" * spacing
    # A stack, since a tree may be deeper than the recursion limit. An entry is a node, its depth,
    # and the condition that leads to it.
    stack: list[tuple[int, int, Condition | None]] = [(0, 0, None)]
    while stack:
        node, depth, condition = stack.pop()
        if condition is not None:
            text = formatter.format_condition(condition)
            suffix = " or missing" if formatter.should_show_missing(condition) else ""
            lines.append(f"{indent * (depth - 1)}{dash} {text}{suffix}\n")
            if node == (parent := tree.parent.item(node)) + 1:  # the left branch
                surrogates = formatter.format_surrogates(parent)
                lines += [f"{indent * (depth - 1)}{indent} {line}\n" for line in surrogates]
        if tree.is_leaf[node]:
            lines.append(f"{indent * depth}{dash} {format_leaf(node)}\n")
        elif max_depth is not None and depth > max_depth:
            n_leaves = (tree.subtree_end[node] - node + 1) // 2
            lines.append(f"{indent * depth}{dash} truncated branch of {n_leaves:,} leaves\n")
        else:
            for side, child in (1, tree.children_right.item(node)), (0, node + 1):
                stack.append((child, depth + 1, formatter.get_branch_condition(node, side)))
    return "".join(lines)


@inherit_docstring(export_text)
@suspend_placement_rules()
def export_rules(
    decision_tree: TreeModel | TreeCVModel,
    X: MatrixLike = None,
    y: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    feature_names: FeatureNames = None,
    class_names: ClassNames = None,
    decimals: int | None = 2,
    show_missing: bool | None = None,
    conditions: bool = False,
) -> dict[str, list[Any]]:
    """Return a fitted tree's leaves as a dict of columns, which any data frame library accepts.

    The columns are ``leaf`` (its index, as from ``apply``), ``rule`` (at most one condition per
    feature, joined by "and"), ``prediction``, for a classifier ``probability`` (of that class),
    ``samples``, ``weight`` and ``impurity``. With several outputs, a prediction and a probability
    are lists. These describe the model, so they include any weights that it was fitted with.

    Parameters
    ----------
    X : array or data frame, or None
        Any rows, for which the rules then hold too. Adds the columns ``observed_rows`` and
        ``observed_share``: the count and the fraction of them in each leaf.
    y : targets or labels, or None
        The targets of ``X``. Adds a regressor's ``observed_mean``, or ``observed_count_<class>``
        and ``observed_rate_<class>`` for each class.
    sample_weight : array of shape (n_rows,), or None
        The weights of ``X``, such as survey weights. Adds ``observed_weight``, and weights every
        ``observed_`` column except ``observed_rows``. The weights of ``fit`` never apply to those.
    conditions : bool
        Add the column ``conditions``: for each leaf a list of dicts, with exact bounds. A value
        of ``feature`` passes if ``low < value <= high`` and it is among ``levels``, where None is
        no limit. ``missing`` says whether missing values and unseen categories pass.

    Examples
    --------
    >>> from jaxcart import DecisionTreeClassifier, export_rules
    >>> X, y = [[1], [1], [1], [2]], ["bad", "good", "good", "good"]
    >>> model = DecisionTreeClassifier(class_weight="balanced").fit(X, y)
    >>> table = export_rules(model, X, y)
    >>> table["rule"][0], table["prediction"][0], round(table["observed_rate_bad"][0], 2)
    ('feature_0 <= 1.5', 'bad', 0.33)
    """
    COUNT_OR_NONE.check("decimals", decimals, "export_rules")
    for name, value in ("y", y), ("sample_weight", sample_weight):
        if X is None and value is not None:
            raise ValueError(f"X must be given if {name} is; got X=None.")
    formatter = TreeFormatter(
        decision_tree, feature_names, class_names, decimals, show_missing, X=X
    )
    tree = formatter.tree
    leaves = np.flatnonzero(tree.is_leaf)
    rules = [" and ".join(texts) or "always" for texts in _convert_paths(formatter, _format_clause)]
    table: dict[str, list[Any]] = {"leaf": leaves.tolist(), "rule": rules}
    if conditions:
        paths = _convert_paths(formatter, convert_condition_to_dict)
        table["conditions"] = [list(map(dict, path)) for path in paths]  # leaves share no dict
    table["prediction"] = to_list(np.asarray(predict_leaves(formatter.model, leaves)))
    if formatter.class_names is not None:
        outputs = 0 if tree.n_outputs == 1 else slice(None)
        predicted = formatter.predicted_classes[leaves, :, None]
        probabilities = np.take_along_axis(tree.value[leaves], predicted, axis=-1)
        table["probability"] = probabilities[:, outputs, 0].tolist()
        if not (class_names is None or isinstance(class_names, bool)):
            by_output = zip(formatter.class_names, formatter.predicted_classes[leaves].T)
            predictions = [np.array(names, object)[indices] for names, indices in by_output]
            table["prediction"] = np.stack(predictions, axis=1)[:, outputs].tolist()
    table["samples"] = tree.n_node_samples[leaves].tolist()
    table["weight"] = tree.weighted_n_node_samples[leaves].tolist()
    table["impurity"] = tree.impurity[leaves].tolist()
    return table if X is None else table | compute_observed_columns(formatter, y, sample_weight)


def _format_clause(formatter: TreeFormatter, condition: Condition) -> str:
    """Return `condition` as one clause of a rule."""
    text = formatter.format_condition(condition)
    return f"({text} or missing)" if formatter.should_show_missing(condition) else text


def _convert_paths[Clause](
    formatter: TreeFormatter, convert_condition: Callable[[TreeFormatter, Condition], Clause]
) -> Iterator[list[Clause]]:
    """Yield the clauses of each leaf, in order: one for each feature that is tested on its path.

    A path's conditions on one feature are intersected. Each branch calls `convert_condition` once,
    for the feature that it tests, and inherits the other clauses from its parent.
    """
    tree = formatter.tree
    # An entry is a node, and the conditions and the clauses of its path, by feature.
    stack: list[tuple[int, dict[int, Condition], dict[int, Clause]]] = [(0, {}, {})]
    while stack:
        node, conditions, clauses = stack.pop()
        if tree.is_leaf[node]:
            yield list(clauses.values())
            continue
        left, right = get_split_conditions(tree, node)
        for child, condition in (tree.children_right.item(node), right), (node + 1, left):
            feature = condition.feature
            if feature in conditions:
                condition = intersect_conditions(conditions[feature], condition)
            clause = convert_condition(formatter, condition)
            stack.append((child, conditions | {feature: condition}, clauses | {feature: clause}))
