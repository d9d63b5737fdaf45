"""The splitter that finds the exact best split from histograms. `splitter` has an overview."""
