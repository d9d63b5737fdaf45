"""Thread-local overrides of JAX's settings, so that the caller's settings cannot change results."""

from collections.abc import Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    _GeneratorContextManager,
    contextmanager,
    suppress,
)
from operator import attrgetter
from typing import Any, Protocol

import jax
import jax.core
from jax._src.config import config_states
from jax.extend.core import take_current_trace
from jax.sharding import get_abstract_mesh


class _Setting(Protocol):
    """A JAX setting. Calling it returns a context manager that overrides it on this thread."""

    @property
    def value(self) -> object: ...

    def __call__(self, value: Any, /) -> AbstractContextManager[object]: ...


type _Overrides = list[tuple[_Setting, object]]  # each setting, and its new value


def find_settings(**values: object) -> _Overrides:
    """Return overrides for the settings named in `values`, skipping those that this JAX lacks.

    `config_states` is private, but nothing else has a context manager for every setting.
    """
    return [(config_states[name], value) for name, value in values.items() if name in config_states]


# Settings that forbid or check what a compiled kernel does. Each is off while its value is falsy.
_RESTRICTIONS = find_settings(
    jax_transfer_guard_host_to_device="allow",
    jax_transfer_guard_device_to_device="allow",
    jax_transfer_guard_device_to_host="allow",
    jax_disable_jit=False,
    jax_no_tracing=False,
    jax_no_execution=False,
    jax_debug_nans=False,
    jax_debug_infs=False,
)
# Settings that change what is traced or lowered, with the values that the kernels are written for.
_TRACE_SETTINGS = find_settings(
    jax_numpy_dtype_promotion="standard",
    jax_numpy_rank_promotion="allow",
    jax_default_matmul_precision=None,
    jax_threefry_partitionable=True,
    jax_cpu_flush_subnormals=True,
    jax_check_static_indices=False,
    jax_check_tracer_leaks=False,
    jax_error_checking_behavior_nan="ignore",
    jax_error_checking_behavior_divide="ignore",
    jax_error_checking_behavior_oob="ignore",
    jax_allowed_constants_max_bytes=-1,
    eager_constant_folding=False,
)
_RESTRICTION_SETTINGS = [setting for setting, _ in _RESTRICTIONS]
_get_value = attrgetter("value")

with jax.core.eval_context(), take_current_trace() as _EVAL_TRACE:
    pass  # the trace that is current outside all transformations


def use_kernel_settings(x64: bool = True) -> _GeneratorContextManager[None]:
    """Return a context manager or decorator that applies the settings that the kernels assume.

    It sets `jax_enable_x64` to `x64`, pins the settings that change a trace, and includes
    `suspend_placement_rules`. Other threads are unaffected.
    """
    return override_settings([(jax.enable_x64, x64), *_TRACE_SETTINGS])


def suspend_placement_rules() -> _GeneratorContextManager[None]:
    """Return a context manager or decorator that suspends the caller's restrictions on JAX.

    Those are the active mesh, the transfer guards and the debugging modes. Other threads are
    unaffected.
    """
    return override_settings([])


def has_restrictions() -> bool:
    """Return whether `suspend_placement_rules` may have an effect. This is much cheaper than it."""
    return any(map(_get_value, _RESTRICTION_SETTINGS)) or not get_abstract_mesh().empty


@contextmanager
def override_settings(overrides: _Overrides) -> Iterator[None]:
    """Apply `overrides` and `suspend_placement_rules`, on this thread only."""
    contexts = [setting(value) for setting, value in overrides if setting.value != value]
    is_restricted = has_restrictions()
    if not (contexts or is_restricted):
        yield
        return
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        if is_restricted:
            _suspend_restrictions(stack)
        yield


def _suspend_restrictions(stack: ExitStack) -> None:
    """Disable each active restriction, and the active mesh, until `stack` exits."""
    for setting, value in _RESTRICTIONS:
        if setting.value:
            stack.enter_context(setting(value))
    if not get_abstract_mesh().empty:
        with suppress(ValueError):  # raised while tracing: the mesh belongs to the caller's program
            stack.enter_context(jax.set_mesh(None))


def is_tracing() -> bool:
    """Return whether this thread is inside a JAX transformation."""
    with take_current_trace() as trace:
        return trace is not None and trace is not _EVAL_TRACE
