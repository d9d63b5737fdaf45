"""Deciding whether a custom impurity is negative by mistake, or only by rounding.

A formula such as `mean(y²) − mean(y)²` is never negative in exact arithmetic, but cancellation can
take it below zero by far more than the precision of its result. So the possible error is estimated
by following the formula's operations, and only an impurity below that margin counts as invalid.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, Literal, Var

from jaxcart.kernels.criteria.criterion import Criterion, compute_impurity, compute_statistics
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.runtime.floats import TOLERANCE


def is_negative_beyond_rounding(
    criterion: Criterion,
    impurity: Array,
    averages: tuple[Array, ...],
    centre: Array,
    min_y: Array,
    max_y: Array,
) -> Array:
    """Return whether `impurity` is further below zero than rounding can explain.

    `impurity` is `criterion.impurity(averages, centre)` for one output of a node whose targets lie
    in `[min_y, max_y]`. The rounding errors of the statistics are estimated at those two ends.
    """
    centre_error = TOLERANCE * jnp.abs(centre)

    def estimate_statistic_errors(y: Array) -> tuple[Array, ...]:
        function = partial(compute_statistics, criterion)
        return _propagate_errors(function, (y, centre), (jnp.zeros_like(y), centre_error))

    statistic_errors = jax.vmap(estimate_statistic_errors)(jnp.stack([min_y, max_y]))
    average_errors = [
        errors.max(0) + TOLERANCE * _get_finite_magnitude(average)
        for errors, average in zip(statistic_errors, averages)
    ]
    function = partial(compute_impurity, criterion)
    margin = _propagate_errors(function, (averages, centre), (average_errors, centre_error))
    return impurity < -margin


def _propagate_errors[Result](
    function: Callable[..., Result], arguments: PyTree, argument_errors: PyTree
) -> Result:
    """Return the absolute errors of `function(*arguments)`, given the `argument_errors`.

    The jaxpr of `function` is evaluated one equation at a time. Each equation runs again with each
    operand perturbed by its error. The error of its result is the sum of the changes, plus
    `TOLERANCE` of the result. That finds cancellation anywhere, and needs no derivatives.
    """
    traced, result_types = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr = traced.jaxpr
    values = dict(zip(jaxpr.constvars, traced.consts))
    values.update(zip(jaxpr.invars, jax.tree.leaves(arguments)))
    errors = dict(zip(jaxpr.invars, jax.tree.leaves(argument_errors)))

    def evaluate_jaxpr(step: Jaxpr, perturbed: Var | None = None) -> list[Array]:
        operands = (values[v] + errors[v] if v is perturbed else values[v] for v in step.invars)
        return jax.core.eval_jaxpr(step, [], *operands)

    for equation in jaxpr.eqns:
        inputs = list(dict.fromkeys(v for v in equation.invars if not isinstance(v, Literal)))
        step = jaxpr.replace(constvars=[], invars=inputs, eqns=[equation], outvars=equation.outvars)
        results = evaluate_jaxpr(step)
        perturbed_runs = [evaluate_jaxpr(step, v) for v in inputs if v in errors]
        for variable, result, *perturbed_results in zip(step.outvars, results, *perturbed_runs):
            values[variable] = result
            if jnp.issubdtype(result.dtype, jnp.floating):
                changes = (_get_finite_magnitude(x - result) for x in perturbed_results)
                precision = max(TOLERANCE, 4 * float(jnp.finfo(result.dtype).eps))
                errors[variable] = sum(changes, precision * _get_finite_magnitude(result))

    result_errors = [
        jnp.zeros(result_type.shape)
        if isinstance(variable, Literal) or variable not in errors
        else errors[variable]
        for variable, result_type in zip(jaxpr.outvars, jax.tree.leaves(result_types))
    ]
    return jax.tree.unflatten(jax.tree.structure(result_types), result_errors)


def _get_finite_magnitude(value: Array) -> Array:
    """Return `abs(value)`, or 0 where `value` is not finite."""
    return jnp.where(jnp.isfinite(value), jnp.abs(value), 0)
