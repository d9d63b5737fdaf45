"""Give the data of a warm start and the retained members the same category and class codes.

A category's code is its index in the sorted `Schema.levels` of its feature. New categories
therefore shift the codes of old ones, and the retained trees must be recoded.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxcart.inputs.columns import sort_category_values
from jaxcart.inputs.dataset import Dataset
from jaxcart.inputs.matrix import Matrix
from jaxcart.inputs.schema import Schema
from jaxcart.protocols import TreeModel, copy_with
from jaxcart.runtime.arrays import NumpyArray


def is_identical_schema(first: Schema, second: Schema) -> bool:
    """Return whether two schemas are equal in all fields, including those that `==` ignores."""
    return first.__getstate__() == second.__getstate__()


def extend_schema(fitted: Schema, fitted_matrix: Matrix, data: Dataset) -> Schema:
    """Return the `fitted` schema plus the categories that only `data` has.

    `fitted_matrix` holds the rows of `data` as `fitted` encodes them. A category is new if it is
    missing there but not in `data.X`. This finds it by the rules that prediction uses to match
    categories, which are more lenient than `==`.
    """
    kinds, levels = list(fitted.kinds), list(fitted.levels)
    for feature, (old_levels, new_levels) in enumerate(zip(fitted.levels, data.schema.levels)):
        if old_levels is None or new_levels is None:
            continue
        codes = np.asarray(data.X[:, feature])[np.isnan(np.asarray(fitted_matrix[:, feature]))]
        if unseen := [new_levels[int(code)] for code in np.unique(codes[codes >= 0])]:
            if feature in fitted.ordered and feature not in fitted.all_missing:
                raise ValueError(
                    f"Feature {fitted.get_feature_name(feature)!r} is ordered, so warm_start "
                    f"cannot add the categories {unseen}. Declare them in the first fit."
                )
            levels[feature] = sort_category_values([*old_levels, *unseen])
            kinds[feature] = kinds[feature] if old_levels else data.schema.kinds[feature]
    extended = replace(fitted, kinds=tuple(kinds), levels=tuple(levels))
    return _update_all_missing_features(extended, data.schema)


def _update_all_missing_features(fitted: Schema, new: Schema) -> Schema:
    """Return `fitted`, with the properties in `new` of each feature that had no value before."""
    updated = set(fitted.all_missing) - set(new.all_missing)
    if not updated:
        return fitted
    n_features = fitted.n_features

    def merge_fields(old: Sequence[Any] | None, current: Sequence[Any] | None) -> tuple[Any, ...]:
        old, current = old or [None] * n_features, current or [None] * n_features
        return tuple((current if index in updated else old)[index] for index in range(n_features))

    zoned = (set(fitted.zoned or ()) - updated) | (set(new.zoned or ()) & updated)
    ordered = (set(fitted.ordered) - updated) | (set(new.ordered) & updated)
    level_dtypes = merge_fields(fitted.level_dtypes, new.level_dtypes)
    return replace(
        fitted,
        kinds=merge_fields(fitted.kinds, new.kinds),
        levels=merge_fields(fitted.levels, new.levels),
        level_dtypes=level_dtypes if any(level_dtypes) else None,
        zoned=tuple(sorted(zoned)),
        ordered=tuple(sorted(ordered)),
        all_missing=tuple(index for index in fitted.all_missing if index not in updated),
    )


def recode_members[M: TreeModel](members: list[M], old: Schema, new: Schema) -> list[M]:
    """Return `members`, which use the `old` schema, with the category codes of the `new` one.

    Predictions do not change: no split lists a new category, so it is still treated as missing.
    """
    if is_identical_schema(new, old):
        return members
    # new_codes[offsets[feature] + old code] is the new code.
    offsets = np.cumsum([0, *(len(levels or ()) for levels in old.levels)])
    new_codes = np.empty(offsets[-1], np.int32)
    for offset, old_levels, new_levels in zip(offsets, old.levels, new.levels):
        code_by_level = {level: code for code, level in enumerate(new_levels or ())}
        codes = [code_by_level[level] for level in old_levels or ()]
        new_codes[offset : offset + len(codes)] = codes

    def recode_member(member: M) -> M:
        tree = member.tree_
        features = np.repeat(tree.feature, np.diff(tree.category_offsets))
        category_codes = new_codes[offsets[features] + tree.category_codes]
        return copy_with(member, schema_=new, tree_=replace(tree, category_codes=category_codes))

    return list(map(recode_member, members))


def recode_classes(data: Dataset, fitted_classes: list[NumpyArray]) -> Dataset:
    """Return `data` with `y` as indices into `fitted_classes`, which has one array per output.

    Raises ValueError if `data` has a class that `fitted_classes` lacks.
    """
    assert data.classes is not None
    columns = []
    for codes, labels, fitted_labels in zip(data.y.T, data.classes, fitted_classes):
        code_by_label = {label: code for code, label in enumerate(fitted_labels.tolist())}
        if unseen := [label for label in labels.tolist() if label not in code_by_label]:
            raise ValueError(
                "y must hold only the classes of the earlier fit, since warm_start cannot add "
                f"classes; got new ones: {unseen}."
            )
        columns.append(np.array([code_by_label[label] for label in labels.tolist()])[codes])
    return replace(data, y=np.stack(columns, axis=1), classes=tuple(fitted_classes))
