"""Splits on ordered categories, as the subsets that exports test.

A tree compares the code of an ordered category with a threshold. An export receives the category
itself, and already matches categories, including unseen ones, for its categorical splits.
"""

from dataclasses import replace

import numpy as np

from jaxcart.export.tree_sum import TreeSum, get_tree_sum
from jaxcart.inputs.schema import Schema
from jaxcart.protocols import Model
from jaxcart.tree.structure import Tree
from jaxcart.tree.surrogates import Surrogates


def get_export_tree_sum(model: Model) -> TreeSum:
    """Return the `TreeSum` of `model`, with a subset in each split on ordered categories."""
    tree_sum = get_tree_sum(model)
    trees = tuple(convert_ordered_splits(tree, model.schema_) for tree in tree_sum.trees)
    return tree_sum._replace(trees=trees)


def convert_ordered_splits(tree: Tree, schema: Schema) -> Tree:
    """Return `tree` with each split on an ordered feature of `schema` listing all categories."""
    if not schema.ordered:
        return tree
    if surrogates := tree.surrogates:
        listed = _list_categories(surrogates, schema)
        is_flipped = np.repeat(listed.is_reversed, np.diff(listed.category_offsets))
        surrogates = replace(
            listed,
            is_reversed=listed.is_reversed & ~np.isnan(listed.threshold),
            category_left=listed.category_left ^ is_flipped,
        )
    return replace(_list_categories(tree, schema), surrogates=surrogates)


def _list_categories[T: (Tree, Surrogates)](splits: T, schema: Schema) -> T:
    """Return `splits` with category lists in place of the thresholds on ordered features."""
    category_counts = np.zeros(schema.n_features, np.intp)
    for feature in schema.ordered:
        category_counts[feature] = len(schema.levels[feature] or ())
    is_threshold = (splits.feature >= 0) & ~np.isnan(splits.threshold)
    new_counts = category_counts[splits.feature.clip(0)] * is_threshold
    counts = np.diff(splits.category_offsets) + new_counts
    offsets = np.append(0, counts.cumsum())
    entry_splits = np.repeat(np.arange(len(counts)), counts)
    codes = (np.arange(offsets[-1]) - offsets[entry_splits]).astype(np.int32)
    goes_left = codes <= splits.threshold[entry_splits]
    is_converted = new_counts > 0
    is_old_entry = ~is_converted[entry_splits]
    codes[is_old_entry], goes_left[is_old_entry] = splits.category_codes, splits.category_left
    return replace(
        splits,
        threshold=np.where(is_converted, np.nan, splits.threshold),
        neighbours=np.where(is_converted[:, None], np.nan, splits.neighbours),
        category_offsets=offsets,
        category_codes=codes,
        category_left=goes_left,
    )
