"""A tree as a CASE expression whose nesting is bounded, however deep the tree is."""

from collections.abc import Callable, Iterator

from sqlglot import exp

from jaxcart.export.conditions import get_split_conditions, get_strict_conditions
from jaxcart.export.sql.dialects.base import Expression, join_terms
from jaxcart.export.sql.features import FeatureExpressions
from jaxcart.tree.structure import Tree

# Before 3.46, SQLite's parser allows about 15 nested CASEs, including those of the user's query.
MAX_NESTING = 6

type _Branch = tuple[int, int]  # a node, and a side of its split: 0 is left, and 1 is right


def create_tree_case(
    tree: Tree, features: FeatureExpressions, create_leaf: Callable[[int], Expression]
) -> Expression:
    """Return the expression that evaluates to ``create_leaf(node)`` for a row in the leaf `node`.

    One CASE per split would nest as deep as the tree. Instead, each split adds a WHEN for the child
    that needs less nesting, and the other child continues in the same CASE. A subtree's nesting is
    then its Strahler number, which is at most log2 of its leaf count. If that still reaches
    `MAX_NESTING`, the subtree's WHENs move into the enclosing CASE, with its own condition added.
    """
    children_left, children_right = tree.children_left.tolist(), tree.children_right.tolist()
    nesting = [0] * tree.node_count  # 0 for a leaf
    for node in reversed(range(tree.node_count)):
        if children_left[node] >= 0:
            left, right = nesting[children_left[node]], nesting[children_right[node]]
            nesting[node] = max(left, right) + (left == right)

    def iterate_branches(
        node: int, outer_conditions: list[_Branch]
    ) -> Iterator[tuple[list[_Branch], Expression]]:
        """Yield the conditions and the result of each WHEN for the subtree of `node`, in order."""
        while nesting[node]:
            children = children_left[node], children_right[node]
            side = int(nesting[children[1]] < nesting[children[0]])
            conditions = [*outer_conditions, (node, side)]
            if nesting[children[side]] < MAX_NESTING:
                yield conditions, create_case(children[side])
            else:
                yield from iterate_branches(children[side], conditions)
            node = children[1 - side]
        yield outer_conditions, create_leaf(node)

    def create_case(node: int) -> Expression:
        """Return the expression for the subtree of `node`. Its last branch is the ELSE."""
        *branches, (_, default) = iterate_branches(node, [])
        whens = [
            exp.If(
                this=join_terms(
                    exp.And, [_create_branch_test(tree, features, *test) for test in tests]
                ),
                true=result,
            )
            for tests, result in branches
        ]
        return exp.Case(ifs=whens, default=default) if whens else default

    return create_case(0)


def _create_branch_test(
    tree: Tree, features: FeatureExpressions, node: int, side: int
) -> Expression:
    """Return a test that is true if a row goes to `side` of `node`, and else false or NULL."""
    surrogates = tree.routing_surrogates
    if not surrogates or not (indices := surrogates.get_indices(node)):
        return features.create_test(get_split_conditions(tree, node)[side])
    splits = [get_strict_conditions(tree, node)]
    splits += [get_strict_conditions(surrogates, index) for index in indices]
    whens = [
        exp.If(this=features.create_test(condition), true=exp.Literal.number(result))
        for conditions in splits
        for result, condition in enumerate(conditions)
    ]
    default = exp.Literal.number(1 - tree.missing_go_to_left.item(node))
    return exp.EQ(this=exp.Case(ifs=whens, default=default), expression=exp.Literal.number(side))
