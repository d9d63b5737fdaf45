"""Conversion of a fitted estimator to an ONNX model."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jaxcart.export.labels import to_numeric_labels
from jaxcart.export.onnx_graph import GraphBuilder
from jaxcart.export.onnx_trees import add_tree_ensemble, estimate_ensemble_bytes
from jaxcart.export.ordered_splits import get_export_tree_sum
from jaxcart.export.tree_sum import TreeSum, get_log_odds_factor, has_raw_scores
from jaxcart.inputs.schema import Schema
from jaxcart.outputs import get_classes_per_output
from jaxcart.protocols import Model
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.floats import TOLERANCE

if TYPE_CHECKING:
    import onnx

MAX_BYTES = 2**31 - 1  # of a protobuf message
# The leaf values gathered at once: 32 MiB. With 2**21, a multithreaded run took 1/7 longer.
MAX_BLOCK_VALUES = 2**22
# An upper bound on the operators for one output, for one categorical feature, or for all else.
_OPERATOR_BYTES = 2**11


def export_onnx(model: Model) -> "onnx.ModelProto":
    """Return a fitted tree, forest or boosted model as an ``onnx.ModelProto``. It needs ``onnx``.

    Its input ``X`` is float64 of shape (rows, features), as ``JaxModel.encode`` returns it, with
    NaN for missing values. Every row reaches the same leaves as in ``predict``. A regressor has
    the output ``prediction``, and a classifier ``label`` and ``probabilities``. For several
    outputs, their names end in ``_0``, ``_1`` and so on.

    Parameters
    ----------
    model : fitted jaxcart estimator
        A tree, a CV estimator, a forest, or a boosted model without an ``init`` estimator.

    Raises
    ------
    ValueError
        If the result would exceed protobuf's limit of 2 GiB, or the tree follows surrogate splits.

    Examples
    --------
    >>> from jaxcart import DecisionTreeRegressor, export_onnx
    >>> model = DecisionTreeRegressor().fit([[0], [1]], [0, 1])
    >>> [output.name for output in export_onnx(model).graph.output]
    ['prediction']
    """
    tree_sum, graph = get_export_tree_sum(model), GraphBuilder()
    if tree_sum.trees[0].routing_surrogates:
        raise ValueError(
            "ONNX trees cannot follow surrogate splits. Fit with max_surrogates=0, which gives the "
            "same splits, or use to_jax or export_sql."
        )
    classes = list(map(_convert_labels, get_classes_per_output(model)))
    _check_size(tree_sum, model.schema_, classes)
    outputs, n_outputs = _add_outputs(graph, tree_sum, model.schema_), tree_sum.n_outputs
    for output in range(n_outputs):
        suffix = f"_{output}" if n_outputs > 1 else ""
        output_values = graph.add_operator("Gather", outputs, np.int64(output), axis=1)
        if not classes:
            value = graph.add_operator("Gather", output_values, np.int64(0), axis=1)
            graph.add_output(f"prediction{suffix}", value, np.float64)
            continue
        labels = classes[output]
        probabilities = graph.add_operator("Gather", output_values, np.arange(len(labels)), axis=1)
        class_index = _add_class_index(graph, probabilities, tree_sum.trees[0].loss_matrix)
        graph.add_output(
            f"label{suffix}", graph.add_operator("Gather", labels, class_index), labels.dtype
        )
        graph.add_output(f"probabilities{suffix}", probabilities, np.float64, len(labels))
    return graph.build_model(type(model).__name__, model.schema_.n_features)


def _add_class_index(
    graph: GraphBuilder, probabilities: str, loss_matrix: NDArray[np.float64] | None
) -> str:
    """Add the index of the class that `probabilities` predict, and return its name.

    As in `get_predicted_classes`, it is the first that ties with the greatest probability or, given
    a `loss_matrix`, with the least expected loss.
    """
    if loss_matrix is None:
        maximum = graph.add_operator("ReduceMax", probabilities, [1])
        min_tied = graph.add_operator("Mul", maximum, 1 - TOLERANCE)
        is_best = graph.add_operator("GreaterOrEqual", probabilities, min_tied)
    else:
        losses = graph.add_operator("MatMul", probabilities, loss_matrix)
        minimum = graph.add_operator("ReduceMin", losses, [1])
        reduced_losses = graph.add_operator("Mul", losses, 1 - TOLERANCE)
        is_best = graph.add_operator("LessOrEqual", reduced_losses, minimum)
    return graph.add_operator("ArgMax", graph.add_cast(is_best, np.int32), axis=1, keepdims=0)


def _check_size(tree_sum: TreeSum, schema: Schema, classes: list[NumpyArray]) -> None:
    """Raise ValueError if the serialized model of `tree_sum` could exceed `MAX_BYTES`."""
    trees, n_leaf_values = tree_sum.trees, tree_sum.trees[0].value[0].size
    n_leaves = sum(tree.n_leaves for tree in trees)
    category_counts = [len(categories) for categories in schema.levels if categories]
    n_columns = schema.n_features + len(category_counts)
    if n_leaf_values == 1:
        n_bytes = estimate_ensemble_bytes(trees, n_columns, tree_sum.n_scores)
    else:
        n_bytes = (
            estimate_ensemble_bytes(trees, n_columns, len(trees)) + 8 * n_leaves * n_leaf_values
        )
    n_bytes += 16 * sum(category_counts)
    n_bytes += 0 if trees[0].loss_matrix is None else trees[0].loss_matrix.nbytes
    n_bytes += sum(30 + len(str(label).encode()) for labels in classes for label in labels)
    n_bytes += _OPERATOR_BYTES * (2 + len(category_counts) + trees[0].n_outputs)
    if n_bytes > MAX_BYTES:
        raise ValueError(
            f"The ONNX model would take about {n_bytes / 2**30:.2f} GiB, for {n_leaves:,} leaves "
            f"of {n_leaf_values:,} value(s) each, and protobuf's limit is 2 GiB. Fit fewer or "
            "smaller trees, with n_estimators, max_leaf_nodes or min_samples_leaf."
        )


def _add_category_codes(graph: GraphBuilder, schema: Schema) -> tuple[str, NDArray[np.intp]]:
    """Add a tensor that is `X` plus a column of codes for each categorical feature of `schema`.

    Returns its name, and for each feature the index of the column that the trees should test. The
    codes are necessary because ONNX Runtime's sets hold only integers, and it would match the value
    1.5 with the member 1.
    """
    columns, column_indices = ["X"], np.arange(schema.n_features)
    for feature in np.flatnonzero(list(map(bool, schema.levels))).tolist():
        numbers = schema.get_category_numbers(feature)
        column_indices[feature] = schema.n_features + len(columns) - 1
        codes = graph.add_operator(
            "LabelEncoder",
            graph.add_operator("Gather", "X", [feature], axis=1),
            domain="ai.onnx.ml",
            keys_tensor=graph.create_tensor(numbers),
            values_tensor=graph.create_tensor(np.arange(len(numbers), dtype=np.float64)),
            default_tensor=graph.create_tensor(np.array([np.nan])),
        )
        columns.append(codes)
    return graph.add_operator("Concat", *columns, axis=1), column_indices


def _add_outputs(graph: GraphBuilder, tree_sum: TreeSum, schema: Schema) -> str:
    """Add the values or probabilities of `tree_sum`, and return their name.

    Their shape is (n_rows, n_outputs, n_classes), with one class for a regressor.
    """
    n_scores = tree_sum.n_scores
    n_iterations = len(tree_sum.trees) // n_scores
    # A power of two of at least the number of terms: division by it is exact, and no sum overflows.
    scale = 2.0 ** (n_iterations - 1).bit_length()
    scores = graph.add_operator(
        "Div", _add_sums(graph, tree_sum, schema, scale), tree_sum.divisor / scale
    )
    if tree_sum.rate != 1 or tree_sum.baseline.any():
        scores = graph.add_operator(
            "Add", graph.add_operator("Mul", scores, tree_sum.rate), tree_sum.baseline
        )
    if not has_raw_scores(tree_sum.link):
        return graph.add_operator("Exp", scores) if tree_sum.link == "log" else scores
    if n_scores == 1:  # the softmax of (0, log-odds) is the sigmoid
        scores = graph.add_operator("Mul", scores, [0.0, get_log_odds_factor(tree_sum.link)])
    return graph.add_operator("Softmax", scores, axis=2)


def _add_sums(graph: GraphBuilder, tree_sum: TreeSum, schema: Schema, scale: float) -> str:
    """Add the sums of the leaf values of `tree_sum`, divided by `scale`, and return their name.

    Their shape is (n_rows, n_outputs, n_classes or n_scores). An ONNX leaf holds one number. If a
    leaf has several values, it holds an index into a constant array of them. The gathered values of
    all trees are then summed for a block of rows at a time, to bound the memory.
    """
    trees, (rows, column_indices) = tree_sum.trees, _add_category_codes(graph, schema)
    values = np.concatenate([tree.value[tree.is_leaf] for tree in trees])
    values /= scale
    if values[0].size == 1:
        n_scores = tree_sum.n_scores
        sums = add_tree_ensemble(graph, trees, rows, column_indices, values.ravel(), n_scores)
        return graph.add_operator("Unsqueeze", sums, [1])

    def add_block_sums(graph: GraphBuilder, rows: str) -> str:
        indices = np.arange(len(values), dtype=np.float64)
        leaves = add_tree_ensemble(graph, trees, rows, column_indices, indices, len(trees))
        terms = graph.add_operator("Gather", values, graph.add_cast(leaves, np.int64))
        return graph.add_operator("ReduceSum", terms, [1], keepdims=0)

    if len(trees) == 1:
        return add_block_sums(graph, rows)
    max_block_rows = max(1, MAX_BLOCK_VALUES // (len(trees) * values[0].size))
    return _add_in_blocks(graph, add_block_sums, rows, max_block_rows, values.shape[1:])


def _add_in_blocks(
    graph: GraphBuilder,
    add_body: Callable[[GraphBuilder, str], str],
    rows: str,
    max_block_rows: int,
    row_shape: tuple[int, ...],
) -> str:
    """Apply `add_body` to equal blocks of the tensor `rows`, and return the name of the result.

    A block has at most `max_block_rows` rows. The result has shape (n_rows, *row_shape).
    """
    row_count = graph.add_operator("Shape", rows, end=1)
    last_row = graph.add_operator("Max", graph.add_operator("Sub", row_count, 1), 0)
    n_blocks = graph.add_operator("Add", graph.add_operator("Div", last_row, max_block_rows), 1)
    block_rows = graph.add_operator("Add", graph.add_operator("Div", last_row, n_blocks), 1)
    n_padding_rows = graph.add_operator(
        "Sub", graph.add_operator("Mul", n_blocks, block_rows), row_count
    )
    padded = graph.add_operator(
        "Pad", rows, graph.add_operator("Concat", [0, 0], n_padding_rows, [0], axis=0)
    )
    blocks = graph.add_operator(
        "Reshape", padded, graph.add_operator("Concat", n_blocks, block_rows, [-1], axis=0)
    )
    results = graph.add_operator("Reshape", graph.add_map(blocks, add_body), [-1, *row_shape])
    return graph.add_operator("Slice", results, [0], row_count)


def _convert_labels(classes: NumpyArray) -> NumpyArray:
    """Return `classes` in an ONNX dtype, or their indices if they are not numbers or strings."""
    if all(isinstance(label, str) for label in classes.tolist()):
        return classes.astype(object)
    if (numbers := to_numeric_labels(classes)) is None:
        return np.arange(len(classes))
    if numbers.dtype == object:
        raise ValueError(
            f"classes_ ranges from {classes[0]} to {classes[-1]}, which no numeric type of ONNX "
            "represents exactly. Convert y to strings and fit again."
        )
    return numbers
