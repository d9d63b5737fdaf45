"""Reference Shapley values from their definition, and trees of chosen shapes to test them on."""

import itertools
import math
from fractions import Fraction

import numpy as np

import jaxcart
from jaxcart.inputs.schema import Schema
from jaxcart.protocols import copy_with
from jaxcart.tree.structure import LEAF, UNDEFINED, Tree


def get_child(tree, node, row):
    """Return the child of `node` that `row` goes to."""
    value, entries = row[tree.feature[node]], slice(*tree.category_offsets[node : node + 2])
    left = tree.missing_go_to_left[node]
    if np.isnan(tree.threshold[node]):
        left = dict(zip(tree.category_codes[entries], tree.category_left[entries])).get(value, left)
    elif not np.isnan(value):
        left = value <= tree.threshold[node]
    return (tree.children_left if left else tree.children_right)[node]


def compute_expectation(tree, row, known, node=0):
    """Return the prediction for `row`, averaged by training weight over features not `known`."""
    if tree.is_leaf[node]:
        return tree.value[node]
    if tree.feature[node] in known:
        return compute_expectation(tree, row, known, get_child(tree, node, row))
    weights = tree.weighted_n_node_samples
    children = tree.children_left[node], tree.children_right[node]
    return sum(
        weights[c] / weights[node] * compute_expectation(tree, row, known, c) for c in children
    )


def compute_by_subsets(tree, row):
    """Return the (feature, output, class) Shapley values of `row`, from every feature subset."""
    n = len(row)
    subsets = (s for size in range(n + 1) for s in itertools.combinations(range(n), size))
    expectations = {frozenset(known): compute_expectation(tree, row, known) for known in subsets}
    values = np.zeros((n, *tree.value.shape[1:]))
    for known in expectations:
        for feature in set(range(n)) - known:
            gain = expectations[known | {feature}] - expectations[known]
            values[feature] += gain / (n * math.comb(n - 1, len(known)))
    return values


def compute_by_leaves(tree, row):
    """Return a regressor's Shapley values of `row` in exact arithmetic, for integer weights.

    A leaf's term is a product over features, so subsets are summed by size and never enumerated.
    """
    values, weights = [Fraction(0)] * len(row), tree.weighted_n_node_samples.astype(int).tolist()
    for leaf in np.flatnonzero(tree.is_leaf & (tree.value[:, 0, 0] != 0)):
        factors, node = {}, leaf  # by feature: if unknown, and if known
        while (parent := tree.parent[node]) >= 0:
            fraction, taken = factors.get(tree.feature[parent], (1, 1))
            fraction *= Fraction(weights[node], weights[parent])
            factors[tree.feature[parent]] = (
                fraction,
                taken * int(get_child(tree, parent, row) == node),
            )
            node = parent
        n, by_size = len(factors), [1]
        for fraction, taken in factors.values():
            by_size = [a * fraction + b * taken for a, b in zip([*by_size, 0], [0, *by_size])]
        for feature, (fraction, taken) in factors.items():
            without, total = 0, 0
            for size in range(n):
                without = (by_size[size] - taken * without) / fraction
                total += without / (n * math.comb(n - 1, size))
            values[feature] += Fraction(tree.value[leaf, 0, 0]) * (taken - fraction) * total
    return np.array(values, float)


def make_chain_model(features, weights, values):
    """Return a regressor whose split i sends `x[features[i]] <= i / 5000` to leaf i."""
    node = np.arange(2 * len(features) + 1)
    is_split = (node % 2 == 0) & (node < node[-1])
    weights = np.where(is_split, np.cumsum(weights[::-1])[::-1][node // 2], weights[node // 2])
    tree = Tree(
        n_features=max(features) + 1,
        n_classes=np.ones(1, np.intp),
        children_left=np.where(is_split, node + 1, LEAF),
        children_right=np.where(is_split, node + 2, LEAF),
        feature=np.where(is_split, np.append(features, 0)[node // 2], UNDEFINED),
        threshold=np.where(is_split, node * 1e-4, UNDEFINED),
        missing_go_to_left=np.zeros(len(node), np.uint8),
        impurity=is_split * 1.0,
        impurity_decrease=is_split * 1.0,
        n_node_samples=weights,
        weighted_n_node_samples=weights * 1.0,
        value=values[node // 2].reshape(-1, 1, 1),
        category_offsets=np.zeros(len(node) + 1, np.intp),
        category_codes=np.zeros(0, np.int32),
        category_left=np.zeros(0, bool),
    )
    return copy_with(
        jaxcart.DecisionTreeRegressor(),
        schema_=Schema.create_numeric(tree.n_features),
        tree_=tree,
        max_features_=1,
    )
