"""The reader of forests: each member, on the sample that its seed draws."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import pdtrc

from jaxcart.ensembles.base import MAX_SEED
from jaxcart.ensembles.forest.base import BaseForest
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import MatrixLike
from jaxcart.migration import is_possibly_format_1
from jaxcart.protocols import ForestMember
from jaxcart.testing.audit_case import OTHER_DATA_NOTE, AuditCase, CheckResult, ModelChecks
from jaxcart.testing.readers.ensembles import EnsembleChecks
from jaxcart.testing.readers.trees import create_tree_case, read_training_data

# Seeds are drawn with replacement. More repeats than chance gives this often are a violation.
MIN_REPEAT_PROBABILITY = 1e-6


def read_forest(
    model: BaseForest, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> Iterator[AuditCase | ModelChecks]:
    """Yield the checks of `model`, which was fitted on the other arguments, then its members."""
    data = read_training_data(model, X, y, sample_weight)
    parameters = model.estimator.get_params(deep=False) | model.get_params(deep=False)
    is_balanced = parameters.get("class_weight") == "balanced_subsample"
    data = data if is_balanced else data.apply_class_weight(parameters.get("class_weight"))
    members, samples = model.estimators_, model.estimators_samples_
    checks = EnsembleChecks(parameters)
    message = f"n_estimators={model.n_estimators}, but estimators_ has {len(members)} trees"
    checks.results.append(CheckResult("parameters", len(members) == model.n_estimators, message))

    def may_have_other_data(index: int) -> bool:
        return bool(model.warm_start) and index < len(members) - 1

    indices, current_members = [], []
    for index, member in enumerate(members):
        if member.n_samples_ == len(data.y):
            indices.append(index)
        elif may_have_other_data(index):
            checks.unchecked.append(OTHER_DATA_NOTE)
            continue
        else:
            raise ValueError(
                f"Tree {index} was drawn from {member.n_samples_} rows, but X has {len(data.y)}."
            )
        if checks.compare_tree_parameters(member, f"tree {index}", data):
            current_members.append(member)
        _check_bootstrap(checks, member, f"tree {index}", data, samples[index])
    checks.results.append(_check_distinct_seeds(current_members))
    yield checks.to_model_checks()

    for index in indices:
        member, sample, row_count = members[index], data, data.n_nonzero_weight_rows
        if member.n_draws_ is not None:
            counts = np.bincount(samples[index], minlength=len(data.y))
            sample = replace(data, weight=counts.astype(np.float64))
            row_count = replace(data, weight=member.draw_weight_).n_nonzero_weight_rows
        if is_balanced:
            sample = sample.apply_class_weight("balanced")
        case = create_tree_case(member, sample, row_count)
        yield replace(
            case,
            params=replace(case.params, shuffle_ties=True),
            tree_name=f"tree {index}",
            may_have_other_data=may_have_other_data(index),
        )


def _check_bootstrap(
    checks: EnsembleChecks, member: ForestMember, name: str, data: Dataset, rows: np.ndarray
) -> None:
    """Check that `member` drew its `rows` as `bootstrap`, `max_samples` and `data` require."""
    is_bootstrap, max_samples = member.n_draws_ is not None, checks.parameters["max_samples"]
    is_equal = is_bootstrap == checks.parameters["bootstrap"]
    checks.compare_parameter("bootstrap", is_equal, name, is_bootstrap)
    if not is_bootstrap:
        return
    actual_weight, expected_weight = (
        np.ones(len(data.y)) if weight is None else weight
        for weight in (member.draw_weight_, data.weight)
    )
    row_count, total_weight = data.n_nonzero_weight_rows, expected_weight.sum()
    is_fraction = not (max_samples is None or isinstance(max_samples, Integral))
    expected_size = max_samples or row_count
    if is_fraction:
        expected_size = max(1, int(max_samples * max(total_weight, row_count)))
    if is_fraction and total_weight < row_count and is_possibly_format_1(member.tree_):
        checks.unchecked.append("max_samples: an earlier release may have computed the sample size")
    else:
        message = (
            f"{name} has a sample of {len(rows)} rows, but max_samples={max_samples!r} gives "
            f"{expected_size}"
        )
        result = CheckResult("parameters", len(rows) == expected_size, message)
        checks.compare_with_fit(result, "max_samples")
    probabilities = actual_weight / actual_weight.sum()
    is_proportional = np.allclose(probabilities, expected_weight / total_weight, rtol=1e-9, atol=0)
    message = f"{name} did not draw its rows in proportion to sample_weight and class_weight"
    result = CheckResult("sample", is_proportional and expected_weight[rows].all(), message)
    checks.compare_with_fit(result, "the weights of the bootstrap")


def _check_distinct_seeds(members: Sequence[ForestMember]) -> CheckResult:
    """Check that `members` repeat no more seeds than independent draws plausibly would."""
    seed_counts = Counter(member.random_state for member in members)
    repeat_count = len(members) - len(seed_counts)
    # The number of repeats has approximately a Poisson distribution.
    mean_repeats = len(members) * (len(members) - 1) / 2 / MAX_SEED
    is_plausible = not repeat_count or (
        len(set(map(id, members))) == len(members)
        and pdtrc(repeat_count - 1, mean_repeats) >= MIN_REPEAT_PROBABILITY
    )
    seed = max(seed_counts, key=seed_counts.__getitem__, default=None)
    message = f"{seed_counts[seed]} trees have the same random_state={seed}, so they are copies"
    return CheckResult("independence", is_plausible, message)
