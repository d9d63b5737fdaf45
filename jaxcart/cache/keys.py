"""Cache keys: a digest of everything that a compiled program depends on."""

import dataclasses
import enum
import hashlib
import os
import platform
import re
import sys
from functools import cache
from pathlib import Path
from types import FunctionType

import jax
import jaxlib
import numpy as np
from jax.tree_util import PyTreeDef
from jaxlib import xla_client

from jaxcart.cache.arithmetic import serialize_xla_options
from jaxcart.runtime.devices import Device

PACKAGE_DIRECTORY = Path(__file__).parents[1]
CPU_INFO_FILE = Path("/proc/cpuinfo")

# The key includes all of JAX's settings, as `use_kernel_settings` leaves them, except these, which
# cannot change a program.
_IRRELEVANT_SETTING = re.compile("cache|_log_|logging|traceback|guard|dump|platform|_devices?$")
_DATA_PACKAGE = "jaxcart.inputs."  # its classes hold column names, categories and labels
_PRIMITIVE_TYPES = type(None), bool, int, float, str, bytes, range


class UncacheableError(Exception):
    """A value is not determined by jaxcart's source: it is a user's code, or training data."""


def compute_source_digest() -> str | None:
    """Return a digest of the package's source files on disk, or None if they cannot be read."""
    digest = hashlib.sha256()
    try:
        files = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
        for file in files:
            name = f"{file.relative_to(PACKAGE_DIRECTORY)}\0"
            digest.update(name.encode() + file.read_bytes() + b"\0")
    except OSError:
        return None
    return digest.hexdigest() if files else None


# Computed on import, since the package may be upgraded while a process runs.
IMPORTED_SOURCE_DIGEST = compute_source_digest()


def compute_program_key(specification: object, device: Device) -> str | None:
    """Return the cache key of a program for `device`, or None if the program cannot be cached.

    `specification` holds the function, its options and the call's signature. The key also covers
    jaxcart's source, the library versions, the hardware, XLA's flags and JAX's settings.
    """
    try:
        description = _describe_value(specification)
    except UncacheableError:
        return None
    if IMPORTED_SOURCE_DIGEST is None:
        return None
    settings = sorted(
        (name, str(value))
        for name, value in jax.config.values.items()
        if not _IRRELEVANT_SETTING.search(name)
    )
    versions = sys.version, np.__version__, jax.__version__, jaxlib.__version__
    hardware, options = _describe_hardware(device), serialize_xla_options()
    dependencies = IMPORTED_SOURCE_DIGEST, versions, hardware, options, settings, description
    return hashlib.sha256(repr(dependencies).encode()).hexdigest()


def is_storable(value: object) -> bool:
    """Return whether `value` may be written to disk: it holds no user's code and no schema."""
    try:
        _describe_value(value)
    except UncacheableError:
        return False
    return True


@cache
def _describe_hardware(device: Device) -> tuple[object, ...]:
    """Return the properties of `device` and of the host that affect the generated code."""
    try:  # XLA's own summary of its compilation target, which some backends lack
        topology = xla_client.get_topology_for_devices([device]).fingerprint()
    except jax.errors.JaxRuntimeError:
        topology = None
    model = device.device_kind, getattr(device, "compute_capability", None)
    return device.client.platform_version, device.id, model, topology, _describe_processor()


def _describe_processor() -> list[str]:
    """Return the host's platform and architecture, and on Linux its CPU model and features."""
    lines = [sys.platform, platform.machine()]
    if os.access(CPU_INFO_FILE, os.R_OK):
        with CPU_INFO_FILE.open() as file:
            lines += re.findall(r"^(?:model name|flags|Features|CPU part).*", file.read(4096), re.M)
    return lines


def _describe_value(value: object) -> object:
    """Return `value` as nested tuples of primitives, whose `repr` is the same in every process.

    Two values that may trace differently have different descriptions. Raises `UncacheableError`
    for a value that has no such description.
    """
    value_type = type(value)
    if value_type in _PRIMITIVE_TYPES:
        return value
    if isinstance(value, np.generic | np.dtype):
        return "numpy", repr(value), getattr(value, "tobytes", bytes)()
    if type(value) is dict:
        return "dict", _describe_value(list(value.items()))
    if type(value) is frozenset:
        return "frozenset", sorted(repr(_describe_value(item)) for item in value)
    if isinstance(value, tuple | list):
        return _get_class_name(value_type), *map(_describe_value, value)
    if isinstance(value, PyTreeDef):
        return "tree", _describe_value(value.node_data()), _describe_value(value.children())
    if isinstance(value, type):
        return "class", _get_class_name(value)
    if isinstance(value, enum.Enum):
        return _get_class_name(value_type), value.name
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return _get_class_name(value_type), *map(_describe_value, fields)
    if isinstance(value, FunctionType):
        return _describe_function(value)
    raise UncacheableError


def _get_class_name(cls: type) -> str:
    """Return the qualified name of `cls`. Raise if it is a user's or local class, or holds data."""
    is_known = cls.__module__.partition(".")[0] in ("jaxcart", "builtins", "numpy")
    if not is_known or cls.__module__.startswith(_DATA_PACKAGE) or "<locals>" in cls.__qualname__:
        raise UncacheableError
    return f"{cls.__module__}.{cls.__qualname__}"


def _describe_function(function: FunctionType) -> object:
    """Return the source location, captured values and defaults of `function`.

    Its `__name__` is not used, since `functools.wraps` can give a function any name.
    """
    code = function.__code__
    if not Path(code.co_filename).is_relative_to(PACKAGE_DIRECTORY):
        raise UncacheableError
    location = function.__globals__["__name__"], code.co_qualname, tuple(code.co_positions())
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    return location, _describe_value((captured, function.__defaults__, function.__kwdefaults__))
