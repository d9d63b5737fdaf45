"""Conversion of a fitted estimator to one SQL expression.

`export` validates the arguments, `features` and `categories` read the table's columns, `trees`
writes each tree, and `predictions` combines the trees. All but `export` import sqlglot, which is
an optional dependency.
"""
