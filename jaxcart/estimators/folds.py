"""The folds of cross-validation: grow each one's tree once, and score it at every alpha."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import clone

from jaxcart.estimators.base import create_grower
from jaxcart.estimators.path_scores import Floats, HeldOutData, Indices, PathScore
from jaxcart.estimators.tasks import TaskContext
from jaxcart.estimators.trees import BaseDecisionTree
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike, take_rows
from jaxcart.inputs.weights import SampleWeight
from jaxcart.protocols import copy_with
from jaxcart.pruning.cost_complexity import find_first_leaf_steps


@dataclass(frozen=True, eq=False)
class SubtreeScoring:
    """A scikit-learn scorer to call on each subtree, with the `X` and `y` that it expects."""

    function: Callable[..., float]  # (estimator, X, y) -> score
    X: MatrixLike  # as the user passed it
    y: NDArray[Any]  # labels or numbers, 1D for one output

    @property
    def accepts_weights(self) -> bool:
        """Whether the scorer has a `sample_weight` parameter, or arbitrary keywords."""
        metric = getattr(self.function, "_score_func", self.function)  # unwrap `make_scorer`
        parameters = inspect.signature(metric).parameters.values()
        return any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a JAX `X` as NumPy. With x64 off, JAX would unpickle it as float32."""
        X = np.asarray(self.X) if isinstance(self.X, jax.Array) else self.X
        return {**vars(self), "X": X}


@dataclass(eq=False)
class FoldTask(TaskContext):
    """The state that the joblib tasks of one cross-validation share."""

    alphas: Floats  # ascending
    scoring: PathScore | SubtreeScoring
    test_weight: SampleWeight  # the weight of every row of `data` when it is a test row

    def score_folds(
        self, _batch_index: int, splits: Sequence[tuple[Indices, Indices]]
    ) -> list[Floats]:
        """Return the test scores at `alphas` of a tree for each of the (train, test) `splits`."""
        models = self._grow_fold_trees([train for train, _ in splits])
        return [self._score_fold(model, test) for model, (_, test) in zip(models, splits)]

    def _score_fold(self, model: BaseDecisionTree, test: Indices) -> Floats:
        """Return the score on the rows `test` of the unpruned `model`, at each of `alphas`."""
        first_leaf_steps = find_first_leaf_steps(model.tree_, self.alphas)
        # `steps` indexes the alphas at which this tree shrinks. Alphas that keep the same subtree
        # are scored once, so their scores are exactly equal.
        steps = np.unique(first_leaf_steps[first_leaf_steps < len(self.alphas)])
        weight = None if self.test_weight is None else self.test_weight[test]
        if isinstance(self.scoring, SubtreeScoring):
            X, y = take_rows(self.scoring.X, test), self.scoring.y[test]
            weight_argument = {} if weight is None else {"sample_weight": weight}
            subtrees = (model.prune(ccp_alpha=alpha) for alpha in self.alphas[steps].tolist())
            scores = np.array(
                [
                    float(self.scoring.function(subtree, X, y, **weight_argument))
                    for subtree in subtrees
                ]
            )
        else:
            held_out = HeldOutData(
                tree=model.tree_,
                first_leaf_steps=np.searchsorted(steps, first_leaf_steps),
                n_steps=len(steps),
                leaves=np.asarray(model._find_leaves(take_rows(self.data.X, test))),
                y=self.data.y[test],
                weight=np.ones(len(test)) if weight is None else weight,
            )
            scores = self.scoring(held_out)
        return np.repeat(scores, np.diff(steps, append=len(self.alphas)))

    def _grow_fold_trees(self, train_indices: list[Indices]) -> list[BaseDecisionTree]:
        """Return a fitted, unpruned tree for each array of rows in `train_indices`.

        Where possible, a fold is expressed as zero weights on the other rows. Such folds reuse the
        shared grower's sorted features, and grow in one batch.
        """
        data, template = self.data, copy_with(self.template, n_jobs=1, verbose=0)
        models, specs, fold_data = [clone(template) for _ in train_indices], {}, {}
        for model, train in zip(models, train_indices):
            counts = np.bincount(train, minlength=len(data.y))
            if self.growers and counts.max() == 1:
                weight = counts * (1.0 if data.weight is None else data.weight)
                fold_data[model] = replace(data, weight=weight)
                specs[model] = model._create_tree_spec(fold_data[model])
                continue
            # Copy the rows: there is no shared grower, or `train` repeats a row. Limits such as
            # `min_samples_leaf` count each repetition, which a weight does not express.
            subset = replace(
                data,
                X=take_rows(data.X, train),
                y=data.y[train],
                weight=None if data.weight is None else data.weight[train],
            )
            model._fit_dataset(subset, create_grower(model, subset))
        if specs:
            trees = self.growers[0].grow_trees(list(specs.values()), n_classes=data.n_classes)
            for model, tree in zip(specs, trees):
                model._set_fitted_state(fold_data[model], tree)
        return models


def compute_fold_factors(
    splits: list[tuple[Indices, Indices]], data: Dataset, scoring_data: Dataset
) -> Floats | float:
    """Return factors on the scores of the folds `splits`, with mean 1, that apply class weights.

    Class weights cancel within a test fold that has one class, as in leave-one-out. If there is
    such a fold, each fold's factor is proportional to the mean class weight of its test rows.
    Otherwise the result is 1. `scoring_data` is `data` with the class weights applied.
    """
    if scoring_data is data or all(np.ptp(data.y[test], axis=0).any() for _, test in splits):
        return 1.0
    assert scoring_data.weight is not None
    sample_weight = np.ones(len(data.y)) if data.weight is None else data.weight
    factors = np.array(
        [scoring_data.weight[test].sum() / sample_weight[test].sum() for _, test in splits]
    )
    return factors / factors.mean()


def read_splits(
    splits: Iterable[tuple[ArrayLike, ArrayLike]], data: Dataset, weight_name: str
) -> list[tuple[Indices, Indices]]:
    """Return the training rows and the test rows of each of `splits`, as arrays of indices.

    Raises ValueError if either is out of range, is empty or has no weight in `data`. `weight_name`
    names the source of the weights in that message.
    """
    rows = np.arange(len(data.y))

    def read_indices(selection: Any, side: str, fold: int) -> Indices:
        try:
            indices = rows[np.asarray(selection)] if len(selection) else rows[:0]
        except IndexError as error:
            raise ValueError(f"Fold {fold} of cv has invalid {side} rows: {error}.") from None
        if len(indices) == 0:
            raise ValueError(f"Fold {fold} of cv has no {side} rows.")
        if data.weight is not None and not data.weight[indices].any():
            raise ValueError(f"{weight_name} is zero for all {side} rows in fold {fold} of cv.")
        return indices

    folds = [
        (read_indices(train, "training", fold), read_indices(test, "test", fold))
        for fold, (train, test) in enumerate(splits)
    ]
    if not folds:
        raise ValueError(
            "cv must yield at least one split; got no folds. A generator is exhausted by one fit."
        )
    return folds
