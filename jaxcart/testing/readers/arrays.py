"""The reader of a tree that another implementation grew: an object or a mapping of arrays.

An array of the wrong type or shape raises TypeError or ValueError here. Whether well-formed arrays
describe a tree is checked later, by `checks.structure`.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxcart.inputs.dataset import Dataset
from jaxcart.testing.audit_case import Indices, Mask, NodeArrays

REQUIRED_ARRAYS = "children_left", "children_right", "feature", "threshold"
OPTIONAL_ARRAYS = "missing_go_to_left", "n_node_samples", "weighted_n_node_samples", "impurity"


def read_node_arrays(tree: object, data: Dataset) -> NodeArrays:
    """Return the arrays of `tree`, which was grown on `data`."""
    if absent := [name for name in REQUIRED_ARRAYS if _get_array(tree, name) is None]:
        hint = " Pass its tree_, or call audit." * hasattr(tree, "tree_")
        raise TypeError(
            f"tree must have {', '.join(REQUIRED_ARRAYS)} as attributes or keys; got a "
            f"{type(tree).__name__} without {', '.join(absent)}.{hint}"
        )
    arrays = {
        name: _to_floats(name, values)
        for name in REQUIRED_ARRAYS + OPTIONAL_ARRAYS
        if (values := _get_array(tree, name)) is not None
    }
    shape = arrays["children_left"].shape
    if len(shape) != 1 or not shape[0]:
        raise ValueError(
            f"children_left must have shape (nodes,), with at least one node; got shape {shape}."
        )
    for name, array in arrays.items():
        if array.shape != shape:
            raise ValueError(
                f"{name} must have the shape of children_left, {shape}; got shape {array.shape}."
            )
    left, right = (_to_integers(name, arrays[name]) for name in REQUIRED_ARRAYS[:2])
    is_leaf = (left < 0) & (right < 0)
    counts, missing_go_to_left = arrays.get("n_node_samples"), arrays.get("missing_go_to_left")
    nodes = NodeArrays(
        children_left=left,
        children_right=right,
        feature=_to_integers("feature", np.where(is_leaf, -1, arrays["feature"])),
        threshold=arrays["threshold"],
        missing_go_to_left=None if missing_go_to_left is None else missing_go_to_left > 0,
        value=None,
        n_node_samples=None if counts is None else _to_integers("n_node_samples", counts),
        weighted_n_node_samples=arrays.get("weighted_n_node_samples"),
        impurity=arrays.get("impurity"),
        root=_find_root(left, right, is_leaf),
    )
    value = _get_array(tree, "value")
    return nodes if value is None else _add_values(nodes, value, is_leaf, data)


def _get_array(tree: object, name: str) -> object:
    """Return the key or the attribute `name` of `tree`, or None if it has none."""
    return tree.get(name) if isinstance(tree, Mapping) else getattr(tree, name, None)


def _to_array(name: str, values: object) -> np.ndarray:
    """Return `values`, the array called `name`, as a NumPy array."""
    try:
        return np.asarray(values)
    except ValueError:
        raise ValueError(f"The entries of {name} must all have the same shape.") from None


def _to_floats(name: str, values: object) -> np.ndarray:
    """Return `values`, the array called `name`, as floats. None becomes NaN.

    A float dtype is kept, since it determines how much rounding the checks accept.
    """
    array = _to_array(name, values)
    if array.dtype.kind == "f":
        return array
    for element in array.ravel().tolist() if array.dtype.kind not in "biu" else ():
        is_number = hasattr(element, "__float__") and not isinstance(element, str | complex)
        if element is not None and not is_number:
            raise TypeError(f"{name} must be a sequence of numbers; got {element!r}.")
    return array.astype(np.float64)


def _to_integers(name: str, array: np.ndarray) -> Indices:
    """Return the floats `array`, which is called `name`, as integers. NaN becomes -1."""
    array = np.where(np.isnan(array), -1, array).astype(np.float64)
    is_valid = (array == array.round()) & (np.abs(array) <= 2**53)
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"{name}[{index}] must be an integer of at most 2**53; got {array[index]}."
        )
    return array.astype(np.intp)


def _find_root(left: Indices, right: Indices, is_leaf: Mask) -> int:
    """Return the first split node that is no node's child.

    If there is none, the arrays have a cycle or no split: return the first split node, or 0.
    """
    is_root = ~is_leaf & ~np.isin(np.arange(len(left)), [left, right])
    return int((is_root if is_root.any() else ~is_leaf).argmax())


def _add_values(nodes: NodeArrays, value: object, is_leaf: Mask, data: Dataset) -> NodeArrays:
    """Return `nodes` with `value`, as (node, output, class) numbers or as (node, output) labels."""
    entries = value if isinstance(value, list | tuple) else _to_array("value", value)
    node_count, output_count = len(is_leaf), data.y.shape[1]
    entry_count = len(entries) if getattr(entries, "ndim", 1) else f"a {type(value).__name__}"
    if entry_count != node_count:
        raise ValueError(f"value must be a sequence of {node_count} entries; got {entry_count}.")
    # Many implementations store None or NaN at every split node.
    if all(_is_placeholder(entries[index]) for index in np.flatnonzero(~is_leaf)):
        nodes = replace(nodes, has_split_values=False)
    first_leaf = entries[int(is_leaf.argmax())]
    array = _to_array(
        "value",
        [e if nodes.has_split_values or leaf else first_leaf for e, leaf in zip(entries, is_leaf)],
    )

    entry_shape, class_count = array.shape[1:], max(data.n_classes or [1])
    is_scalar_by_output = entry_shape == (output_count,) or (output_count == 1 and not entry_shape)
    if data.classes is None:
        if is_scalar_by_output or entry_shape == (output_count, 1):
            return replace(nodes, value=_to_floats("value", array).reshape(-1, output_count, 1))
        raise ValueError(
            f"value must have shape (nodes,), (nodes, outputs) or (nodes, outputs, 1) in "
            f"regression, and y has {output_count} output(s); got shape {array.shape}."
        )
    if output_count == 1 and len(entry_shape) == 1 and entry_shape[0] >= class_count:
        array = array[:, None]
    elif is_scalar_by_output:
        return replace(nodes, label=array.astype(object).reshape(-1, output_count))
    if array.ndim != 3 or array.shape[1] != output_count or array.shape[2] < class_count:
        raise ValueError(
            f"value must hold labels, or have shape (nodes, classes) or (nodes, outputs, classes), "
            f"and y has {output_count} output(s) and {class_count} classes; got shape "
            f"{(node_count, *entry_shape)}."
        )
    # Surplus columns can be attributed to classes only if the labels are the first column indices.
    if array.shape[2] > class_count and any(
        labels.tolist() != list(range(len(labels))) for labels in data.classes
    ):
        raise ValueError(
            f"value has {array.shape[2]} columns, but y has {class_count} classes. If y holds "
            f"class codes, pass n_classes={array.shape[2]}."
        )
    return replace(nodes, value=_to_floats("value", array))


def _is_placeholder(entry: object) -> bool:
    """Return whether the `entry` of `value` is None or NaN in every element."""
    return all(x is None or x != x for x in np.asarray(entry, object).flat)
