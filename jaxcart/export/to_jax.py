"""Packing fitted estimators into a `JaxModel`.

Each model is packed into NumPy arrays of a common padded size. These are stacked and then put on
the device. A single model is a stack of one whose leading axis is dropped.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxcart.export.float32_errors import convert_to_float32
from jaxcart.export.jax_model import Comparands, JaxModel, Signature
from jaxcart.export.jax_nodes import compute_residual
from jaxcart.export.jax_predict import Residuals
from jaxcart.export.labels import to_numeric_labels
from jaxcart.export.ordered_splits import get_export_tree_sum
from jaxcart.export.tree_sum import TreeSum
from jaxcart.inputs.columns import sort_category_values
from jaxcart.inputs.constraints import BOOLEAN
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.kernels.traverse import Subsets
from jaxcart.outputs import get_classes_per_output, get_predicted_classes
from jaxcart.protocols import Model
from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.devices import DeviceSpec, check_not_forked, resolve_devices
from jaxcart.runtime.floats import to_sortable_bits_in_place
from jaxcart.runtime.settings import suspend_placement_rules
from jaxcart.tree.node_arrays import build_surrogate_traversal_arrays, get_root_indices
from jaxcart.tree.structure import Tree
from jaxcart.tree.surrogates import Surrogates

# A NumPy array in a field that is annotated as a JAX array, which it becomes in `_put_model`.
type _HostLeaf = Any

_PADDING_KEY = np.iinfo(np.uint32).max  # sorts after every category


class _StackSizes(NamedTuple):
    """The sizes that every model of a stack is padded to."""

    n_trees: int
    n_nodes: int  # of all the trees together, counting each surrogate split as one
    n_category_entries: int  # of all the categorical splits together
    has_surrogates: bool


def to_jax(model: Model, X: MatrixLike, allow_lossy: bool) -> JaxModel:
    """Return `model` as a `JaxModel`. The estimators' `to_jax` documents the parameters."""
    BOOLEAN.check("allow_lossy", allow_lossy, "to_jax")
    stack = _build_stack([model], X, allow_lossy)
    return _put_model(jax.tree.map(lambda array: array[0], stack), model.device)


def stack_models(
    models: Iterable[Model], X: MatrixLike = None, *, allow_lossy: bool = False
) -> JaxModel:
    """Return fitted estimators as one :class:`JaxModel`, whose results have an axis of models.

    ``stack_models(models)(X)`` has the shape that ``batched_r2`` takes as ``y_pred``.

    Parameters
    ----------
    models : iterable of fitted jaxcart estimators
        They must have the same columns, outputs and classes, but may differ in size and in the
        categories that they saw.
    X : array, sparse matrix, data frame or None
        Rows that must reach the same leaves in float32, as in ``to_jax``.
    allow_lossy : bool
        Accept float32 rows with x64 off even if rounding sends some to other leaves.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxcart import DecisionTreeRegressor, stack_models
    >>> models = [DecisionTreeRegressor().fit([[0], [1]], y) for y in ([2, 6], [3, 4])]
    >>> stack_models(models)(np.array([[0.9]])).tolist()
    [[6.0], [4.0]]
    """
    BOOLEAN.check("allow_lossy", allow_lossy, "stack_models")
    models = list(models)
    if not models:
        raise ValueError("models must hold at least one fitted estimator; got an empty iterable.")
    return _put_model(_build_stack(models, X, allow_lossy), models[0].device)


@suspend_placement_rules()
def _put_model(model: JaxModel, device: DeviceSpec) -> JaxModel:
    """Return `model` in JAX arrays on `device`. With None, they follow the rows of each call."""
    check_not_forked()
    return jax.device_put(model, None if device is None else resolve_devices(device)[0])


