"""`cached_jit`: `jax.jit` for the package's kernels, with compiled programs cached on disk.

A call takes one of three paths:

- With concrete arrays on one device, its signature selects a `Program`. That comes from memory,
  or else from the disk cache, or else from the compiler.
- With arrays that are sharded over a mesh, it goes through an ordinary `jax.jit`.
- With tracers, it is inlined if another kernel is being traced. Otherwise it becomes one primitive
  of the caller's program (`jaxcart.cache.primitive`).
"""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper, wraps
from typing import Any, TypedDict, Unpack, overload

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding, get_abstract_mesh
from jax.stages import Traced
from jax.tree_util import PyTreeDef

from jaxcart.cache import keys, primitive, store
from jaxcart.cache.arithmetic import PINNED_OPTIONS
from jaxcart.cache.programs import CacheEntry, Program, compile_program, load_program
from jaxcart.runtime.arrays import view_numpy_arrays
from jaxcart.runtime.devices import check_not_forked, get_default_device
from jaxcart.runtime.settings import has_restrictions, suspend_placement_rules, use_kernel_settings

MAX_SIGNATURES = 256  # the programs that one kernel keeps in memory

# Arguments and results are `Any`: `precompile` and `eval_shape` take shapes in place of arrays.
type _Function = Callable[..., Any]
type _Args = tuple[object, ...]
type _Kwargs = dict[str, object]
type _CallPath = Callable[[_Args, _Kwargs], Any]
# Static arguments; pytree structure; array types; x64; committed sharding; JAX's default device.
type _Signature = tuple[_Args, PyTreeDef, tuple[Hashable, ...], bool, Sharding | None, Hashable]

# Bound once, since every call uses them.
_flatten_pytree = jax.tree_util.default_registry.flatten
_Tracer, _ndarray, _generic = jax.core.Tracer, np.ndarray, np.generic


class _JitOptions(TypedDict, total=False):
    """The keyword arguments of `cached_jit`."""

    static_argnums: int | Sequence[int]
    static_argnames: Sequence[str]
    donate_argnums: int | Sequence[int]
    compiler_options: Mapping[str, object]


