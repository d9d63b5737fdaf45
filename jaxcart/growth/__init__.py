"""The host side of tree growth: choose a strategy, prepare the features and drive the kernels.

`grower.TreeGrower` is the entry point. For each batch of trees it

1. asks `strategy.choose_strategy` how the batch should grow,
2. scales the targets (`targets`) and sorts or bins the features (`features`),
3. sizes the kernels' buffers (`job`) and calls the kernels (`drivers`), and
4. converts the kernels' node tables to `Tree` objects (`assemble`).
"""
