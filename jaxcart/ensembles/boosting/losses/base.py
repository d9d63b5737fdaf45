"""The interface between boosting and a loss function.

A loss is a frozen dataclass that is registered as a JAX pytree. Its methods that take row-sized
arrays get NumPy arrays on a CPU, and are traced by JAX for an accelerator. So that both give the
same bits, no formula may add an inexact product, and every sum over rows uses a `GroupedReducer`;
`grouped_statistics` explains why. Methods that take `LeafSteps` always run in NumPy.

A leaf's *step* is its value before the learning rate, and its *update* is the value times the rate.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from jaxcart.ensembles.base import Floats
from jaxcart.ensembles.boosting.grouped_statistics import GroupedReducer, RowGroups, create_reducer
from jaxcart.inputs.weights import SampleWeight
from jaxcart.runtime.arrays import AnyArray, NumpyArray, get_array_namespace


class LeafUpdateInputs(NamedTuple):
    """A tree that was grown on one score's negative gradient, and the rows that reach it."""

    # Shape (n_nodes,):
    mean_negative_gradient: AnyArray
    node_weight: AnyArray
    # Shape (n_rows,):
    leaves: AnyArray  # each row's leaf index
    raw_predictions: AnyArray
    negative_gradient: AnyArray
    y: AnyArray
    weight: AnyArray | None  # zero for rows that are not in the iteration's sample
    # Shape (n_nodes,): each leaf's mean of `Loss.hessian_function`, if the tree's kernel gave it.
    mean_hessian: AnyArray | None = None

    def group_by_node(self) -> GroupedReducer:
        """Return a reducer that maps arrays of shape (n_rows,) to shape (n_nodes,)."""
        return create_reducer(self.y, self.weight, RowGroups(self.leaves, self.node_weight))


class LeafSteps(NamedTuple):
    """The leaves of an iteration: arrays of shape (n_scores, n_nodes), zero at other nodes."""

    step: Floats  # the result of `Loss.compute_leaf_values`
    mean_negative_gradient: Floats
    weight: Floats


class Loss(ABC):
    """A loss function. `y` has shape (n_rows,), and `raw_predictions` (n_scores, n_rows).

    A subclass must implement the four abstract methods. The other defaults suit a convex loss with
    one score, no parameters that depend on the data, and leaf values that minimize it exactly.
    """

    # Whether the trees weight their rows by `compute_tree_weight`. Such a loss has one score.
    has_weighted_trees: ClassVar[bool] = False

    @property
    def hessian_function(self) -> Callable[[AnyArray], AnyArray] | None:
        """The plain function from a negative gradient to its hessian, if leaf values need one."""
        return None

    @abstractmethod
    def compute_baseline(self, y: NumpyArray, weight: SampleWeight) -> Floats:
        """Return the constant raw prediction that minimizes the loss, shape (n_scores,)."""

    @abstractmethod
    def compute_pointwise_loss(self, y: AnyArray, summary: AnyArray, /) -> AnyArray:
        """Return each row's loss, on the scale of `train_score_`, shape (n_rows,).

        `summary` is the result of `summarize_predictions`.
        """

    @abstractmethod
    def compute_negative_gradient(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Return the negative gradient, in the shape of `raw_predictions`.

        `raw_predictions` may hold only a batch of consecutive scores. The class codes in `y` are
        then relative to the first score of the batch.
        """

    @abstractmethod
    def compute_leaf_values(self, inputs: LeafUpdateInputs) -> AnyArray:
        """Return the step of each leaf in `inputs`, shape (n_nodes,). Other nodes are ignored."""

    def compute_regularized_values(self, inputs: LeafUpdateInputs, penalty: AnyArray) -> AnyArray:
        """Return the steps of `compute_leaf_values`, with `penalty` added to each mean hessian.

        `penalty`, of shape (n_nodes,), is `l2_regularization` over `inputs.node_weight`. By default
        the hessian is taken to be 1.
        """
        return self.compute_leaf_values(inputs) / (1 + penalty)

    def compute_total_hessian(
        self, negative_gradient: AnyArray, tree_weight: AnyArray | None
    ) -> AnyArray:
        """Return the weighted sum of the hessians of a tree's rows, as a scalar.

        `negative_gradient` and `tree_weight`, of shape (n_rows,), are its targets and weights.
        """
        if tree_weight is None:
            return get_array_namespace(negative_gradient).asarray(float(len(negative_gradient)))
        return create_reducer(negative_gradient, tree_weight).compute_total_weight()

    def compute_tree_weight(self, negative_gradient: AnyArray, raw: AnyArray) -> AnyArray:
        """Return a positive factor on each row's weight, given its `raw` prediction and gradient.

        The tree's target is the negative gradient over that factor. All shapes are (n_rows,).
        """
        raise NotImplementedError

    def check_targets(self, y: Floats, name: str) -> None:  # noqa: B027
        """Raise ValueError if `y`, the argument `name`, has a value outside the loss's domain."""

    def specialize_for_validation(self, y: Floats, weight: SampleWeight) -> "Loss":
        """Return one loss by which to compare all iterations of a fit on `y` and `weight`."""
        return self

    def specialize_for_targets(self, y: Floats, weight: SampleWeight) -> "Loss":
        """Return the loss to use for a whole fit on `y` and `weight`."""
        return self

    def specialize_for_iteration(
        self, y: AnyArray, summary: AnyArray, weight: AnyArray | None, /
    ) -> "Loss":
        """Return the loss to use in the iteration that starts from the predictions in `summary`."""
        return self

    def drop_gradient_inputs(self) -> "Loss":
        """Return this loss without the arrays that only summaries and gradients need."""
        return self

    @property
    def has_subgradients(self) -> bool:
        """Whether the gradient depends on earlier iterations, through `update_subgradients`."""
        return False

    def update_subgradients(self, inputs: LeafUpdateInputs) -> "Loss":
        """Return the loss to use after the tree of `inputs`, all of whose steps are zero."""
        return self

    def summarize_predictions(self, y: AnyArray, raw_predictions: AnyArray) -> AnyArray:
        """Reduce all scores to the few values per row that the loss depends on, shape (k, n_rows).

        With many classes, this lets boosting evaluate the loss without storing `raw_predictions`.
        """
        return raw_predictions

    def compute_safe_steps(self, leaves: LeafSteps) -> Floats:
        """Return steps that increase the loss of none of the `leaves`.

        That must hold for any learning rate up to 1, while the other scores are fixed.
        """
        return leaves.step

    def is_descent_proven(self, leaves: LeafSteps, updates: Floats) -> bool:
        """Return whether a bound shows that adding `updates` to `leaves` cannot increase the loss.

        Each update is a non-negative multiple of a step or of a safe step. False is always
        correct, but costs a pass over the rows.
        """
        return bool((abs(updates) <= abs(leaves.step)).all())