def _build_stack(models: list[Model], X: MatrixLike, allow_lossy: bool) -> JaxModel:
    """Return `models` as one `JaxModel` of NumPy arrays, with a leading axis of models."""
    tree_sums = list(map(get_export_tree_sum, models))
    _check_stackable(models, tree_sums)
    classes = get_classes_per_output(models[0])
    schema = _merge_schemas(models)
    conversions = [convert_to_float32(*pair, X) for pair in zip(models, tree_sums)]
    lossy_features = _find_merged_categories(schema).union(*(errors for _, errors in conversions))
    labels, wide_labels = _pack_labels(classes) if classes else (None, None)
    signature = Signature(
        schema,
        tree_sums[0].link,
        tuple(map(len, classes)),
        needs_float64=() if allow_lossy else tuple(sorted(lossy_features)),
        wide_labels=wide_labels,
        has_wide_values=any(map(_is_beyond_float32, tree_sums)),
    )
    if signature.has_wide_values and not jax.enable_x64.value:
        raise ValueError(
            "The model's values are beyond float32. Convert it with jax_enable_x64 on."
        )
    ensembles = [tree_sum.trees for tree_sum in tree_sums]
    sizes = _get_stack_sizes(ensembles)
    packed_models = [
        _pack_model(tree_sum, conversion.trees, model.schema_, signature, labels, sizes)
        for model, tree_sum, conversion in zip(models, tree_sums, conversions)
    ]
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *packed_models)
    stack = replace(stack, node_classes=_pack_node_classes(tree_sums, sizes.n_nodes))
    residuals: list[_HostLeaf] = [
        compute_residual(np.asarray(array)) for array in (stack.values, stack.baseline, stack.rate)
    ]
    values, baseline, rate = residuals
    importances: _HostLeaf = np.stack(list(map(_get_importances, models)))
    return replace(
        stack,
        residuals=Residuals(values if values.any() else None, baseline, rate),
        importances=importances,
    )


def _check_stackable(models: list[Model], tree_sums: list[TreeSum]) -> None:
    """Raise ValueError unless all `models` have the same inputs and outputs."""

    def describe_interface(model: Model, tree_sum: TreeSum) -> dict[str, object]:
        schema = model.schema_
        return {
            "column names": schema.display_names,
            "column kinds": schema.kinds,
            "categorical features": [k for k, x in enumerate(schema.levels) if x is not None],
            "features with a time zone": schema.zoned or (),
            "kind of prediction": tree_sum.link,
            "number of outputs": tree_sum.n_outputs,
            "classes": [labels.tolist() for labels in get_classes_per_output(model)],
        }

    expected = describe_interface(models[0], tree_sums[0])
    for index, pair in enumerate(zip(models, tree_sums)):
        for name, actual in describe_interface(*pair).items():
            if actual != expected[name]:
                raise ValueError(
                    f"models[{index}] must have the same {name} as models[0], "
                    f"{expected[name]!r:.200}; got {actual!r:.200}."
                )


def _merge_schemas(models: list[Model]) -> Schema:
    """Return the schema of the first of `models`, with the categories of all of them."""
    schemas = {model.schema_ for model in models}
    first, levels = models[0].schema_, list(models[0].schema_.levels)
    for feature, variants in enumerate(zip(*(schema.levels for schema in schemas))):
        # Shared categories keep their codes, unless they are numbers, which the kernels search.
        if variants[0] is not None and (first.kinds[feature] == "number" or len(set(variants)) > 1):
            levels[feature] = sort_category_values(set().union(*variants))
    return replace(first, levels=tuple(levels), ordered=())


@np.errstate(over="ignore", under="ignore")
def _cast_category_numbers(schema: Schema, feature: int, dtype: DTypeLike) -> NumpyArray:
    """Return a new array of the numbers that stand for the categories of `feature`, in `dtype`."""
    return schema.get_category_numbers(feature).astype(dtype)


def _find_merged_categories(schema: Schema) -> set[int]:
    """Return the indices of the features of `schema` with categories that are equal in float32."""
    rounded = {
        feature: _cast_category_numbers(schema, feature, np.float32)
        for feature, categories in enumerate(schema.levels)
        if categories
    }
    return {feature for feature, numbers in rounded.items() if (numbers[1:] == numbers[:-1]).any()}


