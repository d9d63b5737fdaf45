"""The data-parallel backend, for accelerators: whole-array operations, one lane per row."""
