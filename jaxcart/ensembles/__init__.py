"""Forests and gradient boosting.

The public estimators are the modules `forest_*`, `boosting_*` and `extra_trees`, which pickles
name. Their internals are in the subpackages `forest` and `boosting`. Both kinds of ensemble grow
all their trees on one sorted or binned copy of `X`, and vary only the weights and the targets.
"""