def _is_beyond_float32(tree_sum: TreeSum) -> bool:
    """Return whether the values of `tree_sum` may overflow float32, or underflow in it."""
    max_terms = np.array([np.abs(tree.value).max() for tree in tree_sum.trees])
    max_baseline, float32 = np.abs(tree_sum.baseline).max(), np.finfo(np.float32)
    max_value = max(max_terms.max(), max_baseline)
    max_score = max_baseline + tree_sum.rate * (max_terms / tree_sum.divisor).sum()
    if tree_sum.link == "log":  # the sum of all the largest terms is too loose a bound for `exp`
        return bool(max_baseline > np.log(float32.eps / float32.tiny))
    overflows = max(max_value, max_score, tree_sum.rate) > float32.max
    return bool(overflows or 0 < max_value < float32.tiny / float32.eps)


def _get_importances(model: Model) -> _HostLeaf:
    """Return the feature importances of `model`, or NaN if its targets' range leaves it none."""
    try:
        return model.feature_importances_
    except ValueError:
        return np.full(model.n_features_in_, np.nan)


def _get_stack_sizes(ensembles: Sequence[Sequence[Tree]]) -> _StackSizes:
    """Return the sizes of a stack whose models have the trees in `ensembles`."""
    surrogates = [
        [table for tree in trees if (table := tree.routing_surrogates)] for trees in ensembles
    ]
    splits: list[list[Tree | Surrogates]] = [[*a, *b] for a, b in zip(ensembles, surrogates)]
    return _StackSizes(
        max(map(len, ensembles)),
        _get_padded_size(sum(len(table.feature) for table in tables) for tables in splits),
        _get_padded_size(sum(len(table.category_codes) for table in tables) for tables in splits),
        any(surrogates),
    )


def _get_padded_size(sizes: Iterable[int]) -> int:
    """Return the smallest power of two that is greater than all `sizes`.

    Similar models then share a compilation, and each has at least one element of padding.
    """
    return 1 << max(sizes).bit_length()


def _pack_model(
    tree_sum: TreeSum,
    float32_trees: Sequence[Tree],
    schema: Schema,
    signature: Signature,
    labels: _HostLeaf,
    sizes: _StackSizes,
) -> JaxModel:
    """Return `tree_sum` as a `JaxModel` of NumPy arrays that are padded to `sizes`.

    `float32_trees` are its trees with thresholds for float32 rows. `schema` is this model's, and
    `signature` the stack's. The padding nodes are leaves of value 0, and the last of them is the
    root of each padding tree.
    """
    trees, n_nodes = tree_sum.trees, sizes.n_nodes
    nodes32 = build_surrogate_traversal_arrays(float32_trees, np.float32)
    nodes64 = build_surrogate_traversal_arrays(trees, np.float64)
    links = _pad_array(nodes64.links, n_nodes, 0)
    # A leaf is its own right child.
    links[len(nodes64.links) :, 1] = np.arange(len(nodes64.links), n_nodes)
    subsets = None
    if sizes.n_category_entries > 1:  # some model of the stack has a categorical split
        offsets, entries = nodes64.subsets or np.zeros((2, 1), np.uint32)
        subsets = Subsets(
            _pad_array(offsets, n_nodes + 1, offsets[-1]),
            _pad_array(entries, sizes.n_category_entries, 0),
        )
    next_tests = None
    if sizes.has_surrogates:
        tests = np.zeros(0, np.uint32) if nodes64.next_tests is None else nodes64.next_tests
        next_tests = _pad_array(tests, n_nodes, 0)
    thresholds32, thresholds64 = (_pad_array(x.threshold, n_nodes, 0) for x in (nodes32, nodes64))
    formula: dict[str, _HostLeaf] = {
        "baseline": tree_sum.baseline,
        "divisor": np.float64(tree_sum.divisor),
        "rate": np.float64(tree_sum.rate),
    }
    return JaxModel(
        roots=_pad_array(get_root_indices(trees).view(np.uint32), sizes.n_trees, n_nodes - 1),
        links=links,
        subsets=subsets,
        float32=_pack_comparands(thresholds32, schema, signature, np.float32),
        float64=_pack_comparands(thresholds64, schema, signature, np.float64),
        values=_pad_array(np.concatenate([tree.value for tree in trees]), n_nodes, 0),
        labels=labels,
        signature=signature,
        next_tests=next_tests,
        **formula,
    )


