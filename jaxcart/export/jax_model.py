"""`JaxModel`: a fitted model, or a stack of them, as a callable pytree of JAX arrays.

Pickles name this module, its classes and their fields. A new field needs a default that gives
the earlier behaviour, and a new format version.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcart.docstrings import inherit_docstring
from jaxcart.export.jax_nodes import (
    Splits,
    compute_residual,
    count_leaves,
    read_splits,
    select_models,
)
from jaxcart.export.jax_predict import (
    ACCELERATOR_LIMITS,
    CPU_LIMITS,
    ModelArrays,
    PredictionKernel,
    PredictionOptions,
    Residuals,
    compute_leaf_indices,
    compute_predictions,
    compute_probabilities,
    run_kernel,
    run_kernel_in_blocks,
)
from jaxcart.export.labels import to_numeric_labels
from jaxcart.export.tree_sum import Link
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.inputs.schema import Schema
from jaxcart.kernels.traverse import Subsets
from jaxcart.migration import FORMAT_VERSION, check_format_version
from jaxcart.outputs import is_jax_representable
from jaxcart.protocols import TreeModel
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.devices import (
    check_not_forked,
    get_default_device,
    get_first_device,
    is_accelerator,
)
from jaxcart.runtime.matrices import AnyMatrix, HostMatrix, to_dense_matrix, to_host_matrix
from jaxcart.runtime.settings import is_tracing, suspend_placement_rules, use_kernel_settings
from jaxcart.runtime.sharding import replicate_like

_SHARED_PARAMETERS = """Parameters
----------
X : array of shape (..., n_features), sparse matrix or data frame
    Numbers as ``encode`` returns them, with NaN for missing values, or any other input that the
    estimator accepts. A JAX array gives a JAX result. Other inputs give a NumPy result at float64
    accuracy, except inside a JAX transformation.
"""
_X64_ADVICE = "Call it on NumPy rows or a data frame, or turn jax_enable_x64 on."


class Comparands(NamedTuple):
    """The constants that rows of one float dtype are compared with.

    Thresholds and categories are stored as `to_sortable_bits`. With x64 off, JAX would narrow a
    64-bit array, so their last axis holds uint32 words: one for float32, two for float64.
    """

    thresholds: Array  # (n_nodes, n_words)
    # (n_categorical_features, n_categories, n_words): the number that stands for each category in
    # the rows, in ascending order, then at least one element of padding.
    levels: Array
    # (n_categorical_features, n_categories): this model's code for each of `levels`; -1 for a
    # category that only another model of the stack has, and in the padding.
    codes: Array


class NodeRecords(NamedTuple):
    """What a `Tree` knows of each node's training rows. A float64 is a last axis of two words."""

    n_rows: Array  # (n_nodes,): 0 in the padding
    weight: Array  # (n_nodes, 2)
    impurity: Array  # (n_nodes, 2)
    impurity_decrease: Array  # (n_nodes, 2)
    neighbours: Array  # (n_nodes, 2, 2)
    saw_missing: Array  # (n_nodes,)


