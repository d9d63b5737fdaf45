"""Running an estimator's methods under the caller's JAX mesh, transfer guards or trace.

`X` is gathered on one device as it is read, and all the work is done there, with the caller's mesh,
transfer guards and any enclosing trace suspended. JAX results are then sharded like the rows of
`X`.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from types import GeneratorType
from typing import Any, cast

import jax
import numpy as np

from jaxcart.inputs.matrix import MatrixLike
from jaxcart.runtime.settings import has_restrictions, is_tracing, suspend_placement_rules
from jaxcart.runtime.sharding import shard_like


def handle_placement[F: Callable[..., Any]](method: F) -> F:
    """Decorate a public estimator `method` whose first argument after `self` is `X`.

    The wrapper suspends the caller's JAX placement rules during the call, and places the result on
    the devices of `X`. A NumPy `X` with no such rules in force takes a fast path.
    """

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_view_array, args))
        kwargs = {name: _view_array(value) for name, value in kwargs.items()}
        X = args[0] if args else kwargs.get("X")
        is_on_host = type(X) is np.ndarray or not isinstance(X, jax.Array)
        if is_on_host and not (has_restrictions() or is_tracing()):
            return method(self, *args, **kwargs)
        with jax.core.eval_context(), suspend_placement_rules():
            return _shard_result(X, method(self, *args, **kwargs))

    return cast(F, wrapper)


def _view_array(value: object) -> object:
    """Return a new view of `value` if it is a NumPy array, and otherwise `value`.

    JAX caches the conversion of an array by object identity, regardless of `jax_enable_x64`, so
    jaxcart must not pass it the caller's own object. Unlike `view_numpy_arrays`, this function does
    not traverse nested lists, which may be a large `X`.
    """
    return value.view() if type(value) is np.ndarray else value


def _shard_result(X: MatrixLike, result: object) -> object:
    """Return `result` with each JAX array in it sharded like the rows of `X`, if `X` is one too."""
    if isinstance(result, GeneratorType):
        return _shard_stages(X, result)
    if isinstance(result, list):  # one item per output
        return [_shard_result(X, item) for item in result]
    if isinstance(X, jax.Array) and isinstance(result, jax.Array):
        return shard_like(X, result)
    return result


def _shard_stages(X: MatrixLike, stages: Iterator[object]) -> Iterator[object]:
    """Yield the items of a `staged_*` method's generator `stages`, each sharded like `X`."""
    while True:
        # The context ends before `yield`, so the caller's code runs under the caller's settings.
        with jax.core.eval_context(), suspend_placement_rules():
            stage = _shard_result(X, next(stages, None))
        if stage is None:
            return
        yield stage