class _ProgramSlot:
    """The program of one signature. One thread loads or compiles it while the others wait."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.program: Program | None = None


class CachedKernel:
    """A function that `cached_jit` has wrapped."""

    def __init__(
        self,
        function: _Function,
        static_argnums: int | Sequence[int] = (),
        static_argnames: Sequence[str] = (),
        donate_argnums: int | Sequence[int] = (),
        compiler_options: Mapping[str, object] | None = None,
    ) -> None:
        update_wrapper(self, function)
        self._function = function
        self._name = getattr(function, "__name__", "kernel")
        self._options = {**PINNED_OPTIONS, **(compiler_options or {})}
        # Descending, so that removing one argument does not shift the next.
        self._static_argnums = sorted(np.atleast_1d(static_argnums).tolist(), reverse=True)
        self._static_argnames = tuple(static_argnames)
        self._donate_argnums = np.atleast_1d(donate_argnums).tolist()
        jit = partial(
            jax.jit,
            _mark_kernel(function),
            static_argnums=self._static_argnums,
            static_argnames=self._static_argnames,
        )
        self._inline: Any = jit(inline=True)
        self._jitted: Any = jit(donate_argnums=self._donate_argnums, compiler_options=self._options)
        self.lower, self.trace = self._jitted.lower, self._jitted.trace
        self._slots: dict[_Signature, _ProgramSlot] = {}

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not has_restrictions():
            return self._dispatch_call(args, kwargs)
        with suspend_placement_rules():
            if get_abstract_mesh().empty:
                return self._dispatch_call(args, kwargs)
            return self._call_traced(args, kwargs)  # the mesh remains active only during a trace

    def precompile(self, *args: object, **kwargs: object) -> None:
        """Load or compile the program for a call. Arrays may be `jax.ShapeDtypeStruct`."""
        with suspend_placement_rules():
            signature = self._compute_signature(args, kwargs)[0]
            if isinstance(signature, tuple) and get_abstract_mesh().empty:
                self._get_program(signature, args, kwargs)

    def eval_shape(self, *args: object, **kwargs: object) -> Any:
        """Return the shapes of a call's results, without tracing if its program is cached."""
        with use_kernel_settings(jax.enable_x64.value):
            signature = self._compute_signature(args, kwargs)[0]
            if isinstance(signature, tuple):
                with (slot := self._get_slot(signature)).lock:
                    slot.program = slot.program or load_program(self._get_entry(signature))
                if slot.program:
                    return slot.program.get_result_shapes()
            return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Discard the traces and programs in memory. The disk cache is unchanged."""
        self._slots.clear()
        self._jitted.clear_cache()

    def _dispatch_call(self, args: _Args, kwargs: _Kwargs) -> Any:
        """Run the program for the call's signature, or the path for a call that has none."""
        signature, leaves = self._compute_signature(args, kwargs)
        if not isinstance(signature, tuple):
            return signature(args, kwargs)
        slot = self._slots.get(signature)
        program = (slot and slot.program) or self._get_program(signature, args, kwargs)
        return program.executable(*leaves)

    def _call_sharded(self, args: _Args, kwargs: _Kwargs) -> Any:
        """Run a call on sharded arrays through `jax.jit`, without the disk cache."""
        statics, leaves, structure = self._flatten_arguments(args, kwargs)
        with use_kernel_settings(jax.enable_x64.value):
            return self._call_with_leaves(
                self._jitted, statics, structure, view_numpy_arrays(leaves)
            )

    def _call_traced(self, args: _Args, kwargs: _Kwargs) -> Any:
        """Add a call to the current trace: inline within a kernel, and else as one primitive."""
        if primitive.is_inside_kernel.get():
            return self._inline(*args, **kwargs)
        statics, leaves, structure = self._flatten_arguments(args, kwargs)
        function = _FlatKernel(self, tuple(statics), structure)
        return primitive.call_kernel(function, self._options, view_numpy_arrays(leaves))

    def _flatten_arguments(
        self, args: _Args, kwargs: _Kwargs
    ) -> tuple[list[Any], list[Any], PyTreeDef]:
        """Return a call's static arguments, and the leaves and structure of the others.

        The static arguments are the positional ones, last first, and then (name, value) pairs.
        """
        dynamic_args, dynamic_kwargs = list(args), kwargs
        statics = [dynamic_args.pop(index) for index in self._static_argnums]
        if names := self._static_argnames:
            dynamic_kwargs = {name: value for name, value in kwargs.items() if name not in names}
            statics += [(name, kwargs[name]) for name in names if name in kwargs]
        leaves, structure = _flatten_pytree((dynamic_args, dynamic_kwargs))
        return statics, leaves, structure

    def _call_with_leaves(
        self,
        function: _Function,
        statics: Sequence[Any],
        structure: PyTreeDef,
        leaves: Sequence[object],
    ) -> Any:
        """Invert `_flatten_arguments`, and return the result of `function` on those arguments."""
        args, kwargs = structure.unflatten(leaves)
        for index, value in reversed([*zip(self._static_argnums, statics)]):
            args.insert(index, value)
        return function(*args, **kwargs, **dict(statics[len(self._static_argnums) :]))

    def _compute_signature(
        self, args: _Args, kwargs: _Kwargs
    ) -> tuple[_Signature | _CallPath, list[object]]:
        """Return a call's signature, which is all that selects a program, and its arrays.

        A call on tracers or sharded arrays has no signature, and the method that handles it is
        returned instead. Every call passes through here, so this is written for speed.
        """
        check_not_forked()
        statics, leaves, structure = self._flatten_arguments(args, kwargs)
        types: list[Hashable] = []
        committed_sharding, is_sharded = None, False
        for index, leaf in enumerate(leaves):
            if type(leaf) is _ndarray:
                types += leaf.shape, leaf.dtype, False
                leaves[index] = leaf.view()  # see `view_numpy_arrays`
                continue
            if isinstance(leaf, _generic):
                types += leaf.shape, leaf.dtype, False
                continue
            if isinstance(leaf, _Tracer):
                return self._call_traced, leaves
            array_type = getattr(leaf, "aval", None) or _get_array_type(leaf)
            types += array_type.shape, array_type.dtype, array_type.weak_type
            if (sharding := getattr(leaf, "sharding", None)) is not None:
                if type(sharding) is NamedSharding:
                    is_sharded = True
                elif committed_sharding is None and getattr(leaf, "committed", True):
                    committed_sharding = sharding
        if is_sharded:
            return self._call_sharded, leaves
        placement = committed_sharding, None if committed_sharding else jax.default_device.value
        return (tuple(statics), structure, tuple(types), jax.enable_x64.value, *placement), leaves

    def _get_slot(self, signature: _Signature) -> _ProgramSlot:
        """Return the slot of `signature`. A new one evicts the oldest beyond `MAX_SIGNATURES`."""
        if len(self._slots) >= MAX_SIGNATURES and signature not in self._slots:
            for oldest in list(self._slots.copy())[:1]:  # other threads may change the original
                self._slots.pop(oldest, None)
        return self._slots.setdefault(signature, _ProgramSlot())

    def _get_program(self, signature: _Signature, args: _Args, kwargs: _Kwargs) -> Program:
        """Return the program for `signature` from memory or disk, or compile it for this call."""
        with (slot := self._get_slot(signature)).lock, use_kernel_settings(jax.enable_x64.value):
            if slot.program is None:
                entry = self._get_entry(signature)
                slot.program = load_program(entry) or compile_program(
                    partial(self._trace_flat, args, kwargs), self._options, entry
                )
            return slot.program

    def _trace_flat(self, args: _Args, kwargs: _Kwargs) -> Traced:
        """Trace a call as a function of its leaves, so that their structure is never stored."""
        statics, leaves, structure = self._flatten_arguments(args, kwargs)

        def call_function(*leaves: object) -> object:
            with primitive.enter_kernel():
                return self._call_with_leaves(self._function, statics, structure, leaves)

        call_function.__name__ = self._name
        dynamic_argnums = [index for index in range(len(args)) if index not in self._static_argnums]
        leaf_indices = dict(zip(dynamic_argnums, structure.unflatten(range(len(leaves)))[0]))
        donated = jax.tree.leaves([leaf_indices[index] for index in self._donate_argnums])
        jitted = jax.jit(call_function, donate_argnums=donated, compiler_options=self._options)
        return jitted.trace(*leaves)

    def _get_entry(self, signature: _Signature) -> CacheEntry | None:
        """Return the disk cache entry for `signature`, or None if it cannot be cached."""
        *arguments, sharding, _ = signature
        device = next(iter(sharding.device_set)) if sharding else get_default_device()
        kernel = self._function, self._static_argnums, self._donate_argnums, self._options
        memory_kind = sharding and sharding.memory_kind
        key = keys.compute_program_key((kernel, arguments, memory_kind), device)
        directory = key and store.get_cache_directory()
        return CacheEntry(directory, key, device) if key and directory else None