@dataclass(frozen=True)
class Signature:
    """The static part of a `JaxModel`: its inputs and outputs. The models of a stack share it."""

    schema: Schema
    link: Link
    n_classes: tuple[int, ...]  # per output; empty for a regressor
    # The features by which training rows reach other leaves when they are rounded to float32.
    needs_float64: tuple[int, ...] = ()
    # Those of `fit_trees`, or None for a converted estimator. `JaxModel.limits` takes precedence.
    params: Hyperparameters | None = None
    # The (n_outputs, n_classes) labels if they need over 32 bits. `JaxModel.labels` then holds
    # class indices.
    wide_labels: tuple[tuple[float, ...], ...] | None = None
    has_wide_values: bool = False  # whether the predictions are beyond the range of float32
    # Implements `JaxModel.to_estimator` for `fit_trees`, since the estimators import this module.
    estimator_factory: "Callable[[JaxModel], TreeModel] | None" = None

    def __getstate__(self) -> dict[str, object]:
        """Return the fields, without the cached properties."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @cached_property
    def categorical_features(self) -> tuple[int, ...]:
        """The indices of the categorical features."""
        return tuple(index for index, levels in enumerate(self.schema.levels) if levels is not None)

    @cached_property
    def numeric_schema(self) -> Schema:
        """The schema of the matrix that `JaxModel.encode` returns, in which all are numbers."""
        schema = self.schema
        levels = tuple(
            tuple(range(len(categories))) if categories and kind != "number" else categories
            for kind, categories in zip(schema.kinds, schema.levels)
        )
        kinds = Schema.create_numeric(schema.n_features).kinds
        return replace(schema, names=None, labels=None, kinds=kinds, levels=levels)


@inherit_docstring(_SHARED_PARAMETERS)
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class JaxModel:
    """A fitted model, or a stack of them, as a pytree of JAX arrays. Call it to predict.

    ``to_jax()``, :func:`stack_models` and :func:`fit_trees` create one. It works under ``jit`` and
    ``vmap``, as an argument or as a constant. Its methods and properties are its interface, and its
    fields are not. A stack has ``shape``, ``len`` and indexing like an array of models, and those
    axes come first in every result.

    The node arrays are those of :class:`Tree`, padded with unreachable leaves of value 0. An
    ensemble's trees follow one another in them.

    Examples
    --------
    >>> import jax
    >>> from jaxcart import DecisionTreeClassifier
    >>> model = DecisionTreeClassifier().fit([[0], [1]], [3, 7]).to_jax()
    >>> X = model.encode([[0.9]])
    >>> jax.jit(model)(X).tolist(), model.predict_proba(X).tolist(), model.apply(X).tolist()
    ([7], [[0.0, 1.0]], [2])
    """

    # The nodes of all the trees are concatenated. In a stack, each array has the stack's axes
    # before the shape given here.
    roots: Array  # (n_trees,): the index of each tree's root
    links: Array  # (n_nodes, 2), as in `TraversalArrays`
    subsets: Subsets | None  # the categorical splits, if there are any
    float32: Comparands  # for JAX rows of float32 or narrower floats
    float64: Comparands  # for all other rows
    values: Array  # (n_nodes, n_outputs, n_classes)
    baseline: Array  # (n_scores,); this and the two scalars after it are those of `TreeSum`
    divisor: Array
    rate: Array
    labels: Array | None  # (n_outputs, n_classes); None for a regressor
    signature: Signature = field(metadata={"static": True})
    residuals: Residuals | None = None  # None if the float64 values are unknown
    # (n_nodes,): the class of least expected loss; -1 in a model of the stack that has no loss
    # matrix, and None if none has one.
    node_classes: Array | None = None
    next_tests: Array | None = None  # (n_nodes,), as in `TraversalArrays`
    importances: Array | None = None  # (n_features,); None in a pickle of version 1 or 2
    # Only `fit_trees` sets these two. Each limit is a float64, as two uint32 words.
    records: NodeRecords | None = None
    limits: dict[str, Array] | None = None

    def __call__(self, X: MatrixLike) -> AnyArray:
        """Return each row's value or label, or a non-numeric label's index in ``classes_``."""
        predictions = self._run_kernel(compute_predictions, X)
        if self.signature.wide_labels is None:
            return predictions
        labels = to_numeric_labels(np.array(self.signature.wide_labels, object))
        assert labels is not None
        if isinstance(predictions, np.ndarray):
            return labels[np.arange(len(labels)).squeeze(), predictions]
        if not is_jax_representable(labels):
            raise ValueError(
                f"The labels range from {labels.min()} to {labels.max()}, which JAX's dtypes do "
                f"not represent. {_X64_ADVICE} predict_proba needs neither."
            )
        output_offsets = np.arange(0, labels.size, labels.shape[1], dtype=np.int32).squeeze()
        with use_kernel_settings(jax.enable_x64.value):
            return jnp.take(labels, predictions + output_offsets)

    predict = __call__

    def predict_proba(self, X: MatrixLike) -> AnyArray | list[AnyArray]:
        """Return a classifier's probabilities: (..., n_classes), or a list with one per output."""
        if not (class_counts := self.signature.n_classes):
            raise TypeError("predict_proba needs a classifier, and this JaxModel is a regressor.")
        padded = self._run_kernel(compute_probabilities, X)
        probabilities = [padded[..., output, :count] for output, count in enumerate(class_counts)]
        return probabilities if len(probabilities) > 1 else probabilities[0]

    def apply(self, X: MatrixLike) -> AnyArray:
        """Return the index of each row's leaf: shape (...) for one tree, else (..., n_trees)."""
        return self._run_kernel(compute_leaf_indices, X)

    @suspend_placement_rules()
    def encode(self, X: MatrixLike) -> AnyArray:
        """Return `X` as a dense float matrix that can be passed to a jitted function.

        Numbers are unchanged, times become seconds, and other categories become their index. An
        unseen category becomes NaN.

        Parameters
        ----------
        X : array, sparse matrix or data frame
            Any input that the estimator accepts. A frame's column names are checked.
        """
        schema = self.signature.schema
        matrix = to_dense_matrix(schema.encode(X))
        # `Schema.encode` gives indices for numeric categories too, so convert those back.
        features = [k for k in self.signature.categorical_features if schema.kinds[k] == "number"]
        if not features:
            return matrix
        decoded = np.array(matrix, np.float64)
        for feature in features:
            codes = np.nan_to_num(decoded[:, feature], nan=-1).astype(np.intp)
            decoded[:, feature] = np.append(schema.get_category_numbers(feature), np.nan)[codes]
        return decoded

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stack; () for a single model."""
        return self.rate.shape

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len needs a stack, and this JaxModel is a single model, of shape ().")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["JaxModel"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: object) -> "JaxModel":
        """Return the models at `index`, which selects along `shape` as in an array."""
        return select_models(self, self.shape, index)

    @property
    def children_left(self) -> Array:
        """The (..., n_nodes) index of each node's left child; -1 at a leaf."""
        return self._read_splits().children_left

    @property
    def children_right(self) -> Array:
        """The (..., n_nodes) index of each node's right child; -1 at a leaf."""
        return self._read_splits().children_right

    @property
    def feature(self) -> Array:
        """The (..., n_nodes) index of the feature that each node splits on; -2 at a leaf."""
        return self._read_splits().feature

    @property
    def threshold(self) -> Array:
        """The (..., n_nodes) thresholds; -2 at a leaf, and NaN at a categorical split.

        They have JAX's default float type, and a row of that type goes left if it is not above.
        """
        return self._read_splits().threshold

    @property
    def missing_go_to_left(self) -> Array:
        """The (..., n_nodes) mask of the splits that send missing values left."""
        return self._read_splits().missing_go_to_left

    @property
    def value(self) -> Array:
        """The (..., n_nodes, n_outputs, n_classes) class fractions, or a regressor's prediction."""
        return self.values

    @property
    def n_leaves(self) -> Array:
        """The number of leaves of each model, in all its trees."""
        return count_leaves(self.roots, self.links)

    @property
    def feature_importances(self) -> Array:
        """The (..., n_features) ``feature_importances_`` of each model's estimator."""
        if self.importances is None:
            raise _create_old_pickle_error("feature_importances")
        return self.importances

    def replace_values(self, value: ArrayLike) -> "JaxModel":
        """Return a model with the same splits, whose nodes predict `value`.

        Gradients flow from its predictions to `value`.

        Parameters
        ----------
        value : array
            The new ``value``, of the same shape. Only the entries of leaves affect predictions.
        """
        if self.node_classes is not None:
            raise ValueError(
                "replace_values cannot update the predicted classes of a model that was fitted "
                "with loss_matrix. Convert an estimator with loss_matrix=None."
            )
        array = value if isinstance(value, jax.Array) else np.asarray(value)
        if array.shape != self.values.shape:
            raise ValueError(
                f"value must have shape {self.values.shape}, which ends in (n_nodes, n_outputs, "
                f"n_classes); got {array.shape}."
            )
        if not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
            raise TypeError(f"value must hold real numbers; got {array.dtype}.")
        # The last node stands for the trees that pad an ensemble, and must add nothing.
        is_padding = (np.arange(array.shape[-3]) == array.shape[-3] - 1)[:, None, None]
        dtype, residuals = self.values.dtype, self.residuals
        with use_kernel_settings():
            if isinstance(array, jax.Array):
                values = jnp.where(is_padding, 0, array.astype(dtype))
                if residuals is not None and residuals.values is not None:
                    residuals = residuals._replace(values=jnp.zeros_like(residuals.values))
                return replace(self, values=values, residuals=residuals)
            exact = np.where(is_padding, 0, array.astype(np.float64))
            if (np.isfinite(exact) & (np.abs(exact) > np.finfo(dtype).max)).any():
                raise ValueError(
                    f"value must be within the range of {dtype}; got {np.nanmax(np.abs(exact))}. "
                    "Create the model with jax_enable_x64 on."
                )
            if residuals is not None:
                residuals = residuals._replace(values=jnp.asarray(compute_residual(exact)))
            return replace(self, values=jnp.asarray(exact.astype(dtype)), residuals=residuals)

    @suspend_placement_rules()
    def to_estimator(self) -> TreeModel:
        """Return a single tree from :func:`fit_trees` as the fitted estimator with its parameters.

        That is a ``DecisionTreeRegressor`` or a ``DecisionTreeClassifier``, which every export and
        explanation takes.
        """
        if self.importances is None:
            raise _create_old_pickle_error("to_estimator")
        if self.signature.estimator_factory is None:
            raise TypeError(
                "to_estimator needs a model from fit_trees, and this one is from to_jax or "
                "stack_models. Use the estimator that it was converted from."
            )
        if self.shape:
            raise ValueError(
                f"to_estimator needs a single model; got a stack of shape {self.shape}. Index it "
                f"first, as in stack[{', '.join('0' * len(self.shape))}].to_estimator()."
            )
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            raise TypeError(
                "to_estimator needs the model's values, which are unknown under jit, vmap or "
                "grad. Return the model from the transformed function, and convert it outside."
            )
        return self.signature.estimator_factory(self)

    def _read_splits(self) -> Splits:
        """Return the splits, with the thresholds for rows of JAX's default float type."""
        comparands = self.float64 if jax.enable_x64.value else self.float32
        return read_splits(self.links, comparands.thresholds, self.subsets)

    def __repr__(self) -> str:
        # JAX's transformations also create models whose leaves are not arrays.
        arrays = {"roots": self.roots, "values": self.values}
        shapes = {name: getattr(array, "shape", None) for name, array in arrays.items()}
        return f"JaxModel(link={self.signature.link!r}, shapes={shapes})"

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields and the format version."""
        return {**vars(self), "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the fields in `state`. Those that it lacks keep their defaults."""
        state = dict(state)
        if (version := state.pop("_format_version", None)) is not None:
            check_format_version(version)
        vars(self).update(state)

    def _run_kernel(self, kernel: PredictionKernel, X: MatrixLike) -> AnyArray:
        """Return the result of `kernel` for `X`: in JAX for JAX rows or in a trace, else NumPy."""
        check_not_forked()
        parts = jax.tree.leaves(X) if isinstance(X, list | tuple) else [X]
        is_jax_input = any(isinstance(part, jax.Array) for part in parts)
        rows = self._read_jax_rows(X) if is_jax_input else self._read_host_rows(X)
        is_host_call = not (is_jax_input or is_tracing())
        result_dtype = "float64" if is_host_call or jax.enable_x64.value else "float32"
        uses_float32 = result_dtype == "float32" or self.values.dtype == np.float32
        if self.signature.has_wide_values and uses_float32 and kernel is not compute_leaf_indices:
            raise ValueError(
                "The model's values are beyond float32. Convert, load and call it with "
                "jax_enable_x64 on."
            )
        arrays = self._select_arrays(rows)
        options = PredictionOptions(
            self.signature.link,
            result_dtype,
            self.signature.categorical_features,
            ACCELERATOR_LIMITS if _is_on_accelerator(rows, self.links) else CPU_LIMITS,
        )
        if is_host_call:
            return run_kernel_in_blocks(kernel, options, arrays, to_host_matrix(rows))
        rows = to_dense_matrix(rows)
        with use_kernel_settings():
            if is_jax_input and isinstance(rows, jax.Array):
                arrays = replicate_like(rows, arrays)
            return run_kernel(kernel, options, arrays, rows)

    def _select_arrays(self, rows: AnyMatrix) -> ModelArrays:
        """Return the arrays that a kernel needs for `rows`, with the thresholds for their dtype."""
        is_jax_input, dtype = isinstance(rows, jax.Array), rows.dtype
        is_float32 = is_jax_input and jnp.issubdtype(dtype, np.floating) and dtype.itemsize <= 4
        comparands = self.float32 if is_float32 else self.float64
        return ModelArrays(
            roots=self.roots,
            links=self.links,
            subsets=self.subsets,
            thresholds=comparands.thresholds,
            category_keys=comparands.levels if is_jax_input else None,
            category_codes=comparands.codes,
            values=self.values,
            baseline=self.baseline,
            divisor=self.divisor,
            rate=self.rate,
            labels=self.labels,
            residuals=self.residuals,
            node_classes=self.node_classes,
            next_tests=self.next_tests,
        )

    def _read_jax_rows(self, X: MatrixLike) -> Array:
        """Validate `X`, a JAX array or a sequence that holds some, and return it as one array."""
        signature = self.signature
        if signature.needs_float64 and not jax.enable_x64.value:
            name = signature.schema.get_feature_name(signature.needs_float64[0])
            advice = (
                "Convert the model with the training rows as X to have them checked, or with "
                "allow_lossy=True to accept that."
                if signature.params is None
                else "Fit on float32 rows to predict on float32 rows."
            )
            raise ValueError(
                "With x64 off, JAX rounds rows to float32, which may send training rows to other "
                f"leaves by feature {name!r}. {_X64_ADVICE} {advice}"
            )
        rows = X if isinstance(X, jax.Array) else jnp.asarray(X)
        self._check_shape(rows.shape)
        if jnp.iscomplexobj(rows):
            raise ValueError(f"X has dtype {rows.dtype}. Complex data not supported.")
        return rows

    def _read_host_rows(self, X: MatrixLike) -> HostMatrix:
        """Return `X` in float64, with each category as its index in the signature's schema.

        A numeric array is taken to be encoded already, and may have any leading axes.
        """
        array = None if hasattr(X, "columns") else np.asanyarray(X)
        if array is None or not np.can_cast(array.dtype, np.longdouble):
            return to_host_matrix(self.signature.schema.encode(X)).astype(np.float64, copy=False)
        self._check_shape(array.shape)
        if not array.size:
            return np.zeros(array.shape)
        matrix = self.signature.numeric_schema.encode(array.reshape(-1, array.shape[-1]))
        return np.asarray(matrix, np.float64).reshape(array.shape)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise ValueError unless the last axis of `shape` has one element per feature."""
        n_features = self.signature.schema.n_features
        if shape[-1:] != (n_features,):
            raise ValueError(f"X must have shape (..., {n_features}); got {shape}.")


def _create_old_pickle_error(name: str) -> ValueError:
    """Return the error for the member `name`, whose data a model of an earlier release lacks."""
    return ValueError(
        f"{name} needs data that this JaxModel lacks, since jaxcart 0.2.0 or earlier pickled it. "
        "Convert the estimator again with to_jax(), or call fit_trees again."
    )


def _is_on_accelerator(*arrays: AnyMatrix) -> bool:
    """Return whether a call on `arrays` runs on an accelerator.

    The first array that is committed to a device decides, or else JAX's default device.
    """
    for array in arrays:
        if (
            isinstance(array, jax.Array)
            and not isinstance(array, jax.core.Tracer)
            and array.committed
        ):
            return is_accelerator(get_first_device(array))
    return is_accelerator(get_default_device())
