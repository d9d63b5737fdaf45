"""Conversion of a fitted model for another runtime: JAX, scikit-learn, ONNX or SQL.

The estimators' `to_jax` and `to_sklearn` methods call this package, so it cannot import their
classes. It types them with `jaxcart.protocols`, and every exporter starts from the
`tree_sum.TreeSum` that an estimator provides.
"""
