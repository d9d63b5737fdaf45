"""Converting node values to the results that callers receive: NumPy for NumPy, JAX for JAX."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import is_accelerator
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.runtime.sharding import shard_like
from jaxcart.tree.structure import Tree

_predicted_classes_by_tree: WeakKeyDictionary[Tree, NDArray[np.intp]] = WeakKeyDictionary()


def convert_output(X: object, result: NDArray[Any]) -> AnyArray:
    """Return `result` unchanged or, for a JAX `X`, on its devices in JAX's default float width."""
    return shard_like(X, _narrow_floats(result)) if isinstance(X, jax.Array) else result


def _narrow_floats(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` in JAX's default width. Raises ValueError where that would overflow."""
    if values.dtype != np.float64 or jax.enable_x64.value:
        return values
    try:
        with np.errstate(over="raise", under="ignore"):
            return values.astype(np.float32)
    except FloatingPointError:
        raise ValueError(
            "The results are beyond float32, the dtype for a JAX X with x64 off. Pass X as a NumPy "
            "array, or set jax_enable_x64."
        ) from None


def convert_labels(X: object, labels: NDArray[Any]) -> AnyArray:
    """Apply `convert_output` to `labels`, unless JAX cannot represent them exactly."""
    return (
        convert_output(X, labels)
        if isinstance(X, jax.Array) and is_jax_representable(labels)
        else labels
    )


def to_list(values: NDArray[Any]) -> list[Any]:
    """Return `values.tolist()`, but keep NumPy times that it would convert to integer ticks."""
    if values.dtype.kind not in "mM" or not isinstance(values.flat[0].item(), int):
        return values.tolist()
    return list(values) if values.ndim == 1 else list(map(list, values))


def gather_node_values(node_values: NDArray[Any], leaves: AnyArray) -> AnyArray:
    """Return `node_values[leaves]`; for JAX `leaves`, on their device in the default width."""
    if isinstance(leaves, np.ndarray):
        return node_values.take(leaves, axis=0)
    if not is_accelerator(leaves.device):  # jnp.take would compile for each row count
        return convert_output(leaves, node_values.take(np.asarray(leaves), axis=0))
    # Padded to a power of two, so that trees of similar size share one compilation.
    padded = np.resize(node_values, (1 << len(node_values).bit_length(), *node_values.shape[1:]))
    return jnp.take(_narrow_floats(padded), leaves, axis=0)


def gather_node_labels(labels: NDArray[Any], index: AnyArray) -> AnyArray:
    """Return `labels[index]`, in NumPy if JAX cannot represent `labels` exactly."""
    if isinstance(index, np.ndarray) or is_jax_representable(labels):
        return gather_node_values(labels, index)
    return gather_node_values(labels, np.asarray(index))


def is_jax_representable(labels: NDArray[Any]) -> bool:
    """Return whether a JAX array can hold `labels` exactly, under the current x64 setting."""
    if labels.dtype.kind not in "biuf":
        return False
    return np.array_equal(labels.astype(jax.dtypes.canonicalize_dtype(labels.dtype)), labels)


def split_by_output(
    probabilities: AnyArray, n_classes: NDArray[np.intp]
) -> AnyArray | list[AnyArray]:
    """Return `probabilities` in the layout of `predict_proba`, given each output's `n_classes`.

    The input has shape (n_rows, n_outputs, max_n_classes). The result is an array of shape (n_rows,
    n_classes), or a list of them for several outputs.
    """
    if len(n_classes) == 1:
        return probabilities[:, 0]
    return [probabilities[:, output, :count] for output, count in enumerate(n_classes.tolist())]


def compute_log_proba(probabilities: AnyArray) -> AnyArray:
    """Return the logarithm of `probabilities`, with -inf for 0 and no warning."""
    with np.errstate(divide="ignore"):
        return (
            np.log(probabilities)
            if isinstance(probabilities, np.ndarray)
            else jnp.log(probabilities)
        )


def find_majority_class(probabilities: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the first index on the last axis of `probabilities` that ties with the maximum."""
    by_class = np.ascontiguousarray(np.moveaxis(probabilities, -1, 0))  # short axes reduce slowly
    return (probabilities >= by_class.max(axis=0)[..., None] * (1 - TOLERANCE)).argmax(axis=-1)


def _find_predicted_classes(tree: Tree) -> NDArray[np.intp]:
    """Return each node's majority class or, if `tree` has losses, its first of least loss."""
    if tree.loss_matrix is None:
        return find_majority_class(tree.value)
    losses = tree.value @ tree.loss_matrix
    return (losses * (1 - TOLERANCE) <= losses.min(axis=-1, keepdims=True)).argmax(axis=-1)


def get_predicted_classes(tree: Tree) -> NDArray[np.intp]:
    """Return the class index that each node of `tree` predicts, with shape (n_nodes, n_outputs).

    The result is cached, since recomputing it adds 20% to a one-row `predict`.
    """
    class_indices = _predicted_classes_by_tree.get(tree)
    if class_indices is None:
        class_indices = _predicted_classes_by_tree[tree] = _find_predicted_classes(tree)
    return class_indices


def get_classes_per_output(model: object) -> list[NDArray[Any]]:
    """Return the labels of each output of the fitted `model`; an empty list for a regressor."""
    classes = getattr(model, "classes_", [])
    return classes if isinstance(classes, list) else [classes]


def decode_labels(class_indices: NDArray[np.intp], classes: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return the labels of the (n_rows, n_outputs) `class_indices`, as `predict` returns them.

    `classes` holds each output's labels. Outputs of different dtype kinds give an object array.
    """
    if len(classes) == 1:
        return classes[0].take(class_indices[:, 0])
    labels = [labels.take(class_indices[:, output]) for output, labels in enumerate(classes)]
    is_mixed = len({column.dtype.kind for column in labels}) > 1
    return np.stack(labels, axis=1, dtype=object if is_mixed else None)
