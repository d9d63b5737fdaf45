"""A frozen copy of a custom `Criterion`, for use as a static argument of the kernels.

JAX reuses a compiled kernel if its static arguments are equal, and functions are equal by identity.
But a criterion's functions may read closures, globals or attributes that change between fits. So
each fit traces them to jaxprs, and the copy evaluates those. Two copies are equal, and share their
kernels, exactly when the traced operations and constants match.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.typing import ArrayLike

from jaxcart.cache.primitive import enter_kernel
from jaxcart.kernels.criteria.closures import view_captured_arrays
from jaxcart.kernels.criteria.criterion import Criterion, Side, compute_impurity, compute_statistics
from jaxcart.kernels.primitives.pytrees import PyTree
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.settings import use_kernel_settings

type _Shapes = tuple[tuple[int, ...], ...]


class _Trace(NamedTuple):
    """One function, traced for one set of argument shapes."""

    jaxpr: Jaxpr
    constants: list[NumpyArray]
    result_types: PyTree  # of `jax.ShapeDtypeStruct`


class _TracedFunction:
    """A callable that evaluates the traces of `function`, which `traces` holds by argument shapes.

    Two are equal if their `fingerprint` is, which covers all functions of the criterion. This is
    deliberately not a dataclass: the disk cache then cannot describe it, and so never stores its
    constants, which may be the user's data.
    """

    def __init__(
        self, function: Callable[..., PyTree], traces: dict[_Shapes, _Trace], fingerprint: Hashable
    ) -> None:
        self._function, self._traces = function, traces
        self._fingerprint, self._hash = fingerprint, hash(fingerprint)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the original function, which a worker process traces for itself."""
        return partial, (self._function,)

    def __call__(self, *arguments: PyTree) -> PyTree:
        jaxpr, constants, result_types = self._traces[_get_shapes(arguments)]
        results = jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(result_types), results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TracedFunction) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return self._hash


def snapshot_criterion(criterion: Criterion, n_classes: Sequence[int] | None) -> Criterion:
    """Return a copy of `criterion` whose functions no longer read anything that can change.

    `n_classes` has an entry for each output of a classifier, and is None for a regressor.
    """
    if isinstance(criterion.statistics, _TracedFunction):
        return criterion
    traces_by_name: dict[str, dict[_Shapes, _Trace]] = {}

    def record_trace(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        result = _trace_function(name, function, arguments)
        traces_by_name.setdefault(name, {})[_get_shapes(arguments)] = result
        return result.result_types

    isolated = view_captured_arrays(criterion)
    has_custom_gain = type(criterion).gain is not Criterion.gain or criterion.n_searched is not None
    with use_kernel_settings(), enter_kernel():
        for shape in [()] if n_classes is None else [(n,) for n in sorted(set(n_classes))]:
            y: PyTree = jax.ShapeDtypeStruct(shape, np.float64)
            statistics = record_trace("statistics", partial(compute_statistics, isolated), y, y)
            record_trace("impurity", partial(compute_impurity, isolated), statistics, y)
            if has_custom_gain:
                weight: PyTree = jax.ShapeDtypeStruct((), np.float64)
                side = Side(weight, y, list(statistics[: criterion.n_searched]))
                record_trace("gain", partial(view_captured_arrays(isolated.gain)), side, side, y)
    fingerprint = tuple(
        _fingerprint_jaxpr(jaxpr, constants)
        for traces in traces_by_name.values()
        for jaxpr, constants, _ in traces.values()
    )
    snapshot = copy.copy(criterion)
    for name, traces in traces_by_name.items():
        vars(snapshot)[name] = _TracedFunction(getattr(criterion, name), traces, fingerprint)
    return snapshot


def _get_shapes(arguments: PyTree) -> _Shapes:
    """Return the shape of each leaf of `arguments`."""
    return tuple(np.shape(leaf) for leaf in jax.tree.leaves(arguments))


def _trace_function(
    name: str, function: Callable[..., PyTree], arguments: tuple[PyTree, ...]
) -> _Trace:
    """Trace `function`, the criterion's attribute `name`, for the shapes of `arguments`.

    `function` must be a new object, since JAX caches traces by the identity of the function.
    """
    traced, result_types = jax.make_jaxpr(function, return_shape=True)(*arguments)
    if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        raise TypeError(
            f"criterion.{name} closes over a JAX tracer. A criterion is static: under jit or vmap, "
            "its parameters must be Python or NumPy values."
        )
    return _Trace(traced.jaxpr, [np.array(constant) for constant in traced.consts], result_types)


def _fingerprint_jaxpr(jaxpr: Jaxpr, constants: Sequence[ArrayLike]) -> Hashable:
    """Return a value for `jaxpr` and `constants` that is equal only for the same computation."""
    indices: dict[object, int] = {}

    def fingerprint_variables(variables: Sequence[Var | Literal]) -> Hashable:
        return tuple(
            (variable.aval, _fingerprint_array(variable.val))
            if isinstance(variable, Literal)
            else (variable.aval, indices.setdefault(variable, len(indices)))
            for variable in variables
        )

    inputs = fingerprint_variables([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(
        (
            equation.primitive,
            fingerprint_variables([*equation.invars, *equation.outvars]),
            _fingerprint_parameters(equation.params),
        )
        for equation in jaxpr.eqns
    )
    outputs = fingerprint_variables(jaxpr.outvars)
    return inputs, equations, outputs, tuple(map(_fingerprint_array, constants))


def _fingerprint_array(array: ArrayLike) -> bytes:
    """Return the bytes of `array`. The abstract value of its variable has its shape and dtype."""
    return np.asarray(array).tobytes()


def _fingerprint_parameters(value: object) -> Hashable:
    """Return a hashable form of `value`, the parameters of an equation or one of them."""
    if isinstance(value, dict):
        # Beside a `call_jaxpr` are only derivative rules, which are new objects in every trace.
        names = ["call_jaxpr"] if "call_jaxpr" in value else sorted(value)
        return tuple((name, _fingerprint_parameters(value[name])) for name in names)
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint_parameters, value))
    if isinstance(value, ClosedJaxpr):
        return _fingerprint_jaxpr(value.jaxpr, value.consts)
    return _fingerprint_jaxpr(value, ()) if isinstance(value, Jaxpr) else value