def _pack_node_classes(tree_sums: list[TreeSum], n_nodes: int) -> _HostLeaf:
    """Return `JaxModel.node_classes` for the stack of `tree_sums`, padded to `n_nodes`."""
    trees = [tree_sum.trees[0] for tree_sum in tree_sums]
    if all(tree.loss_matrix is None for tree in trees):
        return None
    node_classes = np.full((len(trees), n_nodes), -1, np.int32)
    for row, tree in zip(node_classes, trees):
        if tree.loss_matrix is not None:
            row[: tree.node_count] = get_predicted_classes(tree)[:, 0]
    return node_classes


def _pack_comparands(
    thresholds: NumpyArray, schema: Schema, signature: Signature, dtype: DTypeLike
) -> Comparands:
    """Return the `Comparands` for rows of `dtype`, given `thresholds` as sortable bits.

    They map each category of the stack's `signature` to its code in the model's own `schema`.
    """
    features, stack_schema = signature.categorical_features, signature.schema
    stack_categories = [stack_schema.levels[feature] or () for feature in features]
    shape = len(features), _get_padded_size([0, *map(len, stack_categories)])
    keys: _HostLeaf = np.full((*shape, thresholds.itemsize // 4), _PADDING_KEY, np.uint32)
    codes: _HostLeaf = np.full(shape, -1, np.int32)
    for index, (feature, categories) in enumerate(zip(features, stack_categories)):
        count, code_map = len(categories), schema.category_code_maps[feature]
        assert code_map is not None
        numbers = _cast_category_numbers(stack_schema, feature, dtype)
        bits = to_sortable_bits_in_place(numbers, np.zeros(count, bool))
        keys[index, :count] = _split_into_words(bits)
        codes[index, :count] = np.nan_to_num([code_map[value] for value in categories], nan=-1)
    return Comparands(_split_into_words(thresholds), keys, codes)


def _pack_labels(
    classes: list[NumpyArray],
) -> tuple[NumpyArray, tuple[tuple[float, ...], ...] | None]:
    """Return `JaxModel.labels` and `Signature.wide_labels` for the `classes` of each output.

    An output with non-numeric labels gets class indices instead. An output with fewer classes than
    the others is padded by repeating its labels.
    """
    n_classes = max(map(len, classes))
    rows = [
        np.resize(np.arange(len(labels)) if numbers is None else numbers, n_classes)
        for labels, numbers in zip(classes, map(to_numeric_labels, classes))
    ]
    matrix, exact_labels = np.stack(rows), [row.tolist() for row in rows]
    if matrix.dtype != object:
        with np.errstate(over="ignore"):
            narrowed = matrix.astype(f"{matrix.dtype.kind}{min(4, matrix.itemsize)}")
        if narrowed.tolist() == exact_labels:
            return matrix, None
    indices = np.tile(np.arange(n_classes, dtype=np.int32), (len(classes), 1))
    return indices, tuple(map(tuple, exact_labels))


def _split_into_words(bits: NumpyArray) -> _HostLeaf:
    """Return the vector `bits`, of 32-bit or 64-bit integers, with a last axis of uint32 words."""
    return bits.view(np.uint32).reshape(len(bits), bits.itemsize // 4)


def _pad_array(array: AnyArray, length: int, fill_value: ArrayLike) -> _HostLeaf:
    """Return a copy of `array` whose first axis is extended to `length` with `fill_value`."""
    padded = np.full((length, *array.shape[1:]), fill_value, array.dtype)
    padded[: len(array)] = array
    return padded
