"""Copying a custom criterion so that tracing it does not affect the NumPy arrays that it reads.

JAX caches the conversion of a NumPy array by the array's identity, whether or not x64 is enabled. A
criterion is traced with x64 on, and the user's own programs may close over the same array with x64
off. Either could then get the other's dtype. So the criterion is traced with a view of each array,
which has the same data and a new identity.
"""

import copy
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "pandas", "scipy", "sklearn"}


def view_captured_arrays[T](root: T) -> T:
    """Return `root` with a new view in place of each NumPy array that it can reach.

    Closures, defaults, globals, containers and attributes are followed. Only objects that lead to
    an array are copied, and none is modified.
    """
    return _ViewCopier().visit_object(root)


class _ViewCopier:
    """A depth-first copy of an object graph, which replaces NumPy arrays by views."""

    def __init__(self) -> None:
        # By id: the object, which is kept alive so that its id stays unique, and its replacement.
        self._results: dict[int, tuple[object, Any]] = {}

    def visit_object[T](self, value: T) -> T:
        """Return the replacement of `value`, which is `value` itself if it reaches no array."""
        if id(value) not in self._results:
            self._results[id(value)] = value, value  # a provisional entry, which ends any cycle
            self._results[id(value)] = value, self._copy_object(value)
        return self._results[id(value)][1]

    def _find_changes[Key](self, items: Mapping[Key, object]) -> dict[Key, object]:
        """Return the replacements of those values in `items` that reach an array."""
        return {
            key: new for key, old in items.items() if (new := self.visit_object(old)) is not old
        }

    def _copy_object(self, value: object) -> object:
        """Return a copy of `value` with its parts replaced, or `value` if none of them changes."""
        if isinstance(value, np.ndarray):
            return value.view()
        if isinstance(value, FunctionType):
            is_library = _is_library(value.__globals__.get("__name__", ""))
            return value if is_library else self._copy_function(value)
        if isinstance(value, MethodType):
            parts: Any = value.__func__, value.__self__
            return value if (new := self.visit_object(parts)) is parts else MethodType(*new)
        if isinstance(value, partial):
            parts = value.func, value.args, value.keywords
            return (
                value
                if (new := self.visit_object(parts)) is parts
                else partial(new[0], *new[1], **new[2])
            )
        if isinstance(value, tuple):
            changes = self._find_changes(items := dict(enumerate(value)))
            return tuple.__new__(type(value), (items | changes).values()) if changes else value
        if isinstance(value, dict | list):
            changes = self._find_changes(
                value if isinstance(value, dict) else dict(enumerate(value))
            )
            result = copy.copy(value) if changes else value
            for key, item in changes.items():
                result[key] = item
            return result
        is_custom = isinstance(value, SimpleNamespace) or not _is_library(type(value).__module__)
        if (
            is_custom
            and not isinstance(value, type)
            and (attributes := self._find_changes(getattr(value, "__dict__", {})))
        ):
            value = copy.copy(value)
            vars(value).update(attributes)
        return value

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Return `function` with its closure, the globals it reads and its defaults replaced."""
        code, captured = function.__code__, {}
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        for name, cell in cells.items():
            with suppress(ValueError):  # the variable is unassigned
                captured[name] = cell.cell_contents
        names = _collect_names(code)
        new_cells = self._find_changed_variables(captured, names)
        new_globals = self._find_changed_variables(function.__globals__, names)
        new_defaults = self.visit_object(
            defaults := (function.__defaults__, function.__kwdefaults__)
        )
        if not (new_cells or new_globals) and new_defaults is defaults:
            return function
        cells.update({name: CellType(value) for name, value in new_cells.items()})
        result = FunctionType(code, function.__globals__ | new_globals, closure=(*cells.values(),))
        result.__defaults__, result.__kwdefaults__ = new_defaults
        return result

    def _find_changed_variables(
        self, scope: Mapping[str, object], names: set[str]
    ) -> dict[str, object]:
        """Return the replacements of the variables `names` in `scope`.

        A variable that is one of the user's modules is replaced if any of its `names` is.
        """
        variables = {name: scope[name] for name in names & scope.keys()}
        changes = self._find_changes(variables)
        for name, value in variables.items():
            if isinstance(value, ModuleType) and not _is_library(value.__name__):
                members = {key: vars(value)[key] for key in names & vars(value).keys()}
                if new_members := self._find_changes(members):
                    changes[name] = ModuleType(value.__name__)
                    vars(changes[name]).update(vars(value) | new_members)
        return changes


def _collect_names(code: CodeType) -> set[str]:
    """Return the variables and attributes that `code` and the functions inside it may read."""
    nested = (_collect_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*nested)


def _is_library(module_name: str) -> bool:
    """Return whether `module_name` is in a library, whose objects hold no user arrays."""
    return module_name.partition(".")[0] in _LIBRARIES
