"""Growth of one tree on a CPU, a node at a time, in a single native function.

The level-wise kernels pass over all the rows for each level, which suits an accelerator and shallow
trees. In a deep tree most nodes are small. Finishing one subtree before the next keeps their rows
in the CPU cache, and lets a node skip the features that an ancestor found to be constant.

`grow` has the loop over nodes, `visit` the steps for one node, and `search` the loop over its
features. A feature is searched by `rank_histogram`, or by `random_threshold` in extra trees.
Neither sorts anything in a node.
"""
