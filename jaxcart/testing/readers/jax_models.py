"""The reader of what `fit_trees` returns: a `JaxModel` of one tree, or of a stack of trees."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxcart.export.jax_model import Comparands, JaxModel
from jaxcart.functional.models import read_limit_parameters
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.targets import read_targets
from jaxcart.inputs.weights import read_weights
from jaxcart.runtime.matrices import to_dense_matrix
from jaxcart.testing.audit_case import AuditCase, NodeArrays
from jaxcart.testing.readers.parameters import create_case, normalize_hyperparameters


def read_jax_model(
    model: JaxModel, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> Iterator[AuditCase]:
    """Yield the case of each tree of `model`, which `fit_trees` grew on the other arguments."""
    schema, params, model = model.signature.schema, model.signature.params, jax.device_get(model)
    if params is None:
        raise TypeError(
            "model is a JaxModel that fit_trees did not return, so it lacks the parameters of its "
            "trees. Audit the estimator that it was converted from."
        )
    stack_shape = model.shape
    classes = tuple(map(np.arange, model.signature.n_classes)) or None
    is_shared = hasattr(X, "columns") or np.ndim(cast(ArrayLike, X)) <= 2
    features = to_dense_matrix(schema.encode(X)) if is_shared else X
    matrices = _broadcast_to_stack("X", features, stack_shape, 2)
    targets = _broadcast_to_stack("y", y, stack_shape, 1)
    if sample_weight is not None:
        weights = _broadcast_to_stack("sample_weight", sample_weight, stack_shape, 1)
    for index in np.ndindex(*stack_shape):
        matrix = matrices[index] if is_shared else schema.encode(matrices[index])
        weight = read_weights(None if sample_weight is None else weights[index], len(matrix))
        has_weight = np.ones(len(matrix), bool) if weight is None else weight > 0
        if targets.shape[-1:] != has_weight.shape:
            raise ValueError(
                f"y must have the {len(matrix)} rows of X along its last axis; got shape "
                f"{np.shape(y)}."
            )
        target = read_targets(np.where(has_weight, targets[index], 0), len(matrix))
        if classes and len(unknown := np.setdiff1d(target, classes[0])):
            raise ValueError(
                f"y must hold class codes from 0 to {len(classes[0]) - 1}; got {unknown[0]}."
            )
        tree = model[index]
        limits: dict[str, Any] = read_limit_parameters(tree)
        ccp_alpha = limits.pop("ccp_alpha", 0.0)
        case = create_case(
            _to_node_arrays(tree),
            Dataset(schema, matrix, target.astype(np.intp) if classes else target, classes, weight),
            normalize_hyperparameters(replace(params, **limits), int(has_weight.sum())),
        )
        tree_name = f"tree {', '.join(map(str, index))}" if index else ""
        yield replace(case, ccp_alpha=ccp_alpha, tree_name=tree_name)


def _broadcast_to_stack(
    name: str, values: object, stack_shape: tuple[int, ...], axis_count: int
) -> np.ndarray:
    """Broadcast the argument `name`, whose last `axis_count` axes are one tree's, to the stack."""
    array = np.asarray(values)
    try:
        return np.broadcast_to(array, (*stack_shape, *array.shape[-axis_count:]))
    except ValueError:
        raise ValueError(
            f"The leading axes of {name} must broadcast to the stack's shape {stack_shape}; got "
            f"shape {array.shape}."
        ) from None


def _to_node_arrays(model: JaxModel) -> NodeArrays:
    """Return the arrays of `model`, which is one tree on the host, without their padding.

    In `model.links`, a node has `2 * feature + missing_go_to_left` and its right child. Its left
    child is the next node, and a leaf is its own right child.
    """
    packed_feature, right = np.asarray(model.links, np.intp).T
    is_leaf, last_index = right == np.arange(len(right)), 0
    while last_index < right[last_index] < len(right):
        last_index = right[last_index]
    used = slice(last_index + 1)
    return NodeArrays(
        children_left=np.where(is_leaf, -1, np.arange(len(right)) + 1)[used],
        children_right=np.where(is_leaf, -1, right)[used],
        feature=packed_feature[used] >> 1,
        threshold=_decode_thresholds(model.float64)[used],
        missing_go_to_left=packed_feature[used] & 1,
        value=np.asarray(model.values)[used],
        float32_threshold=_decode_thresholds(model.float32)[used],
    )


def _decode_thresholds(comparands: Comparands) -> np.ndarray:
    """Return the thresholds of `comparands` as floats.

    Each is stored in 32-bit words, as the sign bit plus or minus the bits of its magnitude.
    """
    words = np.ascontiguousarray(comparands.thresholds)
    byte_count = words.shape[1] * words.itemsize
    bits = words.view(f"u{byte_count}")[:, 0]
    sign_bit = bits.dtype.type(1 << 8 * byte_count - 1)
    return np.where(bits >= sign_bit, bits - sign_bit, -bits).view(f"f{byte_count}")
