"""`save` and `load`, and the file format that docs/saving.md specifies.

From the bottom up: `container` reads and writes the bytes, `value_codec` converts plain values to
and from JSON, and `model_codec` adds estimators. `model_checks` and `tree_checks` validate every
estimator that is saved or loaded.
"""
