"""The fitted tree, and prediction with one tree or many."""
