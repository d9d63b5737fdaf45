"""Finding the best subset of a categorical feature's categories, for every splitter."""
