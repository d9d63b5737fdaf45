"""The internals of random forests and extra trees."""