@dataclass(frozen=True)
class _FlatKernel:
    """A kernel with its static arguments bound, as a function of the leaves of the others."""

    kernel: CachedKernel
    statics: _Args
    structure: PyTreeDef

    def __call__(self, *leaves: object) -> object:
        kernel = self.kernel
        return kernel._call_with_leaves(kernel._inline, self.statics, self.structure, leaves)

    def __repr__(self) -> str:
        return self.kernel._name


def _mark_kernel(function: _Function) -> _Function:
    """Wrap `function` so that the kernels that it calls are traced inline."""

    @wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        with primitive.enter_kernel():
            return function(*args, **kwargs)

    return wrapper


def _get_array_type(leaf: object) -> jax.ShapeDtypeStruct | jax.core.ShapedArray:
    """Return an object with the `shape`, `dtype` and `weak_type` that JAX gives to `leaf`."""
    return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)


@overload
def cached_jit(function: _Function, /, **options: Unpack[_JitOptions]) -> CachedKernel: ...
@overload
def cached_jit(**options: Unpack[_JitOptions]) -> Callable[[_Function], CachedKernel]: ...
def cached_jit(
    function: _Function | None = None, /, **options: Unpack[_JitOptions]
) -> CachedKernel | Callable[[_Function], CachedKernel]:
    """Wrap the module-level `function` like `jax.jit`, and cache its compiled programs on disk.

    `options` are `static_argnums` (for arguments passed by position), `static_argnames` (by
    keyword), `donate_argnums` and `compiler_options`. The function is traced, transformed and
    compiled under jaxcart's own settings. Within the caller's `jit` it is part of that program,
    without donation or compiler options, which JAX allows only on the outermost `jit`.

    A program is stored on disk if its static arguments are primitive values, tuples, and jaxcart's
    own dataclasses and functions, and its arrays are on one device. Any other is cached in memory
    only. `function` must read no other mutable state. Static arguments and pytree metadata are
    written to disk, so values from the training data must be passed as arrays.
    """
    if function is None:
        return partial(cached_jit, **options)
    return CachedKernel(function, **options)
