"""The row-sized computations of a boosting iteration.

Each kernel is written once. `RowExecutor` calls it on NumPy arrays for a CPU, and compiles it with
JAX for an accelerator, where no row-sized array is then transferred during an iteration.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcart.cache import cached_jit
from jaxcart.ensembles.boosting.grouped_statistics import RowGroups, create_reducer
from jaxcart.ensembles.boosting.losses import LeafUpdateInputs, Loss, NewtonLoss
from jaxcart.inputs.matrix import Matrix
from jaxcart.kernels.primitives.random import SPLITMIX_INCREMENT, mix_bits
from jaxcart.runtime.arrays import AnyArray, get_array_namespace
from jaxcart.runtime.devices import Device, is_accelerator
from jaxcart.runtime.matrices import to_dense_matrix, to_host_matrix

# Each row's leaf in each tree: shape (n_scores, n_rows), or on the host one array per score.
type LeafIndices = AnyArray | Sequence[AnyArray]


@cache
def _compile_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return the jitted version of `kernel`. All fits share it, and thus its compiled programs."""
    return cached_jit(kernel)


class RowExecutor:
    """Runs this module's kernels on `device`, and transfers their arguments and results."""

    def __init__(self, device: Device) -> None:
        self.device, self.is_accelerator = device, is_accelerator(device)

    def run_kernel[**P, R](self, kernel: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `kernel(*args, **kwargs)`, computed by NumPy or by a compiled program."""
        return (_compile_kernel(kernel) if self.is_accelerator else kernel)(*args, **kwargs)

    def to_device[T](self, arrays: T) -> T:
        """Return the pytree `arrays` as the kernels take it. On a CPU it is unchanged."""
        return jax.device_put(arrays, self.device) if self.is_accelerator else arrays

    def convert_matrix(self, X: Matrix) -> Matrix:
        """Return `X` as a JAX array on the accelerator, or as a NumPy or CSR array for a CPU."""
        return self.to_device(to_dense_matrix(X)) if self.is_accelerator else to_host_matrix(X)

    def to_host(self, arrays: object) -> Any:
        """Return the pytree `arrays` with NumPy arrays as its leaves."""
        return jax.device_get(arrays) if self.is_accelerator else arrays


class BoostingRows(NamedTuple):
    """The arrays that are constant during a fit, of shape (n_rows,)."""

    y: AnyArray
    weight: AnyArray | None  # zero for validation rows; None for weights of 1
    validation_weight: AnyArray | None  # zero for training rows; None without early stopping
    total_weight: AnyArray | None  # scalar: the sum of `weight`


class RowSample(NamedTuple):
    """The rows of one iteration, as weights of shape (n_rows,) that are zero for other rows."""

    in_bag_weight: AnyArray | None  # None for all rows, with weights of 1
    out_of_bag_weight: AnyArray | None  # None without subsampling


class GradientBatch(NamedTuple):
    """The result of `compute_gradients` for a batch of scores."""

    loss: Loss  # specialized for the iteration, after `Loss.drop_gradient_inputs`
    negative_gradients: list[AnyArray]  # one (n_rows, 1) array per score: the targets of its tree
    is_finite: AnyArray  # scalar: whether the gradients of all in-bag rows are finite
    # The trees' row weights: the in-bag weights, times `Loss.compute_tree_weight` if it has one.
    tree_weight: AnyArray | None


class BatchLeafInputs(NamedTuple):
    """The fields of `LeafUpdateInputs` that differ between the scores of a batch."""

    mean_negative_gradients: AnyArray  # (n_scores, n_nodes)
    node_weights: AnyArray  # (n_scores, n_nodes)
    leaves: LeafIndices
    raw_predictions: AnyArray  # (n_scores, n_rows)
    negative_gradients: list[AnyArray]  # one (n_rows, 1) array per score
    mean_hessians: AnyArray | None  # (n_scores, n_nodes); always None on an accelerator


def sample_rows(rows: BoostingRows, seed: np.uint64, sample_size: np.int64) -> RowSample:
    """Return `sample_size` of the `rows` with nonzero weight, drawn without replacement.

    The sample is the rows with the smallest hashes of (`seed`, row index), which are distinct. The
    index counts only rows of nonzero weight, so a zero weight acts like removing the row.
    """
    xp, weight = get_array_namespace(rows.y), rows.weight
    if weight is None:
        hashes = mix_bits(seed + xp.arange(len(rows.y), dtype=np.uint64) * SPLITMIX_INCREMENT)
    else:
        is_nonzero = weight > 0
        hashes = mix_bits(seed + (is_nonzero.cumsum() - 1).astype(np.uint64) * SPLITMIX_INCREMENT)
        hashes |= is_nonzero.astype(np.uint64) - np.uint64(1)  # the maximum for zero-weight rows
    ordered = np.partition(hashes, sample_size - 1) if xp is np else xp.sort(hashes)
    is_drawn = (hashes <= ordered[sample_size - 1]).astype(np.float64)
    if weight is None:
        return RowSample(is_drawn, 1 - is_drawn)
    return RowSample(is_drawn * weight, (1 - is_drawn) * weight)


def compute_gradients(
    loss: Loss,
    rows: BoostingRows,
    summary: AnyArray,
    raw_predictions: AnyArray,
    first_score: int | None,
    sample: RowSample,
) -> GradientBatch:
    """Return the negative gradients of `loss` for a batch of scores.

    `raw_predictions`, of shape (batch_size, n_rows), holds the scores from index `first_score` on.
    That is None for the first batch. `summary` is `Loss.summarize_predictions` of all scores.
    """
    loss = loss.specialize_for_iteration(rows.y, summary, rows.weight)
    y = rows.y if first_score is None else rows.y - first_score
    negative_gradients = loss.compute_negative_gradient(y, raw_predictions)
    xp, weight = get_array_namespace(raw_predictions), sample.in_bag_weight
    tree_weight = weight
    if loss.has_weighted_trees:
        factor = loss.compute_tree_weight(negative_gradients[0], raw_predictions[0])
        negative_gradients = negative_gradients / factor
        tree_weight = factor if weight is None else xp.where(weight > 0, weight * factor, 0)
    is_finite = xp.isfinite(negative_gradients)
    if weight is not None:
        is_finite |= weight == 0
    if loss.has_weighted_trees:
        is_finite &= xp.isfinite(xp.sum(tree_weight))
    loss = loss.drop_gradient_inputs()  # an accelerator would copy them to the result
    return GradientBatch(loss, list(negative_gradients[:, :, None]), is_finite.all(), tree_weight)


def sum_hessians(gradients: GradientBatch) -> AnyArray:
    """Return `Loss.compute_total_hessian` for each score in `gradients`, shape (n_scores,)."""

    def sum_score(targets: AnyArray) -> AnyArray:
        return gradients.loss.compute_total_hessian(targets[:, 0], gradients.tree_weight)

    if get_array_namespace(gradients.negative_gradients[0]) is np:
        return np.array(list(map(sum_score, gradients.negative_gradients)))
    return jax.vmap(sum_score)(jnp.stack(gradients.negative_gradients))


def sum_leaf_weights(weight: AnyArray, leaves: LeafIndices, node_array: AnyArray) -> AnyArray:
    """Return the total `weight` of each of one tree's `leaves`, as long as `node_array[0]`."""
    groups = RowGroups(leaves[0], node_array[0])
    return create_reducer(weight, weight, groups).compute_total_weight()


def _map_scores(
    function: Callable[..., AnyArray],
    batch: BatchLeafInputs,
    y: AnyArray,
    weight: AnyArray | None,
    *node_arrays: AnyArray,
) -> AnyArray:
    """Call `function` on the `LeafUpdateInputs` of each score in `batch`, and stack the results.

    Each of `node_arrays` has shape (n_scores, n_nodes), and gives `function` one more argument.
    """

    def apply_to_score(
        node_mean: AnyArray,
        node_weight: AnyArray,
        leaves: AnyArray,
        raw_predictions: AnyArray,
        negative_gradient: AnyArray,
        hessian: AnyArray | None,
        *args: AnyArray,
    ) -> AnyArray:
        inputs = LeafUpdateInputs(
            node_mean,
            node_weight,
            leaves,
            raw_predictions,
            negative_gradient[:, 0],
            y,
            weight,
            hessian,
        )
        return function(inputs, *args)

    if get_array_namespace(y) is np:
        hessians = repeat(None) if batch.mean_hessians is None else batch.mean_hessians
        return np.array(list(map(apply_to_score, *batch[:-1], hessians, *node_arrays)))
    arrays: Any = (*batch[:-2], jnp.stack(batch.negative_gradients), None, *node_arrays)
    return jax.vmap(apply_to_score)(*arrays)


def compute_leaf_values(
    loss: Loss,
    batch: BatchLeafInputs,
    y: AnyArray,
    weight: AnyArray | None,
    penalties: AnyArray | None,
) -> AnyArray:
    """Return the steps of `loss` for each score in `batch`, shape (n_scores, n_nodes).

    `penalties` has that shape too: see `Loss.compute_regularized_values`. None is no penalty.
    """
    if penalties is None:
        return _map_scores(loss.compute_leaf_values, batch, y, weight)
    return _map_scores(loss.compute_regularized_values, batch, y, weight, penalties)


def compute_loss_changes(
    loss: NewtonLoss,
    batch: BatchLeafInputs,
    y: AnyArray,
    weight: AnyArray | None,
    updates: AnyArray,
) -> AnyArray:
    """Return `loss.compute_loss_changes` for the (n_scores, n_nodes) `updates`, in their shape."""
    return _map_scores(loss.compute_loss_changes, batch, y, weight, updates)


def update_subgradients(
    loss: Loss,
    y: AnyArray,
    weight: AnyArray | None,
    raw_predictions: AnyArray,
    values: AnyArray,
    leaves: LeafIndices,
) -> Loss:
    """Return `loss.update_subgradients` for one tree, whose (1, n_nodes) `values` are all zero."""
    gradient = loss.compute_negative_gradient(y, raw_predictions)[0]
    # Only ratios of means are used, in which the node weights cancel, so they are given as 1.
    inputs = LeafUpdateInputs(
        values[0], values[0] + 1, leaves[0], raw_predictions[0], gradient, y, weight
    )
    return loss.update_subgradients(inputs)


def add_trees(
    tree_sum: AnyArray, values: AnyArray, leaves: LeafIndices, factor: np.float64
) -> tuple[AnyArray, AnyArray]:
    """Return `tree_sum` plus the `values` at each row's `leaves`, and `factor` times that sum.

    `tree_sum` and both results have shape (n_scores, n_rows), and `values` (n_scores, n_nodes).
    `add_baseline` adds the product to the baseline. It is a separate kernel so that XLA cannot
    fuse the multiplication and the addition, which would round differently from NumPy.
    """
    new_sum: Any
    if get_array_namespace(tree_sum) is np:
        new_sum = np.empty(tree_sum.shape)
        for output, tree_values, tree_leaves in zip(new_sum, values, leaves):
            # With the default mode, NumPy would write to a temporary buffer first.
            tree_values.take(tree_leaves, out=output, mode="clip")
    else:
        new_sum = jnp.take_along_axis(values, jnp.asarray(leaves), axis=1)
    new_sum += tree_sum
    return new_sum, factor * new_sum


def add_baseline(
    loss: Loss, y: AnyArray, baseline: AnyArray, scaled_sum: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the raw predictions `baseline + scaled_sum`, and their summary for `loss`.

    `scaled_sum` has shape (n_scores, n_rows), and `baseline` broadcasts to that.
    """
    raw_predictions = baseline + scaled_sum
    return raw_predictions, loss.summarize_predictions(y, raw_predictions)


def compute_losses(
    loss: Loss, rows: BoostingRows, summary: AnyArray, sample: RowSample
) -> AnyArray:
    """Return the mean `loss` of the in-bag, the out-of-bag and the validation rows, shape (3,).

    `summary` describes the raw predictions. The mean of no rows is NaN.
    """
    losses = loss.compute_pointwise_loss(rows.y, summary)

    def compute_mean(weight: AnyArray | None, total_weight: AnyArray | None = None) -> AnyArray:
        if rows.weight is None and weight is not None:  # a sum of zeros and ones is exact
            total_weight = weight.sum()
        return create_reducer(losses, weight).compute_mean(losses, total_weight=total_weight)

    is_subsampled = sample.out_of_bag_weight is not None
    in_bag_mean = compute_mean(sample.in_bag_weight, None if is_subsampled else rows.total_weight)
    other_means = [
        np.nan if weight is None else compute_mean(weight)
        for weight in (sample.out_of_bag_weight, rows.validation_weight)
    ]
    return get_array_namespace(losses).array([in_bag_mean, *other_means])
