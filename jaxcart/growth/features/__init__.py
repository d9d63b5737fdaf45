"""Preparation of the feature matrix for the kernels: sorting, binning and row deduplication."""
