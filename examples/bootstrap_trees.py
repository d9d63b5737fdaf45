"""Fit 1,000 bootstrap trees, evaluate them and score each on the rows that it never saw.

All of it is one jitted function, on whichever device JAX uses.
"""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_diabetes

from jaxcart import batched_r2, fit_trees

N_TREES = 1000


@jax.jit
def score_out_of_bag(key, X, y):
    sampled_rows = jax.random.randint(key, (N_TREES, len(y)), 0, len(y))
    counts = jax.vmap(lambda rows: jnp.bincount(rows, length=len(y)))(sampled_rows)
    trees = fit_trees(X, y, sample_weight=counts, max_depth=3, min_samples_leaf=10)
    return batched_r2(y, trees(X), sample_weight=counts == 0)


scores = score_out_of_bag(jax.random.key(0), *load_diabetes(return_X_y=True))
low, median, high = jnp.percentile(scores, jnp.array([2.5, 50, 97.5]))
print(
    f"Out-of-bag R² of {len(scores):,} trees: median {median:.2f}, 95% from {low:.2f} to {high:.2f}"
)
