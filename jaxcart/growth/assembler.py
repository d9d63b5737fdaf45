"""`TreeAssembler`, which takes the node tables of a batch of trees through every host step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxcart.growth import assemble
from jaxcart.growth.assemble import Subtree, ValueReader
from jaxcart.growth.best_first import select_best_splits
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.growth.targets import TargetBatch
from jaxcart.kernels.state import CategoryTable, NodeTable
from jaxcart.runtime.threads import divide_range, map_threads
from jaxcart.tree.structure import Tree

MIN_NODES_PER_THREAD = 2**15  # a few milliseconds of work


@dataclass(frozen=True)
class TreeAssembler:
    """Creates the `Tree` objects of a batch that was grown on `targets` with `params`."""

    shape: tuple[int, ...]  # of the feature matrix
    n_classes: NDArray[np.intp]  # of each output; 1 for regression
    targets: TargetBatch
    params: Hyperparameters

    def extract_subtree(
        self,
        offset_range: range,
        nodes: NodeTable,
        categories: CategoryTable | None,
        read_values: ValueReader,
    ) -> Subtree:
        """Return `assemble.extract_subtree` of the arguments, after checking its impurities."""
        n_values = int(self.n_classes.max())
        subtree = assemble.extract_subtree(nodes, categories, read_values, offset_range, n_values)
        assemble.check_impurities(subtree, self.targets, self.params)
        return subtree

    def link_subtrees(self, subtrees: list[Subtree], tree_indices: range) -> list[Tree]:
        """Return the trees with `tree_indices`, whose offsets `subtrees` cover in order."""
        trees = assemble.assemble_trees(subtrees, self.shape, self.n_classes, tree_indices)
        if (max_leaves := self.params.max_leaf_nodes) is not None:
            trees = [select_best_splits(tree, max_leaves) for tree in trees]
        return list(map(self.targets.unscale_tree, trees, tree_indices))

    def assemble_batch(
        self,
        nodes: NodeTable,
        categories: CategoryTable | None,
        read_values: ValueReader,
        n_threads: int,
    ) -> list[Tree]:
        """Return all the trees, from tables that hold all their nodes, on up to `n_threads`.

        Each thread takes some of the trees or, if there is only one, a range of its offsets.
        """
        row_counts = self.targets.scaled.n_nonzero_weight_rows
        n_trees, n_rows = len(row_counts), self.shape[0]
        n_tasks = min(n_threads, 1 + len(nodes.location.offset) // MIN_NODES_PER_THREAD)

        def extract_range(offset_range: range) -> Subtree:
            return self.extract_subtree(offset_range, nodes, categories, read_values)

        def assemble_range(tree_indices: range) -> list[Tree]:
            offset_range = range(tree_indices.start * n_rows, tree_indices.stop * n_rows)
            return self.link_subtrees([extract_range(offset_range)], tree_indices)

        if n_trees == 1:
            offset_ranges = divide_range(int(row_counts[0]), n_tasks)
            return self.link_subtrees(map_threads(extract_range, offset_ranges, n_tasks), range(1))
        results = map_threads(assemble_range, divide_range(n_trees, n_tasks), n_tasks)
        return [tree for trees in results for tree in trees]
