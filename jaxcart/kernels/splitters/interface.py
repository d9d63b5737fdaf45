"""The `Splitter` interface, and the static configuration that selects one.

To add a splitter:

1. Define three pytrees: its read-only feature tables, its workspace, and its result for one node.
2. Subclass `Splitter`, choose a `RowLayout`, and implement the three abstract methods. Use
   `NodeSearch` for the limits, feature sampling and tie rule, so that it finds the same splits.
3. In `jaxcart.growth`, build its tables and `WorkspaceSizes`, and let the strategy choose it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from jax import Array

from jaxcart.kernels.backends import Backend, Segment
from jaxcart.kernels.criteria.evaluator import NodeStatistics, SplitEvaluator, TrainingRows
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.kernels.primitives.sort_keys import SortedColumns
from jaxcart.kernels.splitters.row_layouts import RowLayout
from jaxcart.kernels.state import FeatureBlock, GrowthState

# The mutable buffers of one feature block: a named tuple that only its splitter looks into.
BlockWorkspace = tuple[object, ...]


class BestSplit(Protocol):
    """The result of searching one feature block: a pytree of arrays indexed by frontier node."""

    @property
    def gain(self) -> Array:
        """The highest gain in each node, or -inf if the node has no allowed split."""


class WorkspaceSizes(NamedTuple):
    """The capacities of a workspace's buffers. They are 0 for buffers that a splitter lacks."""

    n_keys: int  # sort keys in all presorted columns, or a sparse matrix's stored entries
    n_gains: int  # one for each frontier node and candidate column
    n_histograms: int = 0  # per node, of 256 bins each
    n_features: int = 0  # for tables by feature


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The options that the search of a node is compiled for."""

    backend: Backend
    evaluator: SplitEvaluator
    node_capacity: int
    has_missing_values: bool = False  # in a numeric feature
    has_categorical_features: bool = False
    samples_features: bool = False  # max_features < n_features
    has_random_thresholds: bool = False  # one random threshold per feature, as in extra trees
    has_monotonic_constraints: bool = False
    has_value_bounds: bool = False  # those constraints also bound the predictions of descendants
    n_sampling_steps: int | None = None  # see `random.sample_feature`

    @property
    def n_columns_per_feature(self) -> int:
        """The number of orders to scan: missing values last and, if there are any, first."""
        return 1 + self.has_missing_values

    def shrink_to_fit(self, n_rows: int) -> Self:
        """Return the configuration whose backend is the cheapest for `n_rows` active rows."""
        return replace(self, backend=self.backend.shrink_to_fit(n_rows))

    def fit_to_roots(self, n_rows: int) -> Self:
        """Return the configuration for the first level, if `n_rows` rows have a nonzero weight."""
        return replace(self, backend=self.backend.fit_to_roots(n_rows))


@dataclass(frozen=True, kw_only=True)
class KernelConfig(SearchConfig):
    """The static argument of the level-wise kernels. Each distinct value needs a compilation."""

    splitter: "Splitter[Any, Any, Any]"


@dataclass(frozen=True)
class Splitter[Tables, Workspace: BlockWorkspace, Best: BestSplit](ABC):
    """An algorithm that finds and applies the best split of every frontier node.

    A splitter is a static argument, so it holds no arrays. Its data has three types of its own:
    `Tables` (the read-only `FeatureBlock.tables`), `Workspace` (a block's mutable buffers) and
    `Best` (what `find_best_splits` passes to `apply_splits`). Its methods run during tracing.
    """

    row_layout: ClassVar[RowLayout]

    def initialize_state(self, config: KernelConfig, state: GrowthState) -> GrowthState:
        """Return the initial `state` with the per-row buffers that this splitter needs."""
        return self.row_layout.allocate_rows(state)

    def compute_node_statistics(
        self, config: KernelConfig, segment: Segment, rows: TrainingRows, work: PyTree
    ) -> NodeStatistics:
        """Return the weight, impurity and prediction of the `rows` in `segment`."""
        return config.evaluator.compute_node_statistics(segment, rows, work)

    def prepare_node(
        self,
        config: KernelConfig,
        segment: Segment,
        rows: TrainingRows,
        work: PyTree,
        context: PyTree,
    ) -> tuple[PyTree, PyTree]:
        """Return the updated `work` and the summary of a node that joins the frontier.

        `context` is the node's `NodeStatistics.context`. The evaluator defines all three types.
        """
        return config.evaluator.prepare_node(segment, rows, work, context)

    def count_levels[Count: (Array, int)](self, depth: Count, n_nodes: Count) -> Count:
        """Return the number of levels created so far, given two fields of `GrowthCounts`."""
        return depth

    def restore_columns(self, workspace: Workspace, previous: Workspace) -> Workspace:
        """Return `workspace`, from `shrink_buffers`, with what must be kept from `previous`."""
        return workspace

    @abstractmethod
    def allocate_workspace(
        self,
        config: KernelConfig,
        sizes: WorkspaceSizes,
        state: GrowthState,
        columns: SortedColumns | None,
    ) -> tuple[Workspace, Best]:
        """Return a block's workspace, and a value with the shapes of one node's result.

        `columns` holds the block's presorted keys, if it has any. They must not be modified.
        """

    @abstractmethod
    def find_best_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        features: FeatureBlock[Tables],
        workspace: Workspace,
        best: Best,
    ) -> tuple[Workspace, Best]:
        """Search `features` in every frontier node, and return `workspace` and `best` updated.

        Blocks are searched concurrently, so `state` is read-only.
        """

    @abstractmethod
    def apply_splits(
        self,
        config: KernelConfig,
        state: GrowthState,
        workspace: Workspace,
        features: FeatureBlock[Tables],
        block_results: Sequence[Best],
        min_decrease: Array,
    ) -> tuple[GrowthState, Workspace]:
        """Split the nodes whose best split is in `features`, and return the updated buffers.

        `block_results` has the result of every block, this block's first. Blocks are applied one
        after another, in feature order. A node stays a leaf unless its split decreases the impurity
        by at least `min_decrease`. For each split, this writes `state.nodes.split` and
        `state.categories`, and assigns the rows to the children as `row_layout` requires.
        """
