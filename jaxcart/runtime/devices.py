"""Selecting JAX devices, and detecting a forked process in which no device is usable."""

import os
import sys
from collections.abc import Sequence
from operator import attrgetter

import jax

from jaxcart.runtime.arrays import view_numpy_arrays
from jaxcart.runtime.settings import suspend_placement_rules

type Device = jax.Device
type DeviceSpec = str | Device | Sequence[str | Device] | None  # the value of a `device` parameter

SEQUENTIAL_PLATFORMS: tuple[str, ...] = ("cpu",)  # all others use the data-parallel kernels
SUPPORTED_PLATFORMS = "cpu", "gpu", "cuda", "rocm"  # these have float64, and bit casts to int64

_is_forked_after_jax_start = False


def is_accelerator(device: Device) -> bool:
    """Return whether `device` runs the data-parallel kernels rather than the sequential ones."""
    return device.platform not in SEQUENTIAL_PLATFORMS


def get_default_device() -> Device:
    """Return the device on which JAX runs a call whose arguments are not committed to one."""
    check_not_forked()
    device = jax.default_device.value or jax.local_devices()[0]
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


def get_first_device(array: jax.Array) -> Device:
    """Return the device with the lowest id among those of `array` that this process addresses."""
    if not (devices := array.sharding.addressable_devices):
        raise ValueError(
            f"The array is on {array.sharding.device_set}, none of which belongs to this process."
        )
    return min(devices, key=attrgetter("id"))


def resolve_devices(device: DeviceSpec, X: object = None) -> tuple[Device, ...]:
    """Return the JAX devices that the parameter value `device` selects.

    None selects the device of `X` if that is a JAX array, and JAX's default device otherwise. The
    CPU replaces either if its platform is not in `SUPPORTED_PLATFORMS`.
    """
    check_not_forked()
    if device is None:
        default = get_first_device(X) if isinstance(X, jax.Array) else get_default_device()
        return (default if default.platform in SUPPORTED_PLATFORMS else _find_device("cpu"),)
    devices = device if isinstance(device, list | tuple) else [device]
    if not devices:
        raise ValueError(f"device must name at least one device, or be None; got {device!r}.")
    return tuple(map(_find_device, devices))


def _find_device(device: str | Device) -> Device:
    """Return the local device for `device`, a name such as "gpu:0" or a device to validate."""
    if isinstance(device, str):
        platform, _, index = device.partition(":")
    elif hasattr(device, "platform"):
        platform = device.platform
    else:
        raise TypeError(f"device must be a name such as 'gpu:0' or a jax.Device; got {device!r}.")
    if platform not in SUPPORTED_PLATFORMS:
        raise ValueError(
            f"device={device!r} is neither 'cpu' nor 'gpu'. Exact splits need float64 and its bit "
            "casts to int64, which a TPU and JAX's other backends lack."
        )
    if not isinstance(device, str):
        if isinstance(device, jax.Device) and device.process_index != device.client.process_index():
            raise ValueError(
                f"device={device!r} belongs to process {device.process_index}, and jaxcart works "
                "within one process. Pass one of jax.local_devices()."
            )
        return device
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(
            f"device={device!r} is not available; this process has {jax.local_devices()}."
        ) from error


def put_on_device[T](arrays: T, device: Device) -> T:
    """Return the pytree `arrays` as arguments that make a jitted call run on `device`.

    If `device` is the default device and a CPU, `arrays` is returned unchanged: passing a NumPy
    array to a call takes 3 µs, and `jax.device_put` takes 60 µs.
    """
    if device is get_default_device() and not is_accelerator(device):
        return arrays
    with suspend_placement_rules():
        return jax.device_put(view_numpy_arrays(arrays), device)


def check_not_forked() -> None:
    """Raise `RuntimeError` if this process was forked after JAX started.

    A fork does not copy JAX's threads, so a call to JAX would deadlock. Call this before acquiring
    any lock, since a thread of the parent may have held the lock at the time of the fork.
    """
    if _is_forked_after_jax_start:
        raise RuntimeError(
            "This process was forked from one that had started JAX, and JAX does not support "
            "that. Start workers with multiprocessing.get_context('spawn') or with joblib, or fork "
            "before the first fit or prediction."
        )


def _record_fork() -> None:
    """Record, in a child process, whether the parent had initialized a JAX backend."""
    global _is_forked_after_jax_start
    # Every public function that reports whether JAX has started also starts it.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _is_forked_after_jax_start = bridge is not None and bool(
        bridge._backends or bridge._backend_lock.locked()
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
