"""The check for results that describe a tree's own splits, and not its surrogates."""

from dataclasses import replace

import numpy as np

from jaxcart.inputs.matrix import Matrix
from jaxcart.runtime.devices import resolve_devices
from jaxcart.tree.predict import find_leaves
from jaxcart.tree.structure import Tree


def check_surrogates_unused(tree: Tree, matrix: Matrix, caller: str) -> None:
    """Raise ValueError, naming `caller`, if surrogates change a leaf of the encoded `matrix`."""
    if not tree.routing_surrogates:
        return
    (device,) = resolve_devices("cpu")
    actual, without_surrogates = (
        np.asarray(find_leaves(variant, matrix, device=device))
        for variant in (tree, replace(tree, surrogates=None))
    )
    if len(rows := np.flatnonzero(actual != without_surrogates)):
        raise ValueError(
            f"Row {rows[0]} of X reaches its leaf by a surrogate split, which {caller} cannot "
            "describe. Leave such rows out, or fit with max_surrogates=0."
        )
