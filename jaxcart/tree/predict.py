"""Prediction with one tree: each row's leaf, and its path from the root."""

import weakref
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn import get_config

from jaxcart.runtime.arrays import AnyArray, NumpyArray
from jaxcart.runtime.devices import Device, is_accelerator
from jaxcart.runtime.matrices import AnyMatrix
from jaxcart.tree.columnwise_traversal import find_leaves_by_columns, should_traverse_by_columns
from jaxcart.tree.node_arrays import TreeNodes, get_root_indices
from jaxcart.tree.scalar_traversal import find_leaves_in_python, should_traverse_in_python
from jaxcart.tree.traversal import Traverser

type SparseMatrix = sparse.csr_array | sparse.csr_matrix

MIN_REPEATED_PATHS = 2**11  # fewer do not repay the fixed cost of indexing a sparse matrix
PATH_BLOCK_SIZE = 2**12  # paths that are written together, which stay in the cache

# Each traverser holds only a weak proxy of its tree, so that the entry is deleted with the tree.
_traversers: weakref.WeakKeyDictionary[TreeNodes, Traverser] = weakref.WeakKeyDictionary()


def find_leaves(tree: TreeNodes, X: AnyMatrix, *, device: Device, n_threads: int = 1) -> AnyArray:
    """Return the index of the leaf of `tree` that each row of the float matrix `X` reaches.

    The work runs on `device`, with up to `n_threads` threads. If `X` is a JAX array, the result is
    one too, on the device of `X`.
    """
    is_numeric = not len(tree.category_codes) and tree.routing_surrogates is None
    if type(X) is np.ndarray and is_numeric and not is_accelerator(device):
        if should_traverse_in_python(tree, len(X)):
            return find_leaves_in_python(tree, X)
        if should_traverse_by_columns(tree, X, n_threads):
            return find_leaves_by_columns(tree, X)
    if (traverser := _traversers.get(tree)) is None:
        traverser = _traversers.setdefault(tree, Traverser([weakref.proxy(tree)]))
    return traverser.find_leaves(X, device, n_threads, 0)


def build_decision_path(trees: Sequence[TreeNodes], leaves: AnyArray) -> SparseMatrix:
    """Return a matrix with a 1 at each node on the paths to the (row, tree) `leaves` of `trees`.

    It has a column for each node of each tree in turn.
    """
    leaves = np.asarray(leaves)
    if len(trees) == 1 and len(leaves) >= max(trees[0].node_count + 1, MIN_REPEATED_PATHS):
        # Rows share leaves, and copying a path is faster than following it.
        is_reached = np.bincount(leaves[:, 0]) > 0
        paths = build_decision_path(trees, np.flatnonzero(is_reached)[:, None])
        return paths[(is_reached.cumsum() - 1).take(leaves[:, 0])]
    roots, parents = get_root_indices(trees), trees[0].parent
    if len(trees) > 1:  # for one tree and few rows, this copy would take most of the time
        parents = np.concatenate([root + tree.parent for root, tree in zip(roots, trees)])
    depths = [tree.depth.take(tree_leaves) for tree, tree_leaves in zip(trees, leaves.T)]
    nodes, lengths = (leaves + roots).ravel(), np.stack(depths, axis=1).ravel() + 1
    stops = lengths.cumsum()
    index_dtype = sparse.get_index_dtype(maxval=max(stops[-1], len(parents)))
    indptr = np.append(0, stops[len(trees) - 1 :: len(trees)]).astype(index_dtype)
    indices = np.empty(indptr[-1], index_dtype)
    for start in range(0, len(nodes), PATH_BLOCK_SIZE):
        block = slice(start, start + PATH_BLOCK_SIZE)
        _write_paths(parents, nodes[block], lengths[block], stops[block], indices)
    shape = len(leaves), len(parents)
    is_array = get_config()["sparse_interface"] == "sparray"
    matrix_type = sparse.csr_array if is_array else sparse.csr_matrix
    return matrix_type((np.ones(len(indices), np.intp), indices, indptr), shape)


def _write_paths(
    parents: NumpyArray,
    leaves: NumpyArray,
    lengths: NumpyArray,
    stops: NumpyArray,
    indices: NumpyArray,
) -> None:
    """Write the paths to `leaves`, which have `lengths` nodes, to `indices` before `stops`."""
    # With the longest paths first, those that are not yet at their roots are always a prefix.
    order = lengths.astype(np.min_scalar_type(lengths.max())).argsort(kind="stable")[::-1]
    nodes, positions = leaves[order], stops[order]
    for count in (len(leaves) - np.bincount(lengths).cumsum()[:-1]).tolist():
        nodes, positions = nodes[:count], positions[:count] - 1
        indices[positions] = nodes
        nodes = parents.take(nodes)
