"""Collect the iterations of a boosting fit in the arrays that become its fitted attributes."""

import numpy as np
from numpy.typing import ArrayLike

from jaxcart.ensembles.base import FittedState, Floats
from jaxcart.ensembles.boosting.booster import IterationResult
from jaxcart.ensembles.memory_checks import MemberMemoryCheck


class IterationHistory:
    """Extends the fitted `state` by one iteration at a time.

    A monitor gets the state after every iteration, so appending and reading both take amortized
    constant time: the arrays double their capacity, and `get_state` returns views of them.

    `oob_score` and `validation_loss` are the losses before the first new iteration. Each is None if
    the fit has no such rows. `memory_check` is told of every new tree.
    """

    def __init__(
        self,
        state: FittedState,
        oob_score: float | None,
        validation_loss: float | None,
        memory_check: MemberMemoryCheck,
    ) -> None:
        self._initial_state, self._memory_check = state, memory_check
        self._n_iterations = len(state["estimators_"])
        self._oob_score = np.nan if oob_score is None else oob_score
        self._arrays = {
            "estimators_": state["estimators_"],
            "train_score_": self._resize_losses(state["train_score_"]),
        }
        if oob_score is not None or "oob_scores_" in state:
            for name in "oob_scores_", "oob_improvement_":
                self._arrays[name] = self._resize_losses(state.get(name, ()))
        self._best_iteration: int | None = None
        if validation_loss is not None:
            earlier_scores = self._resize_losses(state["validation_score_"])
            self._arrays["validation_score_"] = np.append(earlier_scores, -validation_loss)
            # A model keeps the iterations of earlier fits, and needs at least one.
            self._best_iteration = max(1, self._n_iterations)

    def _resize_losses(self, losses: ArrayLike) -> Floats:
        """Return `losses`, truncated or padded with NaN to the length of `estimators_`.

        The lengths differ if the user edited `estimators_`, or if earlier fits did not subsample.
        """
        return np.append(losses, np.full(self._n_iterations, np.nan))[: self._n_iterations]

    def append_iteration(self, result: IterationResult) -> None:
        """Record `result` as the next iteration."""
        self._memory_check.add_trees([member.tree_ for member in result.members])
        entries = {
            "estimators_": result.members,
            "train_score_": result.train_score,
            "oob_scores_": result.oob_score,
            "oob_improvement_": self._oob_score - result.oob_score,
            "validation_score_": -result.validation_score,
        }
        for name, array in self._arrays.items():
            index = self._count_entries(name)
            if len(array) == index:
                padding = np.empty((index + 1, *array.shape[1:]), array.dtype)
                array = self._arrays[name] = np.concatenate([array, padding])
            array[index] = entries[name]
        self._n_iterations, self._oob_score = self._n_iterations + 1, result.oob_score
        best = self._best_iteration
        if best is not None and -result.validation_score > self._arrays["validation_score_"][best]:
            self._best_iteration = self._n_iterations

    def _count_entries(self, name: str) -> int:
        """Return the length of the attribute `name`. Validation scores start before iteration 0."""
        return self._n_iterations + (name == "validation_score_")

    def get_state(self, *, ends_at_best: bool = False) -> FittedState:
        """Return the fitted attributes so far. Later iterations do not modify their arrays.

        With `ends_at_best`, the iterations after the best remain only in `validation_score_`.
        """
        views = {name: array[: self._count_entries(name)] for name, array in self._arrays.items()}
        if ends_at_best:
            for name in views.keys() - {"validation_score_"}:  # a view would keep the later trees
                views[name] = views[name][: self._best_iteration].copy()
        state = self._initial_state | {"validation_score_": np.empty(0)} | views
        state["best_iteration_"] = self._best_iteration
        if "oob_scores_" in state:
            state["oob_score_"] = float(state["oob_scores_"][-1])
        return state
