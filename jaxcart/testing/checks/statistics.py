"""The checks of a node's statistics: its row count, weight, impurity and value."""

import math
from fractions import Fraction

import numpy as np

from jaxcart.testing.oracle import exact
from jaxcart.testing.oracle.nodes import ExactNode, ExactSplit
from jaxcart.testing.report import CheckLog


def _compute_storage_error(value: float, dtype: np.dtype[np.floating]) -> float:
    """Return two units in the last place of `value`, if it is stored as `dtype`."""
    info = np.finfo(dtype)
    # Narrower floats come from XLA, which flushes subnormal numbers to 0.
    min_error = info.smallest_subnormal if dtype == np.float64 else info.tiny
    return max(2 * float(info.eps) * abs(value), float(min_error))


def _is_close(actual: np.floating, expected: Fraction, margin: Fraction) -> bool:
    """Return whether `actual` is within `margin` of `expected`, or within its dtype's rounding."""
    rounded = exact.to_float(expected)
    if math.isinf(rounded):
        return float(actual) == rounded
    max_distance = max(_compute_storage_error(rounded, actual.dtype), exact.to_float(margin))
    return abs(float(actual) - rounded) <= max_distance


def _check_close(
    log: CheckLog,
    node_index: int,
    invariant: str,
    array_name: str,
    actual: np.floating,
    expected: Fraction,
    margin: Fraction,
) -> None:
    """Check that `actual`, an element of `array_name`, is within `margin` of `expected`."""
    log.record_check(
        node_index,
        invariant,
        _is_close(actual, expected, margin),
        lambda: f"{array_name} is {actual}, but its rows give {exact.to_float(expected)}",
    )


def check_statistics(log: CheckLog, node_index: int, node: ExactNode) -> None:
    """Check the row count, weight and impurity at `node_index` against the rows of `node`."""
    nodes, tolerance = node.dataset.case.nodes, node.dataset.conventions.tolerance
    if (counts := nodes.n_node_samples) is not None:
        log.record_check(
            node_index,
            "count",
            counts[node_index] == len(node.rows),
            lambda: f"n_node_samples is {counts[node_index]}, but its rows give {len(node.rows)}",
        )
    if nodes.weighted_n_node_samples is not None:
        actual, name = nodes.weighted_n_node_samples[node_index], "weighted_n_node_samples"
        _check_close(log, node_index, "weight", name, actual, node.weight, tolerance * node.weight)
    if nodes.impurity is not None:
        actual = nodes.impurity[node_index]
        expected, margin = node.cost / node.weight, node.margin / node.weight
        _check_close(log, node_index, "impurity", "impurity", actual, expected, margin)


def check_value(log: CheckLog, node_index: int, node: ExactNode) -> None:
    """Check the value or the label of each output at `node_index` against the rows of `node`."""
    nodes, outputs = node.dataset.case.nodes, range(len(node.targets))
    if not (nodes.has_split_values or nodes.is_leaf(node_index)):
        return
    if nodes.value is not None:
        errors = [_describe_value_error(nodes.value, node_index, node, k) for k in outputs]
    elif nodes.label is not None:
        errors = [_describe_label_error(nodes.label, node_index, node, k) for k in outputs]
    else:
        return
    error = next(filter(None, errors), None)
    log.record_check(node_index, "value", error is None, lambda: str(error))


def _compute_expected_values(
    node_index: int, node: ExactNode, output: int
) -> tuple[dict[int, Fraction], Fraction]:
    """Return the values that `output` must have at `node_index`, by class, and their margin."""
    case = node.dataset.case
    if case.get_leaf_value and case.nodes.is_leaf(node_index):
        step, error_bound = map(Fraction, case.get_leaf_value(node_index))
        return {0: step}, error_bound
    values = node.values[output]
    if node.dataset.monotonic_cst:
        clipped = Fraction(min(max(node.prediction, node.bounds[0]), node.bounds[1]))
        values = {0: 1 - clipped, 1: clipped} if case.n_classes else {0: clipped}
    return values, _compute_value_margin(node, output)


