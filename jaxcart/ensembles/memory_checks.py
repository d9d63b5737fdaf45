"""Raise MemoryError early if an ensemble's arrays, tree growth and members exceed free memory."""

from collections.abc import Sequence

import numpy as np

from jaxcart.inputs.dataset import Dataset
from jaxcart.runtime.devices import Device, is_accelerator
from jaxcart.runtime.memory import require_memory
from jaxcart.tree.structure import Tree

MEMBER_BYTES = 3000  # the Python objects of a fitted tree, without its arrays' data
BYTES_PER_ROW = 150  # boosting's weights, samples, losses and their temporary arrays
# Per row and score of a batch: the predictions, gradients, targets and leaf indices of the two
# batches that boosting holds at a time.
BYTES_PER_BATCH_ELEMENT = 100


class MemberMemoryCheck:
    """Estimates the memory of the remaining trees, of `n_trees`, from those grown so far.

    An upper bound from the parameters would reject fits whose trees turn out to be small. If the
    fit `may_stop_early`, the check counts at most as many remaining trees as have been grown. It
    also counts `reserved_bytes`, which the fit needs for other arrays.

    `min_bytes` is the memory that is certain to be needed, before any tree is grown.
    """

    def __init__(
        self, n_trees: int, *, reserved_bytes: int = 0, may_stop_early: bool = False
    ) -> None:
        self._n_trees, self._may_stop_early = n_trees, may_stop_early
        self._n_grown = self._next_check_count = 0
        self._reserved_bytes = reserved_bytes
        self.min_bytes = reserved_bytes + (0 if may_stop_early else n_trees * MEMBER_BYTES)

    def add_trees(self, trees: Sequence[Tree]) -> None:
        """Count the new `trees`, and check the memory each time that the total has doubled."""
        self._n_grown += len(trees)
        if self._n_grown < self._next_check_count:
            return
        self._next_check_count = 2 * self._n_grown
        n_remaining = self._n_trees - self._n_grown
        if self._may_stop_early:
            n_remaining = min(n_remaining, self._n_grown)
        values = (value for tree in trees for value in vars(tree).values())
        n_bytes = sum(value.nbytes for value in values if isinstance(value, np.ndarray))
        require_memory(
            self._reserved_bytes + n_remaining * (MEMBER_BYTES + n_bytes / len(trees)),
            f"keeping {n_remaining:,} more trees of this size, as n_estimators requires,",
        )


def estimate_out_of_bag_memory(data: Dataset) -> int:
    """Return the bytes for a forest's out-of-bag predictions on `data`: four float64 copies."""
    return 4 * 8 * data.y.size * max(data.n_classes or [1])


def require_boosting_memory(
    data: Dataset,
    n_scores: int,
    n_chunks: int,
    growth_bytes: float,
    reserved_bytes: float,
    device: Device,
) -> None:
    """Check the memory for boosting `data` on `device`, and for `reserved_bytes` on the host.

    The `n_scores` raw predictions of each row are processed in `n_chunks` batches, and growing
    one tree takes `growth_bytes`.
    """
    n_rows, n_features = data.X.shape
    batch_size = -(-n_scores // n_chunks)
    # Every score has a float64 sum, and a leaf index of up to four bytes.
    bytes_per_row = BYTES_PER_ROW + 12 * n_scores + BYTES_PER_BATCH_ELEMENT * batch_size
    n_bytes = growth_bytes + n_rows * bytes_per_row
    purpose = f"boosting {n_scores:,} scores on {n_rows:,} rows and {n_features:,} features"
    if is_accelerator(device):
        require_memory(n_bytes, purpose, device)
        n_bytes = 0
    require_memory(n_bytes + reserved_bytes, purpose)
