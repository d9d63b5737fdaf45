"""The estimators' growth parameters, validated and resolved to numbers."""

from dataclasses import dataclass

from jaxcart.kernels.criteria import Criterion


@dataclass(frozen=True)
class Hyperparameters:
    """The parameters that determine a tree, with scikit-learn's names. None means no limit.

    The result of `fit_trees` pickles an instance, so the class, its module and its fields must keep
    their names. Only there may `min_samples_split` and `min_samples_leaf` be float fractions.
    """

    criterion: str | Criterion
    random_splitter: bool = False
    max_depth: int | None = None
    min_samples_split: int = 2
    min_samples_leaf: int = 1
    min_weight_fraction_leaf: float = 0.0
    max_features: int | None = None
    max_leaf_nodes: int | None = None
    min_impurity_decrease: float = 0.0
    # -1, 0 or 1 for each feature. In a classifier it constrains the second class's probability.
    monotonic_cst: tuple[int, ...] | None = None
    # Whether ties between features are broken in a seeded random order, and not by feature index.
    shuffle_ties: bool = False
    # The last two are for boosting, whose trees use squared error and get their leaf values later.
    # If False, `monotonic_cst` orders the two children of each split, but bounds no descendants.
    has_value_bounds: bool = True
    # The L2 penalty on leaf values that the gains allow for, as a fraction of the total weight.
    l2_fraction: float = 0.0

    @property
    def is_forest_member(self) -> bool:
        """Whether the tree is one of many independent ones. Only a forest shuffles ties."""
        return self.shuffle_ties

    def get_max_depth(self, n_rows: int) -> int:
        """Return the greatest depth that a tree on `n_rows` rows can reach."""
        return min(self.max_depth or n_rows, (self.max_leaf_nodes or n_rows + 1) - 1, n_rows)

    def get_max_grown_leaves(self, n_rows: int, is_best_first: bool = False) -> int:
        """Return an upper bound on the leaves that the kernels create for `n_rows` rows.

        It can exceed `max_leaf_nodes`, since the best splits are selected after growth, unless
        `GrowthStrategy.is_best_first`.
        """
        max_leaves = n_rows // max(1, int(self.min_samples_leaf))
        if is_best_first and self.max_leaf_nodes:
            max_leaves = min(max_leaves, self.max_leaf_nodes)
        return max(1, min(2 ** min(self.get_max_depth(n_rows), 32), max_leaves))