def _describe_value_error(
    values: np.ndarray, node_index: int, node: ExactNode, output: int
) -> str | None:
    """Return a message if `values[node_index, output]` is incorrect for `node`, or else None."""
    dataset, actual_values = node.dataset, values[node_index, output]
    expected_values, margin = _compute_expected_values(node_index, node, output)
    scale = Fraction(1)
    if dataset.case.n_classes and dataset.conventions.allows_class_totals:
        total = float(actual_values.sum())
        if abs(total - exact.to_float(node.weight)) < abs(total - 1):
            scale = node.weight
    is_margin_relative = dataset.case.n_classes and not dataset.monotonic_cst
    for class_index, actual in enumerate(actual_values):
        if class_index not in expected_values and actual == 0:
            continue
        expected = scale * expected_values.get(class_index, Fraction(0))
        if not _is_close(actual, expected, margin * (expected if is_margin_relative else scale)):
            name = f"value[{output}, {class_index}]"
            return f"{name} is {actual}, but its rows give {float(expected)}"
    return None


def _describe_label_error(
    labels: np.ndarray, node_index: int, node: ExactNode, output: int
) -> str | None:
    """Return a message unless `labels[node_index, output]` is a majority class of `node`."""
    class_labels = node.dataset.case.class_labels
    assert class_labels is not None
    fractions, margin = _compute_expected_values(node_index, node, output)
    min_fraction = max(fractions.values()) * (1 - margin)
    majority = sorted(k for k, fraction in fractions.items() if fraction >= min_fraction)
    actual, expected = labels[node_index, output], class_labels[output][majority].tolist()
    if actual in expected:
        return None
    return f"value is {actual!r}, but its majority class is {' or '.join(map(repr, expected))}"


def _compute_value_margin(node: ExactNode, output: int) -> Fraction:
    """Return the largest error that is accepted in the value of `output` in `node`.

    For a class fraction, the margin is relative to that fraction.
    """
    dataset, conventions = node.dataset, node.dataset.conventions
    if dataset.case.n_classes:
        return conventions.tolerance
    if conventions.has_exact_rules and not dataset.monotonic_cst:
        low, high = node.target_ranges[output]
        return conventions.tolerance * (high - low)
    low, high = dataset.root.target_ranges[output]
    margin = conventions.tolerance * max(-low, high)
    is_median = dataset.cost_function is exact.compute_absolute_error_cost
    if is_median and not conventions.has_exact_rules:  # any weighted median is correct
        min_median, max_median = exact.compute_median_range(
            node.targets[output], node.weights, conventions.tolerance
        )
        margin += (max_median - min_median) * dataset.target_units[output]
    return margin


def check_impurity_decrease(
    log: CheckLog, node_index: int, node: ExactNode, split: ExactSplit | None
) -> None:
    """Check that `impurity_decrease` is the gain of `split` over the total weight, or else 0."""
    if (decreases := node.dataset.case.nodes.impurity_decrease) is None:
        return
    actual, total_weight = decreases[node_index], node.dataset.root.weight
    expected = margin = Fraction(0)
    if split is not None:
        expected = max(split.gain, Fraction(0)) / total_weight
        if actual >= 0:  # no rounding error excuses a negative decrease
            margin = 3 * node.margin / total_weight
    _check_close(log, node_index, "impurity", "impurity_decrease", actual, expected, margin)


def check_sums_of_squares(log: CheckLog, leaves: dict[int, ExactNode], root: ExactNode) -> None:
    """Check that explained (SSE) plus residual (SSR) is total (SST) for the values of `leaves`."""
    if (values := root.dataset.case.nodes.value) is None:
        return
    for output, sst in enumerate(root.output_costs):
        sse = ssr = margin = Fraction(0)
        for node_index, leaf in leaves.items():
            value = Fraction(float(values[node_index, output, 0]))
            deviation, bias = value - root.means[output][0], value - leaf.means[output][0]
            sse += leaf.weight * deviation**2
            ssr += leaf.output_costs[output] + leaf.weight * bias**2
            storage_error = Fraction(_compute_storage_error(float(value), values.dtype))
            value_error = _compute_value_margin(leaf, output) + storage_error
            margin += 4 * leaf.weight * abs(deviation) * value_error
        message = f"SSE + SSR is {exact.to_float(sse + ssr)}, but SST is {exact.to_float(sst)}"
        log.record_check(None, "sums of squares", abs(sse + ssr - sst) <= margin, message.__str__)
