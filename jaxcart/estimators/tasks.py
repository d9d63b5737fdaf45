"""Growing the trees of one fit, such as folds or forest members, in batches through joblib."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from joblib import Parallel, delayed
from joblib.parallel import get_active_backend

from jaxcart.estimators.trees import BaseDecisionTree
from jaxcart.growth.grower import TreeGrower, TreeSpec
from jaxcart.growth.hyperparameters import Hyperparameters
from jaxcart.inputs.dataset import Dataset
from jaxcart.runtime.devices import is_accelerator, resolve_devices
from jaxcart.runtime.matrices import count_matrix_bytes, to_host_matrix
from jaxcart.runtime.memory import count_tasks_within_memory
from jaxcart.runtime.threads import divide_range

# While an accelerator grows one batch, the host prepares the next and assembles the previous one.
BATCHES_PER_DEVICE = 3


@dataclass(eq=False)
class TaskContext:
    """The state that the joblib tasks of one fit share.

    Threads share `growers`, so the features are sorted or binned once. A copy that is pickled for
    another process has no growers.
    """

    template: BaseDecisionTree  # an unfitted tree with the parameters of all the trees
    data: Dataset
    growers: list[TreeGrower] = field(default_factory=list, repr=False, kw_only=True)

    def run_batches[Item, Result](
        self,
        task: Callable[[Self, int, Sequence[Item]], list[Result]],
        items: Sequence[Item],
        params: Hyperparameters,
        n_jobs: int,
        reserved_bytes: float = 0,
        check_results: Callable[[list[Result]], None] = lambda _: None,
    ) -> Iterator[Result]:
        """Divide `items` into batches, and yield the results of `task(self, batch_index, batch)`.

        Each item stands for one tree, grown with `params`, and has one result. Results are yielded
        in order. At most `n_jobs` tasks run at once, and fewer if memory is short; the caller will
        allocate `reserved_bytes` on the host meanwhile. `check_results` receives each batch's
        results, and may raise MemoryError to cancel the remaining tasks.
        """
        spec = TreeSpec(self.data.y, self.data.weight, params)
        batch_size = self.growers[0].choose_batch_size(spec, len(items), self.data.n_classes)
        device = resolve_devices(self.template.device, self.data.X)[0]
        backend = get_active_backend(prefer="threads")[0]
        uses_threads = getattr(backend, "uses_threads", False)  # process backends lack it
        is_pipelined = is_accelerator(device) and uses_threads
        if is_pipelined:
            n_jobs = min(n_jobs, BATCHES_PER_DEVICE * len(self.growers))
        if uses_threads and not is_accelerator(device):
            n_jobs = self._limit_threads(spec, n_jobs, len(items), reserved_bytes)
        n_workers = len(self.growers) if is_pipelined else max(n_jobs, len(self.growers))
        # Every worker, a thread or a device, gets the same number of batches.
        n_batches = min(len(items), n_workers * math.ceil(len(items) / (batch_size * n_workers)))
        batches = [items[part.start : part.stop] for part in divide_range(len(items), n_batches)]
        parallel = Parallel(min(n_jobs, n_batches), prefer="threads", return_as="generator")
        try:
            outputs = parallel(delayed(task)(self, *batch) for batch in enumerate(batches))
            for results in outputs:
                try:
                    check_results(results)
                except MemoryError as error:
                    outputs.throw(error)  # joblib drops the waiting tasks, and raises it again
                yield from results
        except (KeyboardInterrupt, MemoryError):  # joblib leaves its threads running
            for grower in self.growers:
                grower.cancellation.cancel()
            raise

    def _limit_threads(
        self, spec: TreeSpec, n_threads: int, n_trees: int, reserved_bytes: float
    ) -> int:
        """Return how many of `n_threads` can each grow a tree like `spec` in free host memory."""
        data = self.data
        feature_bytes, tree_bytes = self.growers[0].estimate_memory(spec, data.n_classes)
        shared_bytes = reserved_bytes + feature_bytes * len(self.growers)
        n_rows, n_features = data.X.shape
        purpose = f"fitting {n_trees:,} trees on {n_rows:,} rows and {n_features:,} features"
        return count_tasks_within_memory(n_threads, tree_bytes, shared_bytes, purpose)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without growers, and with `data.X` on the host: JAX could narrow it to float32."""
        data = replace(self.data, X=to_host_matrix(self.data.X))
        return {**vars(self), "data": data, "growers": []}

    def __sizeof__(self) -> int:
        """Return the size of the data, so that Dask sends it once per worker, not per task."""
        return count_matrix_bytes(self.data.X) + self.data.y.nbytes
