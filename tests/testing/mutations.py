"""Helpers that turn a correct model into an incorrect one."""

import re
from dataclasses import replace

import numpy as np
import pytest

from jaxcart.protocols import copy_with
from jaxcart.testing import audit


def edit_node(model, array_name, node_index, transform):
    """Return a copy of `model` with `transform` applied to one element of its tree's array."""
    array = getattr(model.tree_, array_name).copy()
    array[node_index] = transform(array[node_index])
    return copy_with(model, tree_=replace(model.tree_, **{array_name: array}))


def collapse_node(model, node_index):
    """Return a copy of `model` in which `node_index` is a leaf."""
    is_collapsed = np.arange(model.tree_.node_count) == node_index
    return copy_with(model, tree_=model.tree_.collapse(is_collapsed))


def list_splits(model):
    """Return the indices of the split nodes of `model`."""
    return np.flatnonzero(model.tree_.children_left >= 0).tolist()


def assert_audit_fails(prefix, model, *data):
    """Assert that the audit's message starts with `prefix`, a string or a compiled pattern."""
    pattern = prefix.pattern if isinstance(prefix, re.Pattern) else re.escape(prefix)
    with pytest.raises(AssertionError, match=f"^{pattern}"):
        audit(model, *data)
