"""The JAX code that grows and traverses trees. It does not import scikit-learn.

From the lowest layer to the highest: `primitives` (loops, sort keys, fixed-point sums), `backends`
(sequential or parallel execution), `criteria` (impurities), `state` (the arrays of a growing tree),
`splitters` (the split searches) and `growth` (the compiled entry points).
"""
