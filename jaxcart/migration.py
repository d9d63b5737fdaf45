"""Updating the state of a model that an earlier release saved or pickled.

Only this module knows the earlier formats. Format 1 is that of jaxcart 0.1.0, format 2 that of
0.2.0, and format 3 that of the development versions before 0.3.0. A migration adds each missing
attribute, with a value that keeps the model's predictions.

A `Tree` of format 1 needs no step, since the defaults of the fields that it lacks mean "unknown":
NaN `neighbours`, and `saw_missing` at every split.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxcart.tree.float32_sides import create_unknown_sides
from jaxcart.tree.structure import Tree

FORMAT_VERSION = 4  # of files and of pickles
UNMARKED_FORMAT_VERSION = 1  # of a pickle that stores no version


def check_format_version(version: int) -> None:
    """Raise ValueError if `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The model has format version {version}, and this jaxcart reads versions up to "
            f"{FORMAT_VERSION}. Upgrade jaxcart to read it."
        )


def migrate_estimator_state(state: dict[str, Any], version: int) -> None:
    """Update `state`, an estimator's attributes in format `version`, and its members in place."""
    check_format_version(version)
    _add_new_parameters(state)
    if "schema_" not in state:  # the estimator is not fitted
        return
    if version < 2:
        _migrate_from_version_1(state)
    if version < 3:
        _migrate_from_version_2(state)
    if version < 4:
        _migrate_from_version_3(state)


def _add_new_parameters(state: dict[str, Any]) -> None:
    """Give the defaults to the parameters that `state`, fitted or not, was stored without."""
    if "bootstrap" in state and "class_weight" not in state:  # a regression forest
        state.setdefault("store_targets", False)
    if "validation_fraction" in state:  # boosting
        state.setdefault("l2_regularization", 0.0)
        state.setdefault("monotonic_cst", None)
        if "alpha" not in state:  # only the regressor has that parameter
            state.setdefault("class_weight", None)
    if "splitter" not in state:  # only the single trees have that parameter
        return
    state.setdefault("max_surrogates", 0)
    if "chi2_alpha" in state:
        state.setdefault("loss_matrix", None)


def _migrate_from_version_1(state: dict[str, Any]) -> None:
    """Add the fitted attributes of version 2 to `state` and to its ensemble members."""
    if "cv_scores_" in state:  # the unpruned tree was not stored, so the leaf counts are unknown
        state["n_leaves_"] = None
    elif "baseline_" in state:  # boosting predicted with its current parameters
        state["loss_"] = state["loss"]
        for member in state["estimators_"].flat:
            member.learning_rate_ = float(state["learning_rate"])
            member.l2_regularization_ = 0.0
    elif "estimators_" in state:  # a forest stored one sampling setup for all its members
        for member in state["estimators_"]:
            for name in "n_samples_", "n_draws_", "draw_weight_":
                setattr(member, name, state[name])


def _migrate_from_version_2(state: dict[str, Any]) -> None:
    """Add the fitted attributes of version 3 to `state`.

    `migrate_schema_state` updates a `Schema`. The new fields of `JaxModel` and `Signature` need no
    step: each has a default that gives the behaviour of version 2.
    """
    if "cv_scores_" in state:  # cross-validation scored the alphas of the pruning path itself
        state.setdefault("cv_alphas_", np.array(state["ccp_alphas_"]))


def _migrate_from_version_3(state: dict[str, Any]) -> None:
    """Add the fitted attributes of version 4 to `state`."""
    if "learning_rate_" in state:  # a boosting member, which may have been stored on its own
        state["l2_regularization_"] = 0.0
    if "baseline_" in state:  # the validation losses of early stopping were not stored
        state.update(validation_score_=np.empty(0), best_iteration_=None, has_validation_set_=False)
    for member in _list_sampled_members(state):
        sides = create_unknown_sides(member.tree_.node_count)
        member.tree_ = replace(member.tree_, float32_sides=sides)


def _list_sampled_members(state: dict[str, Any]) -> list[Any]:
    """Return the members in `state` that may have been grown on a sample of the training rows."""
    if "baseline_" not in state:
        members = state.get("estimators_", ())
        return [member for member in members if vars(member).get("n_draws_") is not None]
    is_subsampled = state["subsample"] < 1 or "oob_improvement_" in state
    has_validation_rows = state["n_iter_no_change"] is not None
    return list(state["estimators_"].flat) if is_subsampled or has_validation_rows else []


def is_possibly_format_1(tree: Tree) -> bool:
    """Return whether `tree` has only default values in the fields that format 1 did not store.

    The stored version does not tell, since a model of format 1 may have been saved again since.
    """
    return bool(np.isnan(tree.neighbours).all() and tree.saw_missing[~tree.is_leaf].all())


def check_subsample_reproducible(tree: Tree, round_index: int) -> None:
    """Raise ValueError if `tree`, which differs from its round's subsample, may be of format 1."""
    if is_possibly_format_1(tree):
        raise ValueError(
            f"The rows of round {round_index} are unknown: jaxcart 0.1.0 drew subsample in "
            "another way, or these are not the training rows. Fit the model again."
        )


def migrate_schema_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return `state`, the stored fields of a `Schema` of any format version, as current fields.

    A schema of version 1 or 2 is recognized by its lack of `all_missing`, since a pickled schema
    has no version of its own. Those releases converted any unknown object to a category with `str`,
    so their models keep the lenient reader. Some did not record `zoned`, which becomes None:
    unknown.
    """
    if state.get("all_missing") is not None:
        return state
    return {"zoned": None, **state, "all_missing": (), "uses_lenient_reader": True}
