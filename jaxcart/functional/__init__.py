"""`fit_trees`: tree growth as a pure function of arrays, for `jit`, `vmap` and `shard_map`.

`fit` is the entry point, and `arguments` and `limits` validate its arguments. Arrays with values go
to `eager`. Tracers go to `traced`, which divides the stack over a mesh and binds `primitive`.
Both paths flatten the stack (`stack`), grow its distinct trees in `batches`, convert them to the
arrays of a `JaxModel` (`packing`, `thresholds`), and derive the other models by `pruning` and
`subtrees`.
"""
