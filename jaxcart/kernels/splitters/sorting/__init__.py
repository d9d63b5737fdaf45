"""The splitters that scan a node's rows in the sorted order of each feature.

`PresortedSplitter` and `NodeSortSplitter` differ only in how they obtain that order.
"""
