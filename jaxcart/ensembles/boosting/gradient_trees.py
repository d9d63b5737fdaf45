"""Grow the regression trees of boosting on negative gradients, asynchronously where possible.

The next iteration needs only a tree's node values and each row's leaf. An asynchronous kernel
returns both, so the host can assemble the `Tree` objects later, while other trees grow.
`GradientTreeGrower` gives synchronous growth the same three stages: start, wait and assemble. Where
the kernel's leaves are not enough, as with `subsample`, a tree is assembled in the second stage.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.ensembles.base import ExecutionOptions, Floats
from jaxcart.ensembles.boosting.monotonic import constrain_leaf_values
from jaxcart.ensembles.boosting.row_kernels import LeafIndices, RowExecutor
from jaxcart.ensembles.boosting.training_state import BoostingProblem
from jaxcart.ensembles.members import mark_missing_features
from jaxcart.estimators.base import create_grower
from jaxcart.estimators.parameters import resolve_hyperparameters
from jaxcart.estimators.trees import BaseDecisionTree, apply_pruning, create_fitted_tree
from jaxcart.growth.async_driver import (
    AsyncDriver,
    NodeValues,
    PendingTree,
    UnassembledTree,
    assemble_trees,
)
from jaxcart.growth.grower import TreeSpec
from jaxcart.growth.profile import find_missing_features
from jaxcart.inputs.matrix import Matrix
from jaxcart.protocols import BoostingMember
from jaxcart.runtime.arrays import AnyArray
from jaxcart.runtime.threads import divide_range, map_threads
from jaxcart.tree.columnwise_traversal import ColumnwiseTraverser
from jaxcart.tree.ensemble_predictor import EnsemblePredictor
from jaxcart.tree.float32_sides import create_unknown_sides
from jaxcart.tree.structure import Tree

MAX_L2_FRACTION = 1e100  # keeps the penalty finite if all hessians vanish


class StartedTrees(NamedTuple):
    """The trees of a batch of scores, after `GradientTreeGrower.start_trees`."""

    specs: list[TreeSpec]
    pending: list[PendingTree] | None  # None if the trees will grow in `wait_for_trees`


class GrownTree(NamedTuple):
    """A tree whose nodes hold the mean negative gradient, and that may not be assembled yet."""

    tree: Tree | UnassembledTree
    nodes: NodeValues  # in the order of the leaf indices; level order for an `UnassembledTree`
    seed: int


class LeafFinder:
    """Finds the leaves of the rows of `X` in the trees of one iteration after another."""

    def __init__(self, X: Matrix, options: ExecutionOptions) -> None:
        self._X, self._options = X, options
        self._traverser = ColumnwiseTraverser(X) if isinstance(X, np.ndarray) else None

    def find_leaves(self, trees: list[Tree]) -> LeafIndices:
        """Return the leaf of every row in each of `trees`, by the faster traversal."""
        traverser, n_threads = self._traverser, self._options["n_threads"]
        if traverser and all(traverser.is_faster_than_traversal(tree, n_threads) for tree in trees):
            return list(map(traverser.find_leaves, trees))
        return EnsemblePredictor(trees).find_leaves(self._X, **self._options)


class GradientTreeGrower:
    """Grows up to `max_trees` with the parameters of `template` on the features of `problem`."""

    def __init__(
        self, template: BaseDecisionTree, problem: BoostingProblem, max_trees: int
    ) -> None:
        executor = RowExecutor(problem.options["device"])
        X = executor.convert_matrix(problem.data.X)
        self._template, self._l2_regularization = template, problem.l2_regularization
        self._data = replace(problem.data, X=X)
        params = resolve_hyperparameters(template, problem.data)
        self._params = replace(params, has_value_bounds=False)
        self._grower = create_grower(template, self._data, is_reused=True)
        self._leaf_finder = LeafFinder(X, problem.options)
        self._is_subsampled = problem.subsample < 1 or problem.validation_weight is not None
        self._has_missing_values = find_missing_features(X) if self._is_subsampled else None
        self._async_driver: AsyncDriver | None = None
        self._is_driver_chosen, self._max_trees = False, max_trees
        # Pruning would merge the leaves whose mean hessians the kernel computes.
        self._hessian_function = None if template.ccp_alpha else problem.loss.hessian_function
        self._n_threads = problem.options["n_threads"]
        # The kernel gives neither the leaves of zero-weight rows, nor a `Tree` to adjust.
        self._needs_assembled_trees = bool(
            self._is_subsampled
            or problem.data.n_nonzero_weight_rows < len(problem.data.y)
            or template.ccp_alpha
            or problem.loss.has_weighted_trees
            or params.monotonic_cst
        )

    def estimate_memory(self) -> float:
        """Return the bytes that growing one tree takes, including the prepared features."""
        spec = TreeSpec(np.zeros((len(self._data.y), 1)), self._data.weight, self._params)
        return sum(self._grower.estimate_memory(spec))

    def start_trees(
        self,
        targets: Sequence[AnyArray],
        weight: AnyArray | None,
        seeds: Sequence[int],
        total_hessians: Floats | None = None,
    ) -> StartedTrees:
        """Start one tree for each of `targets`, shape (n_rows, 1), and `seeds`. Do not wait.

        `weight` is zero for the rows outside the iteration's sample. Once a batch cannot grow
        asynchronously, no later batch tries to. An L2 penalty needs each tree's `total_hessians`:
        the gains take every row of a tree to have the same hessian per unit of `weight`.
        """
        specs = [TreeSpec(y, weight, self._params, seed) for y, seed in zip(targets, seeds)]
        if total_hessians is not None:
            fractions = np.minimum(self._l2_regularization / total_hessians, MAX_L2_FRACTION)
            specs = [
                spec._replace(params=replace(self._params, l2_fraction=fraction))
                for spec, fraction in zip(specs, fractions.tolist())
            ]
        if not self._is_driver_chosen:  # the choice needs gradients, so `__init__` cannot make it
            self._is_driver_chosen = True
            self._async_driver = self._grower.create_async_driver(
                specs[0], len(specs), self._max_trees, self._hessian_function
            )
        pending = None
        if self._async_driver is not None:
            pending = _start_concurrently(self._async_driver, specs, self._n_threads)
        if pending is None:
            self._async_driver = None
        return StartedTrees(specs, pending)

    @property
    def is_async(self) -> bool:
        """Whether the latest trees were started asynchronously."""
        return self._async_driver is not None

    def prepare_weight(self, weight: AnyArray | None) -> None:
        """Do now what a later asynchronous `start_trees` has to do for a new `weight`."""
        if self._async_driver is not None:
            self._async_driver.prepare_weight(weight)

    def wait_for_trees(self, started: StartedTrees) -> tuple[list[GrownTree], LeafIndices]:
        """Return the `started` trees, and the leaf of every row, including zero-weight rows."""
        trees: Sequence[Tree]
        hessians: list[AnyArray | None] = [None] * len(started.specs)
        seeds = [spec.seed for spec in started.specs]
        if started.pending is None:
            trees = self._grow_trees(started.specs)
        else:
            unassembled, leaves = zip(*(tree.fetch_tree() for tree in started.pending))
            nodes = [tree.get_node_values() for tree in unassembled]
            if not self._needs_assembled_trees:
                return list(map(GrownTree, unassembled, nodes, seeds)), leaves
            trees, orders = zip(*self._assemble_trees(unassembled))
            hessians = [
                None if values.leaf_mean is None else values.leaf_mean[order]
                for values, order in zip(nodes, orders)
            ]
        trees = [apply_pruning(self._template, tree) for tree in trees]
        nodes = [
            NodeValues(tree.value[:, 0, 0], tree.weighted_n_node_samples, tree.is_leaf, hessian)
            for tree, hessian in zip(trees, hessians)
        ]
        return list(map(GrownTree, trees, nodes, seeds)), self._leaf_finder.find_leaves(trees)

    def constrain_values(self, trees: Sequence[GrownTree], values: Floats) -> Floats:
        """Return the (n_scores, n_nodes) `values` of `trees`, in the order of `monotonic_cst`."""
        if (monotonic_cst := self._params.monotonic_cst) is None:
            return values
        (grown,) = trees  # constraints allow only one score
        assert isinstance(grown.tree, Tree)
        return constrain_leaf_values(grown.tree, monotonic_cst, values[0])[None]

    def assemble_members(
        self, trees: Sequence[GrownTree], leaf_values: Sequence[Floats], learning_rate: float
    ) -> list[BoostingMember]:
        """Return `trees` as fitted tree estimators whose leaves hold their `leaf_values`.

        Those are in the order of `GrownTree.nodes`, and may be padded. Internal nodes keep their
        mean negative gradient.
        """
        unassembled = [grown.tree for grown in trees if isinstance(grown.tree, UnassembledTree)]
        assembled, members = self._assemble_trees(unassembled), []
        for (tree, nodes, seed), values in zip(trees, leaf_values):
            values = np.where(nodes.is_leaf, values[: len(nodes.value)], nodes.value)
            if isinstance(tree, UnassembledTree):
                tree, node_order = next(assembled)
                values = values[node_order]
            members.append(self._create_member(tree, values, seed, learning_rate))
        return members

    def _assemble_trees(
        self, trees: Sequence[UnassembledTree]
    ) -> Iterator[tuple[Tree, NDArray[np.intp]]]:
        """Yield the results of `assemble_trees` for `trees`, from as few calls as it allows."""
        max_trees = (2**31 - 1) // len(self._data.y)
        for start in range(0, len(trees), max_trees):
            batch = trees[start : start + max_trees]
            yield from assemble_trees(batch, np.asarray(self._grower.X), self._params)

    def _create_member(
        self, tree: Tree, values: Floats, seed: int, learning_rate: float
    ) -> BoostingMember:
        """Return a fitted estimator that holds `tree`, with the nodes' `values`."""
        # `fit` records the sides after the last iteration, but a monitor gets the tree before.
        sides = create_unknown_sides(tree.node_count) if self._is_subsampled else None
        tree = replace(tree, value=values[:, None, None], float32_sides=sides)
        tree = mark_missing_features(tree, self._has_missing_values)
        return create_fitted_tree(
            self._template,
            self._data,
            tree,
            random_state=seed,
            learning_rate_=learning_rate,
            l2_regularization_=self._l2_regularization,
        )

    def _grow_trees(self, specs: list[TreeSpec]) -> list[Tree]:
        """Return the trees of `specs`, grown synchronously."""
        batch_size = self._grower.choose_batch_size(specs[0], len(specs))
        return [
            tree
            for start in range(0, len(specs), batch_size)
            for tree in self._grower.grow_trees(specs[start : start + batch_size])
        ]


