"""Kernels that run fitted trees: leaf indices, sums of leaf values and SHAP values."""
