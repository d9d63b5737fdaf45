"""A textbook regression tree passes `check_tree_builder`, and five classic mistakes in it fail."""

import inspect

import numpy as np

from jaxcart.testing import check_tree_builder


def build_tree(X, y, min_samples_leaf=1):
    """Return the arrays of a CART regression tree. Children come before their parents."""
    nodes = []

    def find_best_split(X, y):
        """Return the (feature, threshold) with the least cost J, or None if none is allowed."""
        best_split, best_cost = None, np.inf
        for feature, column in enumerate(X.T):
            order = column.argsort(kind="stable")
            x, sorted_y = column[order], y[order]
            for left_count in range(1, len(y)):
                left, right = sorted_y[:left_count], sorted_y[left_count:]
                if min(len(left), len(right)) < min_samples_leaf:
                    continue
                if x[left_count - 1] == x[left_count]:
                    continue
                cost = (len(left) * left.var() + len(right) * right.var()) / len(y)
                if cost < best_cost:
                    best_split, best_cost = (feature, x[left_count - 1]), cost
        return best_split

    def grow_subtree(X, y):
        """Append the nodes of the tree of these rows, and return the index of its root."""
        split = find_best_split(X, y) if y.min() < y.max() else None
        left = right = feature = threshold = None
        if split is not None:
            feature, threshold = split
            goes_left = X[:, feature] <= threshold
            left = grow_subtree(X[goes_left], y[goes_left])
            right = grow_subtree(X[~goes_left], y[~goes_left])
        nodes.append((left, right, feature, threshold, y.mean(), len(y)))
        return len(nodes) - 1

    grow_subtree(X, y)
    names = "children_left", "children_right", "feature", "threshold", "value", "n_node_samples"
    return dict(zip(names, zip(*nodes)))


# The correct code and the incorrect code of each mistake.
MISTAKES = {
    "< for <=": ("<= threshold", "< threshold"),
    "unweighted child impurity": (
        "(len(left) * left.var() + len(right) * right.var()) / len(y)",
        "(left.var() + right.var()) / 2",
    ),
    "skipped last threshold": ("range(1, len(y))", "range(1, len(y) - 1)"),
    "split between equal values": ("x[left_count - 1] == x[left_count]", "False"),
    "off-by-one in min_samples_leaf": ("< min_samples_leaf", "<= min_samples_leaf"),
}


def create_incorrect_builder(mistake):
    """Return `build_tree` with the edit to its source that `MISTAKES` lists under `mistake`."""
    namespace = {"np": np}
    exec(inspect.getsource(build_tree).replace(*MISTAKES[mistake]), namespace)
    return namespace["build_tree"]


def main() -> None:
    print(check_tree_builder(build_tree, criterion="squared_error"))
    for mistake in MISTAKES:
        print(f"\nMistake: {mistake}")
        try:
            check_tree_builder(create_incorrect_builder(mistake), criterion="squared_error")
        except AssertionError as error:
            print(error)


if __name__ == "__main__":
    main()