def _start_concurrently(
    driver: AsyncDriver, specs: list[TreeSpec], n_threads: int
) -> list[PendingTree] | None:
    """Start the trees of `specs` from up to `n_threads`. Return None if `driver` declines any.

    XLA runs the calls of one thread one after another, and those of different threads concurrently.
    """

    def start_group(thread_index: int) -> list[PendingTree | None]:
        return [driver.start_tree(*specs[index], thread_index) for index in ranges[thread_index]]

    ranges = divide_range(len(specs), n_threads)
    if len(ranges) == 1:
        groups = [start_group(0)]
    else:
        driver.prepare_weight(specs[0].weight)  # once for all threads
        groups = map_threads(start_group, range(len(ranges)), n_threads)
    trees = [tree for group in groups for tree in group if tree is not None]
    return trees if len(trees) == len(specs) else None


def restore_node_weights(grown: GrownTree, leaf_weights: Floats | None) -> GrownTree:
    """Return `grown`, which grew on weights times hessians, with the plain weights of its rows.

    SHAP values average over those. `leaf_weights` has each leaf's total by node index, and may be
    padded. It is None if every row has a weight of 1.
    """
    tree = grown.tree
    assert isinstance(tree, Tree)
    weights = (tree.n_node_samples if leaf_weights is None else leaf_weights).tolist()
    for node in np.flatnonzero(~tree.is_leaf)[::-1].tolist():
        weights[node] = weights[node + 1] + weights[tree.children_right[node]]
    restored = np.array(weights[: tree.node_count], np.float64)
    return grown._replace(tree=replace(tree, weighted_n_node_samples=restored))
